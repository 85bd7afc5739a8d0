"""How a thread waits, which decides whether its waking up and its use of the CPU count as work."""

from __future__ import annotations

import sys

from . import frames, live

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

    from launcher.common.reports import Lock, ThreadActivity

    from .live import FrameCopy

_LOCKS = {"filelock": "lock_file", "torch.utils.file_baton": "lock_file_path"}
_WITH_TIMEOUTS = ("threading", "selectors", "subprocess")
_FETCHES_FROM_DEVICE = ("synchronize", "item", "cpu", "tolist")
_RECEIVES = ("recv", "recv_into", "recvfrom", "recv_multipart", "recv_json", "recv_pyobj", "recv_string")
_NOT_THERE = (ConnectionError, TimeoutError, FileNotFoundError, FileExistsError, BlockingIOError)
_MOST_CODES_KEPT = _MOST_THREADS = 64
_loops: dict[CodeType, list[tuple[int, int, str]]] = {}


def kind_of(frame: FrameCopy | None, error: type[BaseException] | None, uses_gpu: bool) -> str:
    """For a thread that does not wait for its peers: `lock`, `polling`, `sleep`, `device`, or none of these."""
    if awaited_lock(frame):
        return "lock"
    if kind := _kind_of_pause(frame, error):
        return kind
    return "device" if uses_gpu and fetches_from_device(frame) else ""


def add_threads(thread_activity: ThreadActivity, thread: int, frame: FrameCopy | None) -> None:
    """Adds the kernel's ids of the training thread, and of those that may be working for it over the network."""
    threading = sys.modules.get("threading")
    known = dict(getattr(threading, "_active", {}))
    # The main thread's id is the pid. After a fork, as with --preload, an old Python still has the parent's.
    if known.get(thread) is not getattr(threading, "_main_thread", None):
        thread_activity["thread"] = getattr(known.get(thread), "native_id", None) or thread_activity["thread"]
    if thread_activity["waits"] in ("polling", "sleep") or (frame and _is_parked(frame)):
        others = [(known[ident], each) for ident, each in live.other_threads().items() if ident in known]
        thread_activity["receivers"] = [each.native_id for each, at in others if _is_receiving(at)][
            :_MOST_THREADS
        ]
        thread_activity["event_loops"] = [each.native_id for each, at in others if _awaits_tasks(at)][
            :_MOST_THREADS
        ]


def awaited_lock(frame: FrameCopy | None) -> Lock | None:
    """The lock file that the thread is trying to take, with `filelock` or with torch's baton."""
    for each in reversed(frames.in_libraries(frame)):
        module = f"{each.f_globals.get('__name__')}."
        for library, attribute in _LOCKS.items():
            if module.startswith(f"{library}.") and (
                path := getattr(live.variables(each, "self").get("self"), attribute, "")
            ):
                return {"path": str(path), "library": library.rpartition(".")[2]}
    return None


def _kind_of_pause(frame: FrameCopy | None, error: type[BaseException] | None) -> str:
    """`polling` if the thread wakes up only to look again, and `sleep` for one sleep outside any loop.

    It polls in a wait with a timeout, and asleep in a `while` loop that does nothing else, or that retries what is
    not there. `error` is the class of the exception that it is handling.
    """
    if frame is None:
        return ""
    if frame.f_globals.get("__name__") in _WITH_TIMEOUTS:
        return (
            "polling"
            if not _is_event_loop(frame) and live.variables(frame, "timeout").get("timeout") is not None
            else ""
        )
    if not frames.line_uses(frame, "sleep"):
        return ""
    for each in frames.outwards(frame):
        if around := [loop for loop in _loops_in(each.f_code) if loop[0] <= each.f_lasti <= loop[1]]:
            kind = min(around, key=lambda loop: loop[1] - loop[0])[2]
            is_retrying = kind == "while" and error is not None and issubclass(error, _NOT_THERE)
            return "polling" if kind == "bare" or is_retrying else ""
    return "sleep"


def fetches_from_device(frame: FrameCopy | None) -> bool:
    return frame is not None and (
        frame.f_code.co_name == "synchronize"
        or any(frames.line_uses(frame, name) for name in _FETCHES_FROM_DEVICE)
    )


def _is_receiving(frame: FrameCopy) -> bool:
    """Whether the thread is in a transfer over the network, as far as its stack tells."""
    if frame.f_globals.get("__name__") in ("socket", "ssl", "http.client"):
        return True
    return frames.is_users(frame.f_code.co_filename) and any(
        frames.line_uses(frame, name) for name in _RECEIVES
    )


def _is_parked(frame: FrameCopy) -> bool:
    """Whether the thread leaves the work to other threads."""
    return frame.f_globals.get("__name__") == "threading" or frames.line_uses(frame, "pause")


def _awaits_tasks(frame: FrameCopy) -> bool:
    """Whether it is an event loop, or a pool's idle thread, as those are in which gRPC answers requests."""
    function = frame.f_globals.get("__name__"), frame.f_code.co_name
    return function == ("concurrent.futures.thread", "_worker") or _is_event_loop(frame)


def _is_event_loop(frame: FrameCopy) -> bool:
    caller = frames.caller(frame)
    return caller is not None and caller.f_globals.get("__name__") == "asyncio.base_events"


def _loops_in(code: CodeType) -> list[tuple[int, int, str]]:
    """Each loop's first and last offset, and its kind."""
    if code not in _loops:
        if len(_loops) >= _MOST_CODES_KEPT:
            _loops.clear()
        dis = frames.disassembler()
        instructions = list(dis.get_instructions(code))
        jumps = {*dis.hasjrel, *dis.hasjabs}
        ends = {e.argval: e.offset for e in instructions if e.opcode in jumps and e.argval < e.offset}
        _loops[code] = [
            (first, last, _kind_of([e.opname for e in instructions if first <= e.offset <= last]))
            for first, last in ends.items()
        ]
    return _loops[code]


def _kind_of(operations: list[str]) -> str:
    """`for`, `while`, or `bare` for a `while` loop that assigns nothing and has the sleep for its only statement."""
    if "FOR_ITER" in operations[:3]:  # prefixes may extend its argument
        return "for"
    is_bare = operations.count("POP_TOP") <= 1 and not any(name.startswith("STORE_") for name in operations)
    return "bare" if is_bare else "while"
