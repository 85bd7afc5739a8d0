"""The one verdict that closes an attempt."""

import signal

from launcher import wording
from launcher.common import protocol as p
from launcher.errors import EXIT_STALLED, EXIT_UNREACHABLE
from launcher.watch.blame import blame
from launcher.watch.events import Event, HostLost, Interrupted, Stalled
from launcher.watch.failure import failures
from launcher.watch.ledger import Ledger
from launcher.watch.outcome import Verdict
from launcher.watch.tasks import judge_tasks

_ENDINGS = {
    "stream-closed": "its connection to the launcher was closed",
    "keeper-died": "its keeper process was killed",
    "launcher-silent": "it stopped hearing the launcher before the workers started",
}


def judge(ledger: Ledger) -> Verdict:
    if ledger.causes:
        found = failures(ledger)
        # A scheduler sends SIGTERM to every process at once, and a worker may be the first to act on it.
        if (
            found
            and found[0].exit_code == 128 + signal.SIGTERM
            and (stop := next(filter(_is_stop, ledger.causes), None))
        ):
            return _from_cause(ledger, stop)
        own = {failure.rank for failure in found if failure.certain and not failure.is_consequence}
        for cause in ledger.causes:
            if isinstance(cause.what, p.Exited | p.Raised):
                if cause.what.rank in own:
                    break
            # An error that only speaks of a peer yields to a lost host, but a late Ctrl-C hides nothing.
            elif cause is ledger.causes[0] or not isinstance(cause.what, Interrupted):
                return _from_cause(ledger, cause)
        return blame(ledger, found)
    if ledger.all_exited and not any(facts.exit and facts.exit.asked for facts in ledger.ranks):
        if ledger.settings.tasks:
            return judge_tasks(ledger)
        return Verdict(
            "succeeded", 0, f"{wording.count(len(ledger.ranks), 'worker')} finished in {ledger.took}"
        )
    silent = sorted(ledger.unchecked) or list(range(len(ledger.plan.hosts)))
    return _hosts_lost(ledger, silent, "the job ended while the launcher could not hear it")


def _is_stop(cause: Event) -> bool:
    return isinstance(cause.what, Interrupted) or (
        isinstance(cause.what, p.Ending) and cause.what.reason == "terminated"
    )


def _from_cause(ledger: Ledger, cause: Event) -> Verdict:
    what = cause.what
    if isinstance(what, Interrupted):
        summary = f"stopped by {what.by or wording.signal_name(what.signum)}"
        if ledger.stall:
            return Verdict(
                "stopped",
                128 + what.signum,
                f"{summary}, having {ledger.stall.text}",
                tuple(ledger.stall.culprits),
            )
        return Verdict("stopped", 128 + what.signum, summary)
    if isinstance(what, Stalled):
        return Verdict("stalled", EXIT_STALLED, f"{what.text}\n  {what.ending}", tuple(what.culprits))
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
