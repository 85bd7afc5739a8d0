"""A worker's child process that calls `init_process_group`, and so takes a place that is a worker's."""

import re
from typing import Literal, NamedTuple

from launcher.diagnosis.evidence import RankSnapshot
from launcher.diagnosis.frames import Frame, Stack
from launcher.diagnosis.mistakes.joining import is_in_init
from launcher.probe.frames import is_users

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_RERUNS_MAIN = ("_fixup_main_from_path", "_fixup_main_from_name")


class ChildJoin(NamedTuple):
    """A call of `init_process_group` by a child process of the worker with this rank."""

    kind: Literal["spawns", "reruns"]
    """The script starts ranks of its own, or a spawned child runs the script's top level again."""
    rank: int
    at: Frame | None
    """Where the child calls it."""
    started_at: Frame | None
    """Where the worker starts, or waits for, its children."""


def find_child_join(rank: int, snapshot: RankSnapshot, printed: str = "") -> ChildJoin | None:
    """`printed` is the worker's stderr and traceback, where a child that has died left its own."""
    stacks = _tracebacks(printed)
    awaited = snapshot.surroundings.awaited
    if awaited and awaited.pid != snapshot.pid:
        stacks.insert(0, awaited.stack)
    own = snapshot.raised.stack if snapshot.raised else snapshot.stack or ()
    for stack in stacks:
        functions = {frame.function for frame in stack if "/multiprocessing/" in f"/{frame.file}"}
        if not (is_in_init(stack) and functions):
            continue
        if functions.intersection(_RERUNS_MAIN):
            unguarded = _users_frame(stack[::-1])  # the outermost line is the one that lacks the guard
            return ChildJoin("reruns", rank, unguarded, _users_frame(own))
        return ChildJoin("spawns", rank, _users_frame(stack), _users_frame(own))
    return None


def _users_frame(stack: Stack) -> Frame | None:
    return next((frame for frame in stack if frame.is_users and not frame.file.startswith("<")), None)


def _tracebacks(text: str) -> list[Stack]:
    return [
        tuple(
            Frame(file, int(line), name, is_users(file))
            for file, line, name in reversed(_FRAME.findall(each))
        )
        for each in text.split("Traceback (most recent call last):")[1:]
    ]
