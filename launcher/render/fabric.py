"""The verdict on an attempt that a failed InfiniBand or RoCE transfer ended."""

from collections.abc import Sequence

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.failure.causes import Failure
from launcher.diagnosis.failure.fabric import FailedTransfer, peers_that_left
from launcher.diagnosis.outcome import Verdict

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


def blame_the_fabric(
    state: AttemptState, transfers: Sequence[FailedTransfer], found: Sequence[Failure]
) -> Verdict:
    """No rank is a culprit, unless one at the other end had left."""
    first = transfers[0]
    failure = first.failure
    host = state.plan.hosts[state.plan.workers[failure.rank].host_index].label
    transfer = f"an InfiniBand or RoCE transfer between {host} and {_peer(first, state)}"
    quote = wording.clip(first.words, _LONGEST_QUOTE)
    left = peers_that_left(first, found, state)
    if left:
        lines = [
            f"{wording.ranks(left)} left while the others were still at work, and {transfer} failed",
            f"Rank {failure.rank} reported it: {quote}",
            "Every rank must make the same calls: look for an early return, or unequal numbers of batches.",
        ]
    else:
        lines = [f"{transfer} failed", f"Rank {failure.rank} reported it: {quote}"]
        lines += [line.format(host=host) for line in _BY_STATUS.get(first.status, [_CHECK_THE_LINK])]
    lines += _others(transfers, found)
    signature = f"InfiniBand status {first.status}"
    return Verdict("failed", failure.exit_code, "\n  ".join(lines), tuple(left), failure.details, signature)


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
