"""The threads that a thread waits for: by a join, a future, a queue, or a lock that knows its owner."""

from __future__ import annotations

from _thread import RLock

from . import frames, live
from .awaited_children import busy_pinner, loader
from .debuglog import passed_over
from .objects import fields, library_call, pool_workers, receiver, thread_objects, waits_for_future

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .live import FrameCopy

    Threads = dict[int, FrameCopy]

_MOST_THREADS = 64
_MOST_OBJECTS = 2000
# What the other side of a queue calls, by what the waiting side is in.
_COUNTERPARTS = {"get": {"put", "put_nowait"}, "put": {"get", "get_nowait"}, "join": {"task_done"}}


def find(frame: FrameCopy, others: Threads) -> tuple[list[int], bool]:
    """The threads' identifiers, and whether that is a guess."""
    others = dict(list(others.items())[:_MOST_THREADS])
    if iterator := loader(frame):
        pinner = busy_pinner(iterator, others)
        return [pinner] if pinner else [], False
    if known := _joined(frame) or _running_its_work(frame, others) or _owning(_named_locks(frame), others):
        return known, False
    return _across_queue(frame, others) or _owning(_likely_locks(frame, others), others), True


def _joined(frame: FrameCopy) -> list[int]:
    if (thread := receiver(frame, "threading", "join")) is not None:
        return [fields(thread)["_ident"]]
    if frame.f_code.co_name == "_shutdown" and library_call(frame, "threading", "_shutdown"):
        return [ident for ident, each in thread_objects().items() if not fields(each).get("_daemonic", True)]
    return []


def _running_its_work(frame: FrameCopy, others: Threads) -> list[int]:
    if workers := pool_workers(frame):
        threads = [fields(worker).get("_ident", 0) for worker in workers]
        return [each for each in threads if each in others and not _is_idle_in_pool(others[each])]
    return [each for each in others if waits_for_future(frame, _work_item(others[each]).get("future"))]


def _is_idle_in_pool(frame: FrameCopy) -> bool:
    return frame.f_code.co_name == "worker" and frame.f_globals.get("__name__") == "multiprocessing.pool"


def _work_item(frame: FrameCopy) -> dict[str, Any]:
    """The fields of the ThreadPoolExecutor's task that the frame belongs to."""
    for each in reversed(list(frames.outwards(frame))):
        if each.f_code.co_name == "run" and each.f_globals.get("__name__") == "concurrent.futures.thread":
            return fields(live.variables(each, "self").get("self"))
    return {}


def _across_queue(frame: FrameCopy, others: Threads) -> list[int]:
    """Those that can reach the queue, and whose code has the call that would end the wait."""
    call = library_call(frame, "queue", *_COUNTERPARTS)
    if call is None:
        return []
    queue = live.variables(call, "self").get("self")
    wanted = _COUNTERPARTS[call.f_code.co_name]
    return [
        thread
        for thread, top in others.items()
        if any(not wanted.isdisjoint(each.f_code.co_names) for each in frames.outwards(top))
        and any(each is queue for each in _within_reach(thread, top))
    ]


def _within_reach(thread: int, top: FrameCopy) -> list[object]:
    """What the thread was started with and the globals that its code names, and what those hold."""
    found: list[Any] = [thread_objects().get(thread), _work_item(top)]
    for frame in frames.outwards(top):
        if frames.is_users(frame.f_code.co_filename):
            found += [frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals]
    level = found
    for _ in range(4):
        level = [part for each in level for part in _parts(each)][:_MOST_OBJECTS]
        found = found + level
    return found


def _parts(value: Any) -> list[object]:
    kind = type(value).__name__ if type(value).__module__ in ("builtins", "functools") else ""
    try:
        if kind in ("tuple", "list", "dict"):
            if len(value) > 64:
                return []
            return list(value.values() if kind == "dict" else value)
        if kind == "function":
            return [cell.cell_contents for cell in value.__closure__ or ()]
        if kind == "partial":
            return [value.func, *value.args, *value.keywords.values()]
    except ValueError:  # an empty cell
        passed_over()
        return []
    if kind == "method":
        return [value.__self__]
    if kind:
        return []
    return list(fields(value).values())[:64]


def _named_locks(frame: FrameCopy) -> list[object]:
    """What the current line takes, if that is a global or belongs to logging, a condition or an import."""
    if (condition := receiver(frame, "threading", "__enter__")) is not None:
        return [fields(condition).get("_lock")]
    if frame.f_code.co_name in ("acquire", "handle") and frame.f_globals.get("__name__") == "logging":
        return [fields(live.variables(frame, "self").get("self")).get("lock")]
    if frame.f_code.co_name == "acquire" and frame.f_code.co_filename == "<frozen importlib._bootstrap>":
        return [live.variables(frame, "self").get("self")]
    return _used_on_line(frame, frame.f_globals)


def _likely_locks(frame: FrameCopy, others: Threads) -> list[object]:
    """For `with self.lock`. Our own `self` may not be read, but the lock's owner can reach the same object."""
    if not frames.is_users(frame.f_code.co_filename):
        return []
    holders = [each for thread, top in others.items() for each in _within_reach(thread, top)]
    return [lock for holder in holders for lock in _used_on_line(frame, fields(holder))]


def _used_on_line(frame: FrameCopy, names: dict[str, object]) -> list[object]:
    locks = [name for name in frame.f_code.co_names if type(names.get(name)) is RLock]
    return [names[name] for name in locks if frames.line_uses(frame, name)]


def _owning(locks: list[object], others: Threads) -> list[int]:
    owners = [
        int(repr(lock).partition("owner=")[2].split()[0])
        if type(lock) is RLock
        else fields(lock).get("owner")
        for lock in locks
    ]
    return [thread for thread in others if thread in owners]
