"""Adding each rank's surroundings to its snapshot, off the event loop and within a look's deadline."""

from __future__ import annotations

import asyncio
import functools
import time

from launcher.agent.inspect import chain, listing
from launcher.agent.inspect.chain import Record, Scene
from launcher.agent.inspect.pyspy import PySpy
from launcher.agent.inspect.stacks import Reading, StackReader
from launcher.common.reports import Snapshot
from launcher.common.threads import in_thread
from launcher.protocol import Inspect

_LAST_STEPS = 0.25  # what is under way when the time for reading is up


class Explorer:
    """Finds out what the ranks' other threads and their children are doing."""

    def __init__(self, spy: PySpy) -> None:
        self._spy = spy
        self._reader = StackReader(spy)
        self._under_way: dict[tuple[int, str], asyncio.Future[Snapshot]] = {}

    async def complete(self, snapshots: list[Snapshot], request: Inspect, began: float) -> list[Snapshot]:
        """The snapshots, with surroundings in place of their probes' leads."""
        self._spy.expect(request.spy)
        deadline = began + request.seconds
        ranks = {pid: each["rank"] for each in snapshots if (pid := each["pid"])}
        work = {
            each["pid"]: self._start(each, request.detail, ranks, deadline - _LAST_STEPS)
            for each in snapshots
            if _is_worth_exploring(each, request.detail)
        }
        if work:
            await asyncio.wait(work.values(), timeout=max(0.1, deadline - time.monotonic()))
        return [_completed(each, work.get(each["pid"])) for each in snapshots]

    def _start(
        self, snapshot: Snapshot, detail: str, ranks: dict[int, int], deadline: float
    ) -> asyncio.Future[Snapshot]:
        key = snapshot["pid"] or 0, detail
        if key in self._under_way:  # even /proc can hang, and threads must not pile up behind it
            return self._under_way[key]
        read = functools.cache(lambda pid: self._reader.read(pid, deadline, "fresh" if detail else "recent"))
        scene = Scene(read, ranks, deadline)
        task = asyncio.ensure_future(in_thread(lambda: self._explore(scene, snapshot, detail.split())))
        self._under_way[key] = task
        task.add_done_callback(lambda _: self._under_way.pop(key))
        return task

    def _explore(self, scene: Scene, snapshot: Snapshot, detail: list[str]) -> Snapshot:
        pid = snapshot["pid"] or 0
        leads = snapshot.get("surroundings", {})
        found = Snapshot()
        if snapshot["source"] == "earlier" and (stack := scene.read(pid).stack):
            found = {"stack": stack, "source": "memory"}
        snapshot = {**snapshot, **found}
        around: Record = {}
        if _may_wait_outside(snapshot):
            around = chain.follow(scene, pid, snapshot.get("stack", ()), leads)
        tid = leads.get("tid", pid)
        if "native" in detail:
            scene = scene._replace(read=functools.cache(functools.partial(self._read_natively, scene)))
            around = listing.with_native_frames(scene, pid, tid, around)
        if "all" in detail:
            shown = None
            if snapshot.get("stack") or around.get("native"):
                shown = tid
            around.update(listing.others(scene, pid, shown, dict(leads.get("children", ()))))
        return {**found, "surroundings": around}

    def _read_natively(self, scene: Scene, pid: int) -> Reading:
        reading = self._reader.read(pid, scene.deadline, "native")
        if reading.problem:
            return scene.read(pid)._replace(problem=reading.problem)
        return reading


def _is_worth_exploring(snapshot: Snapshot, detail: str) -> bool:
    if detail == "none" or not snapshot["pid"]:
        return False
    return bool(detail) or snapshot["source"] == "earlier" or _may_wait_outside(snapshot)


def _may_wait_outside(snapshot: Snapshot) -> bool:
    return not snapshot.get("waiting") and snapshot["activity"] != "stopped"


def _completed(snapshot: Snapshot, work: asyncio.Future[Snapshot] | None) -> Snapshot:
    leads = snapshot.pop("surroundings", {})
    if work is None:
        return snapshot
    if work.done() and (error := work.exception()):
        context = {"message": "a rank's surroundings could not be read", "exception": error}
        asyncio.get_running_loop().call_exception_handler(context)
    elif work.done():
        return {**snapshot, **work.result()}
    return {**snapshot, "surroundings": {**chain.from_leads(leads), "unread": "the time was up"}}
