"""The child processes that a thread waits for, from the objects of the library call that it is in."""

from __future__ import annotations

from . import frames, live
from .objects import fields, library_call, pool_workers, receiver, thread_objects, waits_for_future

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from .live import FrameCopy

    Children = list[tuple[int, str]]

_MOST_CHILDREN = 256


def find(frame: FrameCopy, others: dict[int, FrameCopy]) -> Children:
    """Each one's pid and name. The name is empty where the command says it best."""
    found = _loader_workers(frame, others) or _joined(frame) or _named("pool worker", _pool_processes(frame))
    return found[:_MOST_CHILDREN]


def loader(frame: FrameCopy) -> dict[str, Any]:
    """The fields of the DataLoader's iterator, if the frame waits for its queue."""
    calls = {each.f_code.co_name: each for each in frames.in_libraries(frame)}
    # By the name alone, since torchdata and others have copied the class. A batch being rebuilt has arrived.
    call = None if "rebuild_storage_fd" in calls else calls.get("_try_get_data")
    return fields(live.variables(call, "self").get("self")) if call else {}


def busy_pinner(iterator: dict[str, Any], others: dict[int, FrameCopy]) -> int | None:
    """The thread between the workers and the rank, if it is at work on a batch and does not wait itself."""
    thread: int = fields(iterator.get("_pin_memory_thread")).get("_ident", 0)
    is_busy = any(each.f_code.co_name == "pin_memory" for each in frames.outwards(others.get(thread)))
    return thread if is_busy else None


def _loader_workers(frame: FrameCopy, others: dict[int, FrameCopy]) -> Children:
    iterator = loader(frame)
    if not iterator or busy_pinner(iterator, others):
        return []
    workers = list(iterator["_workers"])
    tasks = dict(iterator["_task_info"])
    if iterator.get("_in_order", True) and iterator["_rcvd_idx"] in tasks:
        numbers = [tasks[iterator["_rcvd_idx"]][0]]
    else:  # any batch will do; or there is none yet, and persistent workers are to confirm a new epoch
        numbers = sorted({task[0] for task in tasks.values() if len(task) == 1} or range(len(workers)))
    return [(pid, f"DataLoader worker {number}") for number in numbers if (pid := _pid(workers[number]))]


def _joined(frame: FrameCopy) -> Children:
    if popen := receiver(frame, "subprocess", "wait", "communicate"):
        return [(int(fields(popen)["pid"]), "")]
    if process := receiver(frame, "multiprocessing.process", "join"):
        return _named("process", [process])
    context = receiver(frame, "torch.multiprocessing.spawn", "join")
    return _named("process", fields(context).get("processes", ()))


def _pool_processes(frame: FrameCopy) -> list[Any]:
    if workers := pool_workers(frame):
        return workers
    is_closing = library_call(frame, "concurrent.futures.process", "shutdown", "_python_exit")
    joined = is_closing and receiver(frame, "threading", "join")
    # Each ProcessPoolExecutor has a thread that knows its processes and its unfinished work.
    for thread in thread_objects().values():
        if type(thread).__module__ == "concurrent.futures.process":
            work = list(thread.pending_work_items.values())
            if thread is joined or any(waits_for_future(frame, item.future) for item in work[:1024]):
                return list(thread.processes.values())
    return []


def _named(kind: str, processes: Iterable[object]) -> Children:
    return [(pid, f'{kind} "{fields(each).get("_name")}"') for each in processes if (pid := _pid(each))]


def _pid(process: object) -> int | None:
    return fields(fields(process).get("_popen")).get("pid")
