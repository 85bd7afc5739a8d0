"""NCCL's failed transfers over InfiniBand or RoCE. The rank that reports one is seldom at fault."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.failure import mentions
from launcher.diagnosis.failure.causes import Failure, has_gone

_LOCAL_PROTECTION_ERROR = 4
_FLUSHED = 5
"""The status of every transfer that was queued behind the one that failed."""

# Plugins have names of their own, such as NET/IBP and NET/gIB.
_COMPLETION = re.compile(
    r"NET/[\w/]+ ?:.{0,60}?Got completion (?:from peer (?P<peer>[^\s<]+)\S* )?with "
    r"(?:error |status=(?:\w+\()?|error \(.*?status=\(\w+\))(?P<status>\d+).*"
)
_REMOTE_GID = re.compile(r"remoteGids? ?([0-9a-f:.]+)")
_NCCL_ERROR = re.compile(r"(?i)nccl.{0,20}(error|failed)")


class FailedTransfer(NamedTuple):
    """One transfer that NCCL reports as failed."""

    failure: Failure
    """That of the rank which reported it."""
    status: int
    """As `ibv_wc_status` numbers them."""
    words: str
    address: str
    """The peer's, as NCCL gives it. Old versions give none."""
    peer: int | None
    """The host of the job that has the address, if exactly one has."""


def failed_transfers(state: AttemptState, found: Sequence[Failure]) -> list[FailedTransfer]:
    """The failures that a transfer caused, the earliest first."""
    transfers = filter(None, (_read(failure, state) for failure in found))
    return sorted(transfers, key=lambda each: each.failure.time)


def is_explained_by(failure: Failure, transfers: Sequence[FailedTransfer], state: AttemptState) -> bool:
    """Whether this other failure may be why the transfers failed: a rank that dies answers no more."""
    if failure.is_consequence:
        return False
    is_earlier = failure.certain and failure.time <= transfers[0].failure.time
    return is_earlier or any(_may_be_the_peer(failure.rank, each, state) for each in transfers)


def peers_that_left(transfer: FailedTransfer, found: Sequence[Failure], state: AttemptState) -> list[int]:
    """The ranks at the other end that had ended, or destroyed their groups, without any error."""
    failed = {failure.rank for failure in found}
    return [
        rank
        for rank, snapshot in sorted(state.snapshots(state.examined, state.latest).items())
        if rank not in failed and has_gone(snapshot) and _may_be_the_peer(rank, transfer, state)
    ]


def _may_be_the_peer(rank: int, transfer: FailedTransfer, state: AttemptState) -> bool:
    if transfer.status == _LOCAL_PROTECTION_ERROR:  # no peer can cause that
        return False
    return transfer.peer in (None, state.roster.host_of(rank))


def _read(failure: Failure, state: AttemptState) -> FailedTransfer | None:
    if not _ended_in_nccl(failure):
        return None
    # The exception has only NCCL's last error, and its log may have the first.
    stderr = failure.exit.stderr if failure.exit else ""
    matches = list(_COMPLETION.finditer(f"{stderr}\n{failure.details}"))
    if not matches:
        return None
    match = min(matches, key=lambda each: (int(each["status"]) == _FLUSHED, not each["peer"]))
    address = match["peer"] or ""
    hosts = (_host_with(each, state) for each in (address, *_REMOTE_GID.findall(match[0])))
    peer = next((host for host in hosts if host is not None), None)
    return FailedTransfer(failure, int(match["status"]), match[0].strip(), address, peer)


def _ended_in_nccl(failure: Failure) -> bool:
    """A rank may outlive a failed transfer, and then fail for a reason of its own."""
    if failure.is_consequence:
        return True
    if failure.signum and not failure.error:
        if failure.signum != signal.SIGABRT:
            return False
        said = failure.message or failure.details
    else:
        said = mentions.messages(failure)
    return bool(_COMPLETION.search(said) or _NCCL_ERROR.search(said))


def _host_with(address: str, state: AttemptState) -> int | None:
    """Several hosts may have the same address, as on Docker's bridge. It then tells nothing."""
    hosts = [
        host
        for host, known in enumerate(state.settings.addresses)
        if address and _plain(address) in map(_plain, known)
    ]
    return hosts[0] if len(hosts) == 1 else None


def _plain(address: str) -> str:
    """Without a zone, which each host names in its own way, and without IPv6's prefix for an IPv4 address."""
    return address.lower().partition("%")[0].removeprefix("::ffff:")
