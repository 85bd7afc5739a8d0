"""The one verdict that closes an attempt."""

import signal
from dataclasses import dataclass

from launcher import wording
from launcher.common import protocol as p
from launcher.errors import EXIT_UNREACHABLE
from launcher.watch.events import Event, HostLost, Interrupted
from launcher.watch.ledger import Ledger

_ENDINGS = {
    "stream-closed": "its connection to the launcher was closed",
    "keeper-died": "its keeper process was killed",
    "launcher-silent": "it stopped hearing the launcher before the workers started",
}


@dataclass(frozen=True)
class Verdict:
    outcome: str
    exit_code: int
    summary: str
    culprits: tuple[int, ...] = ()
    traceback: str = ""


def judge(ledger: Ledger) -> Verdict:
    if ledger.causes:
        return _from_cause(ledger, ledger.causes[0])
    if all(facts.exit and facts.exit.code == 0 and not facts.exit.asked for facts in ledger.ranks):
        took = wording.duration(max(facts.exited or 0 for facts in ledger.ranks) - ledger.began)
        return Verdict("succeeded", 0, f"{wording.count(len(ledger.ranks), 'worker')} finished in {took}")
    silent = sorted(ledger.unchecked) or list(range(len(ledger.plan.hosts)))
    return _hosts_lost(ledger, silent, "the job ended while the launcher could not hear it")


def _from_cause(ledger: Ledger, cause: Event) -> Verdict:
    what = cause.what
    if isinstance(what, Interrupted):
        return Verdict("stopped", 128 + what.signum, f"stopped by {wording.signal_name(what.signum)}")
    if isinstance(what, p.Exited):
        code = what.code if what.code > 0 else 128 - what.code
        return Verdict("failed", code, f"rank {what.rank} exited with {what.code}", (what.rank,))
    assert cause.host is not None
    if isinstance(what, HostLost):
        alike = [e.host for e in ledger.causes if isinstance(e.what, HostLost) and e.host is not None]
        return _hosts_lost(ledger, alike, what.reason)
    assert isinstance(what, p.Ending)
    host = ledger.plan.hosts[cause.host].label
    if what.reason == "terminated":
        summary = (
            f"stopped: the agent on {host} got SIGTERM, from `launch cleanup`, a scheduler or a shutdown"
        )
        return Verdict("stopped", 128 + signal.SIGTERM, summary)
    if what.reason == "launcher-timeout":
        summary = f"{host} ended its workers: it had not heard the launcher for --launcher-timeout"
        return Verdict("launcher-lost", EXIT_UNREACHABLE, summary)
    if what.reason == "cut-off":
        return _hosts_lost(ledger, what.lost, f"{host} heard neither it nor the launcher for --peer-timeout")
    return _hosts_lost(ledger, [cause.host], _ENDINGS[what.reason])


def _hosts_lost(ledger: Ledger, hosts: list[int], reason: str) -> Verdict:
    ranks = sorted({rank for host in hosts for rank in ledger.plan.ranks_on(host)})
    names = wording.some([ledger.plan.hosts[host].label for host in sorted(set(hosts))])
    return Verdict(
        "host-lost", EXIT_UNREACHABLE, f"lost {names} ({wording.ranks(ranks)}): {reason}", tuple(ranks)
    )
