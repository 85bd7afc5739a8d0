"""The words for an attempt that a failed InfiniBand or RoCE transfer ended."""

from collections.abc import Sequence

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.failure.causes import Failure
from launcher.diagnosis.failure.fabric import FailedTransfer
from launcher.diagnosis.verdict import Verdict
from launcher.render.conclusion import remedy_lines

_LONGEST_QUOTE = 220
_CHECK_THE_LINK = "Check `ibstat` and `dmesg` on both hosts, and try ib_write_bw between them."
_GPU_DIRECT = (
    "If NCCL_NET_GDR_LEVEL=LOC cures it, GPUDirect is at fault: check nvidia-peermem, and PCIe's ACS."
)
_BY_STATUS = {
    4: [
        "Status 4 means that the adapter on {host} was refused access to its own host's memory.",
        _GPU_DIRECT,
    ],
    5: [
        "Status 5 only follows an earlier error on that connection. NCCL_DEBUG=WARN prints the first one.",
        _CHECK_THE_LINK,
    ],
    10: ["Status 10 means that the peer's adapter was refused access to the peer's memory.", _GPU_DIRECT],
    11: ["Status 11 means that the peer's adapter could not complete the transfer.", _CHECK_THE_LINK],
    12: [
        "Status 12 means that the peer did not answer, however often the adapter tried.",
        _CHECK_THE_LINK,
        "If it never works on RoCE, check NCCL_IB_GID_INDEX against `show_gids`, and NCCL_IB_HCA.",
        "If it fails only under load, raise NCCL_IB_TIMEOUT.",
    ],
    13: ["Status 13 means that the peer answered, but was never ready to receive.", _CHECK_THE_LINK],
}


def describe_failed_transfers(
    verdict: Verdict, transfers: Sequence[FailedTransfer], found: Sequence[Failure], state: AttemptState
) -> list[str]:
    first = transfers[0]
    reporter = state.roster.worker_of(first.failure.rank)
    host = state.plan.hosts[reporter.host_index].label
    headline = f"an InfiniBand or RoCE transfer between {host} and {_peer(first, state)} failed"
    if verdict.cause == "rank-left":
        headline = (
            f"{wording.ranks(verdict.culprits)} left while the others were still at work, and {headline}"
        )
        advice = remedy_lines(verdict)
    else:
        advice = [line.format(host=host) for line in _BY_STATUS.get(first.status, [_CHECK_THE_LINK])]
    quote = f"Rank {reporter.rank} reported it: {wording.clip(first.words, _LONGEST_QUOTE)}"
    return [headline, quote, *advice, *_others(transfers, found)]


def _peer(transfer: FailedTransfer, state: AttemptState) -> str:
    if transfer.peer is None:
        return transfer.address or "a peer that NCCL does not name"
    label = state.plan.hosts[transfer.peer].label
    return label if label == transfer.address else f"{label} ({transfer.address})"


def _others(transfers: Sequence[FailedTransfer], found: Sequence[Failure]) -> list[str]:
    first, *later = transfers
    alike = {each.failure.rank for each in later if first.address and each.address == first.address}
    rest = {each.rank for each in found if each.certain} - alike - {first.failure.rank}
    parts = []
    if alike:
        parts.append(f"{wording.ranks(alike)} named the same peer")
    if rest:
        parts.append(f"{wording.ranks(rest)} failed too")
    return ["; ".join(parts)] if parts else []
