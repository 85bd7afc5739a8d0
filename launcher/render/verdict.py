"""The one verdict that closes an attempt."""

import signal

from launcher import protocol as p
from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Event, HostLost, Interrupted, Overheard, Stalled, Unwinding
from launcher.diagnosis.failure.causes import failures
from launcher.diagnosis.failure.decision import outside_cause
from launcher.diagnosis.failure.fabric import failed_transfers, is_explained_by
from launcher.diagnosis.outcome import Verdict, shell_code
from launcher.diagnosis.workload_states import TasksState
from launcher.errors import EXIT_STALLED, EXIT_TIME_LIMIT, EXIT_UNREACHABLE
from launcher.render.cpu_only import closing_remark
from launcher.render.exceptions import also_handling
from launcher.render.fabric import blame_the_fabric
from launcher.render.failure import blame
from launcher.render.findings import stall_until
from launcher.render.hardware import evidence_in_a_verdict
from launcher.render.tasks import judge_tasks

_ENDINGS = {
    "stream-closed": "its connection to the launcher was closed",
    "keeper-died": "its keeper process was killed",
    "worker-failed": "a worker failed there, while the launcher could not hear it",
    "stopped": "an earlier launcher told it to stop",
    "launcher-silent": "it stopped hearing the launcher before the workers started",
}


def judge(state: AttemptState) -> Verdict:
    """A fault in the diagnosis must not cost the job its exit code or its restart."""
    try:
        return _judge(state)
    except Exception as error:
        if not state.causes:
            raise
        return _bare_verdict(state, f"{type(error).__name__}: {error}")


def _bare_verdict(state: AttemptState, fault: str) -> Verdict:
    what = state.causes[0].what
    if not isinstance(what, p.Exited | p.Raised | Unwinding):
        return _from_cause(state, state.causes[0])
    summary = f"the job failed, and the first to report it was rank {what.rank}, which may not be the cause"
    code = shell_code(what.code) if isinstance(what, p.Exited) else 1
    return Verdict("failed", code, f"{summary}\n  The diagnosis broke down ({fault}); see the logs.")


def _judge(state: AttemptState) -> Verdict:
    if state.causes:
        verdict = _judge_an_early_end(state)
        hardware = evidence_in_a_verdict(verdict.culprits, state) if verdict.outcome != "stopped" else []
        return verdict._replace(summary="\n  ".join([verdict.summary, *hardware]))
    if state.all_exited and not any(
        facts.exit and facts.exit.asked and not facts.cut for facts in state.ranks
    ):
        verdict = _judge_a_full_run(state)
        if verdict.outcome != "succeeded":
            return verdict
        return verdict._replace(summary=verdict.summary + closing_remark(state))
    silent = sorted(state.unchecked) or list(range(len(state.plan.hosts)))
    return _hosts_lost(state, silent, "the job ended while the launcher could not hear it")


def _judge_a_full_run(state: AttemptState) -> Verdict:
    if isinstance(state, TasksState):
        return judge_tasks(state)
    workers = wording.count(len(state.ranks), "worker")
    return Verdict("succeeded", 0, f"{workers} finished in {wording.duration(state.took)}")


def _judge_an_early_end(state: AttemptState) -> Verdict:
    found = failures(state)
    transfers = failed_transfers(state, found)
    # A rank that reports a failed transfer yields to a lost host, and to a peer that has died.
    reporters = {each.failure.rank: each.failure for each in transfers}
    others = [each for each in found if each.rank not in reporters]
    if cause := outside_cause(state, others):
        return _from_cause(state, cause)
    if transfers and not any(is_explained_by(each, transfers, state) for each in others):
        return blame_the_fabric(state, transfers, found)
    return blame(state, [*others, *reporters.values()])


def _from_cause(state: AttemptState, cause: Event) -> Verdict:
    what = cause.what
    if isinstance(what, Interrupted):
        summary = f"stopped by {what.by or wording.signal_name(what.signum)}"
        if state.stall:
            return Verdict(
                "stopped",
                what.code,
                f"{summary}, having {stall_until(state.stall, state, cause.time)}",
                tuple(state.stall.culprits),
            )
        last = {rank: facts.evidence.last for rank, facts in enumerate(state.ranks)}
        held_back = also_handling({rank: each for rank, each in last.items() if each.waiting}, len(last))
        return Verdict("stopped", what.code, "\n  ".join([summary, *held_back]))
    if isinstance(what, Stalled):
        return Verdict("stalled", EXIT_STALLED, f"{what.text}\n  {what.ending}", tuple(what.culprits))
    assert cause.host is not None
    if isinstance(what, HostLost):
        alike = [
            e.host
            for e in state.causes
            if isinstance(e.what, HostLost) and e.what == what and e.host is not None
        ]
        return _hosts_lost(state, alike, what.reason)
    assert isinstance(what, p.Ending | Overheard)
    host = state.plan.hosts[cause.host].label
    if what.reason == "terminated":
        summary = (
            f"stopped: the agent on {host} got SIGTERM, from `launch cleanup`, a scheduler or a shutdown"
        )
        return Verdict("stopped", 128 + signal.SIGTERM, summary)
    if what.reason == "time-limit":
        return Verdict("stopped", EXIT_TIME_LIMIT, "stopped by --time-limit, while the launcher was away")
    if what.reason == "launcher-timeout":
        summary = f"{host} ended its workers: it had not heard the launcher for --launcher-timeout"
        return Verdict("launcher-lost", EXIT_UNREACHABLE, summary)
    if what.reason == "stream-closed" and state.was_taken_over:
        summary = (
            "the launcher died, and the hosts ended their workers\n  With --survive they would have gone on."
        )
        return Verdict("launcher-lost", EXIT_UNREACHABLE, summary)
    if what.reason == "cut-off":
        return _hosts_lost(state, what.lost, f"{host} heard neither it nor the launcher for --peer-timeout")
    return _hosts_lost(state, [cause.host], _ENDINGS.get(what.reason, "it ended its workers"))


def _hosts_lost(state: AttemptState, hosts: list[int], reason: str) -> Verdict:
    ranks = sorted({rank for host in hosts for rank in state.plan.ranks_on(host)})
    names = wording.some([state.plan.hosts[host].label for host in sorted(set(hosts))])
    return Verdict(
        "host-lost", EXIT_UNREACHABLE, f"lost {names} ({wording.ranks(ranks)}): {reason}", tuple(ranks)
    )
