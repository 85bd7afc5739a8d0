"""Following a rank's wait through its threads and children, to where it ends."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from launcher.agent.inspect import files, syscalls, tasks, waits
from launcher.agent.inspect.stacks import Reading
from launcher.common.reports import Frame

Record = dict[str, Any]
"""The fields of one of the types in `diagnosis/surroundings.py`."""

_LONGEST_CHAIN = 8


class Scene(NamedTuple):
    """What one look has to work with."""

    read: Callable[[int], Reading]
    ranks: Mapping[int, int]
    """The rank of each worker's pid on this host."""
    deadline: float


class _Waiter(NamedTuple):
    """A thread whose wait is being followed."""

    pid: int
    tid: int | None
    stack: Sequence[Frame]


class _Candidates(NamedTuple):
    """Whom a thread may be waiting for."""

    names: dict[int, str]
    is_guess: bool = False


def from_leads(leads: Record) -> Record:
    """What the probe has told by itself, for when there is no time for more."""
    links = [{**thread, "is_thread": True} for thread in leads.get("threads", ())]
    children = leads.get("children", ())
    if len(children) == 1:
        links.append({"pid": children[0][0], "name": children[0][1] or "a child process"})
    return _as_surroundings(links)


def follow(scene: Scene, pid: int, stack: Sequence[Frame], leads: Record) -> Record:
    """The surroundings of the rank with this pid and stack, given its probe's leads."""
    links = [{**thread, "is_thread": True} for thread in leads.get("threads", ())]
    if links:
        last = links[-1]
    else:
        last = {"tid": leads.get("tid", pid), "stack": stack}
    waiter = _Waiter(pid, last["tid"], last["stack"])
    seen = {pid}
    known = {child: name for child, name in leads.get("children", ()) if tasks.is_alive(child)}
    while len(links) < _LONGEST_CHAIN:
        if known:
            names, is_guess = _Candidates(known)
        else:
            names, is_guess = _candidates(scene, pid, waiter)
        link = _choose(scene, _Candidates({k: v for k, v in names.items() if k not in seen}, is_guess))
        if link is None:
            break
        if links and not link["is_guess"] and not links[-1]["has_others"] and tasks.is_shell(waiter.pid):
            link["is_guess"] = links.pop()["is_guess"]
        links.append(link)
        seen.add(link["pid"])
        waiter = _Waiter(link["pid"], link["pid"], link["stack"])
        known = {}
    if waiter.pid != pid and (thread := _thread_of_child(scene, waiter)):
        links.append(thread)
        waiter = _Waiter(waiter.pid, thread["tid"], thread["stack"])
    if not links:
        return {"blocked_on": blocked_on(scene, *waiter)}
    links[-1].update(condition(scene, *waiter))
    return _as_surroundings(links)


def condition(scene: Scene, pid: int, tid: int | None, stack: Sequence[Frame], watch: bool = True) -> Record:
    """A thread's `activity` and `blocked_on`."""
    if waits.is_idle(stack):
        blocked = None
    else:
        blocked = blocked_on(scene, pid, tid, stack)
    is_io = blocked is not None and blocked["action"] != "lock"
    return {"activity": tasks.activity(pid, tid, is_io, watch) if tid else "", "blocked_on": blocked}


def blocked_on(scene: Scene, pid: int, tid: int | None, stack: Sequence[Frame]) -> Record | None:
    if tid is None or waits.is_for_peers(stack):
        return None
    found = files.blocked_on(pid, syscalls.current(pid, tid))
    if found and (holder := found.pop("holder_pid", None)) and tasks.is_alive(holder):
        found.update(holder_pid=holder, holder_rank=scene.ranks.get(holder))
        found["holder_command"] = tasks.command(holder)
    return found


def _as_surroundings(links: list[Record]) -> Record:
    if not links:
        return {}
    return {"awaited": links[-1], "through": links[:-1]}


def _candidates(scene: Scene, rank_pid: int, waiter: _Waiter) -> _Candidates:
    """The processes that the kernel, or else the stack, shows a thread to be waiting for."""
    pid, tid, stack = waiter
    if tid is None or waits.is_idle(stack) or waits.is_for_peers(stack):
        return _Candidates({})
    call = syscalls.current(pid, tid)
    if call.child not in (None, syscalls.ANY_CHILD):
        return _Candidates({child: "" for child in tasks.children(pid) if child == call.child})
    if call.child or (call.awaits_signal and not stack):  # as a shell's `wait` and `timeout` do
        return _Candidates(dict.fromkeys(tasks.children(pid), ""))
    pipes = {files.target(pid, fd): action for fd, action in call.descriptors}
    if pipes := {name: action for name, action in pipes.items() if name.startswith("pipe:")}:
        return _across_pipes(scene, rank_pid, waiter, pipes)
    is_for_children = waits.is_for_children(stack)
    return _Candidates(dict.fromkeys(tasks.children(pid) if is_for_children else (), ""), is_guess=True)


def _across_pipes(scene: Scene, rank_pid: int, waiter: _Waiter, pipes: dict[str, str]) -> _Candidates:
    # Where the waiter has the other end itself, every fork has inherited it, whether it uses it or not.
    is_shared = files.has_other_end(waiter.pid, pipes)
    if is_shared and not waits.is_for_message(waiter.stack):
        return _Candidates({})
    holders = [each for each in tasks.descendants(rank_pid) if files.has_other_end(each, pipes)]
    if not holders and not is_shared:
        # A daemon that a command has left behind is the agent's child by now, and may keep the pipe open.
        orphans = [each for each in tasks.children(os.getpid()) if each not in scene.ranks]
        holders = [each for each in orphans if files.has_other_end(each, pipes)]
    holders = [each for each in holders if each != waiter.pid]
    inheritors = {child for each in holders for child in tasks.children(each)}
    return _Candidates({each: "" for each in holders if each not in inheritors}, is_shared)


def _choose(scene: Scene, candidates: _Candidates) -> Record | None:
    """Of those that are not idle, the first that does not merely wait for its peers."""
    names, is_guess = candidates
    is_certain = len(names) == 1 and not is_guess
    busy: dict[int, Reading] = {}
    for pid in names:
        if len(busy) > 1 and not all(waits.is_for_peers(each.stack) for each in busy.values()):
            break
        if not is_certain and time.monotonic() > scene.deadline:
            is_guess = True
            break
        reading = scene.read(pid)
        if is_certain or not waits.is_idle(reading.stack):
            busy[pid] = reading
    if not busy:
        return None
    pid = min(busy, key=lambda each: waits.is_for_peers(busy[each].stack))
    unread = "" if busy[pid].stack else busy[pid].problem
    if unread and len(busy) > 1:  # it may be an idle one
        is_guess = True
    link = {"name": names[pid] or tasks.name(pid), "pid": pid, "stack": busy[pid].stack, "unread": unread}
    return {**link, "is_guess": is_guess, "has_others": len(busy) > 1}


def _thread_of_child(scene: Scene, child: _Waiter) -> Record | None:
    """A child has no probe to tell which thread it waits for, so this is the first that runs the user's code."""
    is_idle = waits.is_idle(child.stack)
    if not (is_idle or waits.is_for_thread(child.stack)):
        return None
    users = [each for each in scene.read(child.pid).threads[1:] if any(frame[3] for frame in each.stack)]
    if is_idle:  # it has done its work, and the thread that pickles the result may not have
        users = [each for each in users if each.name == "QueueFeederThread"]
    if not users:
        return None
    link = {"name": thread_name(users[0].name), "tid": users[0].tid, "stack": users[0].stack}
    return {**link, "is_thread": True, "is_guess": True, "has_others": len(users) > 1}


def thread_name(name: str) -> str:
    if name:
        return f'thread "{name}"'
    return "a thread"
