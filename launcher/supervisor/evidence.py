"""Asking the ranks and their hosts about a failure, before the teardown makes that impossible."""

import asyncio
from dataclasses import replace
from typing import Any

from launcher import protocol as p
from launcher.agent.inspect.clues import look_up
from launcher.common.threads import in_thread
from launcher.diagnosis.events import Unwinding
from launcher.diagnosis.failure.causes import EVIDENCE_WAIT, failures, is_worth_waiting, missing_module
from launcher.diagnosis.failure.clues import LAUNCHER, questions_about
from launcher.hosts.env import RunEnv
from launcher.hosts.inspection import FULL_LOOK
from launcher.hosts.syncing import SyncSender
from launcher.supervisor.attempt import Attempt


async def gather_evidence(
    env: RunEnv, attempt: Attempt, sync_sender: SyncSender | None, master_port: int
) -> None:
    """Notes a look at every rank, and the hosts' answers about the first error, if a worker failed."""

    def questions() -> dict[str, Any]:
        if not (found := failures(state)):
            return {}
        first = found[0]
        link = attempt.links[state.roster.host_of(first.rank)]
        return questions_about(first, state, link.hello.workdir)

    async def ask(asked: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
        if not asked:
            return []
        request = p.Inspect(activity=False, operations=False, module="", questions=asked)
        seen, own = await asyncio.gather(
            attempt.look(request), _own_clues(env, asked, sync_sender, master_port)
        )
        return [*seen.clues, (LAUNCHER, own)]

    state = attempt.state
    asked = {}
    if not attempt.is_failing():
        return
    if not isinstance(state.causes[0].what, Unwinding):
        found = failures(state)
        request = FULL_LOOK._replace(
            activity=bool(found) and found[0].is_consequence, module=missing_module(found)
        )
        # The questions go separately, so that a dead mount cannot cost a host its snapshots.
        asked = questions()
        seen, clues = await asyncio.gather(attempt.look(request), ask(asked))
        attempt.note(None, replace(seen, clues=clues))
        await _await_the_culprits_exit(env, attempt)
    # The first cause may have shown itself only after the look.
    if (latest := questions()) and latest != asked and not attempt.is_interrupted:
        attempt.note(None, replace(state.examined, clues=await ask(latest)))


async def _await_the_culprits_exit(env: RunEnv, attempt: Attempt) -> None:
    state = attempt.state
    told = False
    while not (attempt.presence.lost or attempt.is_interrupted):
        if not is_worth_waiting(state, attempt.now(), attempt.grace):
            return
        if not told and attempt.now() > state.causes[0].time + EVIDENCE_WAIT + 1:
            told = True
            env.say(f"rank {failures(state)[0].rank} raised an exception, and has time to exit by itself", "")
        await attempt.step()


async def _own_clues(
    env: RunEnv, questions: dict[str, Any], sync_sender: SyncSender | None, master_port: int
) -> dict[str, Any]:
    """What the launching machine adds to the hosts' answers, in the fields of `diagnosis.failure.clues.Clues`."""
    paths = questions.get("files", [])
    files = (await in_thread(lambda: look_up({"files": paths}))).get("files", [])
    if sync_sender:
        for file in files:
            file["left_out"] = sync_sender.selection.why_left_out(file["path"])
            file["ignored_as"] = sync_sender.selection.ignored_as(file["path"])
    return {"rank": questions["rank"], "run": env.run_id, "master_port": master_port, "files": files}
