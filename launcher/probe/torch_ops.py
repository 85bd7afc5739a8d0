"""Which torch.distributed operations a worker has entered and not left.

The flight recorder sees collectives that C++ starts, as DDP's and FSDP's are. Gloo's send and recv leave no trace
there, so they are noted as they are posted. The rest, and all of it on a torch without the recorder, is read off
the stack.
"""

from __future__ import annotations

import sys

from . import frames
from .hooks import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    Operation = dict[str, Any]

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_UNRECORDED = ("init_process_group", "new_group", "monitored_barrier")
_BLOCKING = (*_UNRECORDED, "all_", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_MOST_PENDING = 16
_MOST_TRANSFERS = 256


class TorchOps:
    def __init__(self) -> None:
        self.steps = 0
        self._c10d: Any = None
        self._dumps: dict[str, Callable[[bool, bool], bytes]] = {}
        self._transfers: list[tuple[Any, str, Any, int | None]] = []
        self._posted = 0
        self._status: dict[str, bytes] = {}
        self._behind: dict[str, bool] = {}
        self._steps_by_optimizer: dict[int, int] = {}
        self._entries: tuple[object, list[dict[str, Any]]] = (None, [])

    def watch_distributed(self, c10d: Any) -> None:
        import weakref

        native = sys.modules["torch"]._C._distributed_c10d
        self._dumps = {
            backend: getattr(native, name) for backend, name in _DUMPS.items() if hasattr(native, name)
        }
        self._c10d = c10d

        def note(op: str, names_peer: bool) -> Callable[[Any, tuple[Any, ...]], None]:
            def after(work: Any, args: tuple[Any, ...]) -> None:
                self._posted += 1
                if not args[1][0].is_cuda:  # asking CUDA about work from another thread can break a capture
                    transfer = weakref.ref(work), op, args[0].group_name, args[2] if names_peer else None
                    self._transfers = [*(t for t in self._transfers[-_MOST_TRANSFERS:] if t[0]()), transfer]

            return after

        wrap(native.ProcessGroup, "send", note("send", True))
        wrap(native.ProcessGroup, "recv", note("recv", True))
        wrap(native.ProcessGroup, "recv_anysource", note("recv", False))

    def watch_optimizers(self, module: Any) -> None:
        torch, stepping = sys.modules["torch"], set()

        # A step may call its parent class's, and compiled code must not come to depend on our counter.
        def before(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                stepping.add(id(optimizer))

        def after(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling() and id(optimizer) in stepping:
                stepping.discard(id(optimizer))
                if len(self._steps_by_optimizer) > 10_000:
                    self._steps_by_optimizer.clear()
                count = self._steps_by_optimizer[id(optimizer)] = (
                    self._steps_by_optimizer.get(id(optimizer), 0) + 1
                )
                self.steps = max(self.steps, count)

        if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 3):
            module.register_optimizer_step_pre_hook(before)
            module.register_optimizer_step_post_hook(after)

    def progress(self) -> object:
        """Changes whenever an operation starts or ends. Cheap enough to ask twenty times a second."""
        if self._c10d is None:
            return None
        for backend, dump in list(self._dumps.items()):
            try:
                status = dump(False, False)
                if status != self._status.get(backend):
                    groups = sys.modules["json"].loads(status).get("pg_status", {}).values()
                    self._status[backend] = status
                    self._behind[backend] = any(
                        int(g["last_enqueued_collective"]) > int(g["last_completed_collective"])
                        for g in groups
                    )
            except Exception:
                del self._dumps[backend]
        groups = [] if self._is_recorded() else list(self._c10d._world.pg_names)
        counts = [getattr(group, "_get_sequence_number_for_group", int)() for group in groups]
        return list(self._status.values()), self._posted, counts

    @property
    def has_communicated(self) -> bool:
        return self._c10d is not None and (bool(self._c10d._world.pg_names) or self._is_recorded())

    def blocking_call(self, frame: FrameType | None) -> FrameType | None:
        """The outermost call into torch.distributed that the thread is inside, or its `work.wait()`."""
        if self._c10d is None or frame is None:
            return None
        for each in reversed(frames.in_libraries(frame)):
            if each.f_globals is vars(self._c10d) and each.f_code.co_name.startswith(_BLOCKING):
                return each
        may_be_work = "wait" in frame.f_code.co_names and (self._behind.get("gloo") or self._open_transfers())
        in_standard_library = frame.f_globals.get("__name__") in ("threading", "queue")
        return (
            frame
            if may_be_work and not in_standard_library and ".wait(" in frames.source_line(frame)
            else None
        )

    def waits_in_native_code(self, frame: FrameType | None, is_asleep: Callable[[], bool]) -> bool:
        """Whether a collective that C++ started is holding the thread up."""
        if self._behind.get("nccl"):
            return True
        # Gloo finishes work out of order and then looks behind for good, so that alone says too little.
        in_torch = frame is not None and "/torch/" in frame.f_code.co_filename
        return bool(self._behind.get("gloo")) and in_torch and is_asleep()

    def details(self, frame: FrameType | None, final: bool) -> dict[str, Any]:
        if self._c10d is None:
            return {"operations": []}
        entries = self._read_entries(final)
        reached = {_group_key(entry): entry["collective_seq_id"] for entry in entries if not entry["is_p2p"]}
        pending = [e for e in entries if not e["retired"] and e["state"] != "completed"][:_MOST_PENDING]
        operations = [self._recorded(entry) for entry in pending]
        if call := self.blocking_call(frame):
            # What the thread is blocked in comes first.
            name = call.f_code.co_name
            if name in _UNRECORDED or not (entries or self._open_transfers()):
                operations.insert(0, self._from_stack(call))
            elif not operations or name.startswith(("send", "recv")):
                operations[:0] = [self._transfer(*each) for each in self._open_transfers()[:_MOST_PENDING]]
        joined = self._c10d.is_initialized()
        return {
            "operations": operations,
            "reached": reached if not final or "nccl" not in self._status_in_use() else None,
            "torch": [self._c10d.get_rank(), self._c10d.get_world_size()] if joined else None,
            "left": not joined and self._is_recorded(),
        }

    def _status_in_use(self) -> list[str]:
        return [backend for backend, status in self._status.items() if b"last_enqueued" in status]

    def _is_recorded(self) -> bool:
        return bool(self._dumps and self._status_in_use())

    def _open_transfers(self) -> list[tuple[str, Any, int | None]]:
        return [each[1:] for each in self._transfers if (work := each[0]()) and not work.is_completed()]

    def _read_entries(self, final: bool) -> list[dict[str, Any]]:
        """A full dump takes some 50 ms, so it is kept until an operation starts or ends."""
        progress = self.progress()
        if self._entries[0] != progress:
            backends = [b for b in self._status_in_use() if b in self._dumps and not (final and b == "nccl")]
            dumps = [sys.modules["json"].loads(self._dumps[backend](True, False)) for backend in backends]
            self._entries = (
                progress,
                latest_and_pending([e for dump in dumps for e in dump.get("entries", [])]),
            )
        return self._entries[1]

    def _members(self, name: str) -> list[int] | None:
        """None stands for everyone."""
        for group, known in list(self._c10d._world.pg_names.items()):
            if known == name and group is not self._c10d._world.default_pg:
                return list(self._c10d._world.pg_group_ranks[group])
        return None

    def _recorded(self, entry: dict[str, Any]) -> Operation:
        return recorded_operation(entry, self._members(entry["process_group"][0]))

    def _transfer(self, op: str, group: str, peer: int | None) -> Operation:
        members = self._members(group)
        ranks = members if peer is None else [members[peer] if members else peer]
        return {"kind": "transfer", "op": op, "ranks": ranks, "timeout": self._gloo_timeout(group)}

    def _gloo_timeout(self, name: str) -> float | None:
        try:
            group = next(group for group, known in self._c10d._world.pg_names.items() if known == name)
            return float(
                group._get_backend(sys.modules["torch"].device("cpu")).options._timeout.total_seconds()
            )
        except Exception:
            return None

    def _from_stack(self, call: FrameType) -> Operation:
        name, variables = call.f_code.co_name, call.f_locals
        timeout = variables.get("timeout")
        operation: Operation = {"kind": "call", "op": name, "timeout": timeout and timeout.total_seconds()}
        operation["unrecorded"] = name not in _UNRECORDED
        if name == "init_process_group":
            return {**operation, "kind": "join", "ranks": None, "size": variables.get("world_size")}
        if name == "new_group":
            return {
                **operation,
                "ranks": variables.get("ranks") and [int(rank) for rank in variables["ranks"]],
            }
        return {**operation, "ranks": self._members(getattr(variables.get("group"), "group_name", ""))}


def latest_and_pending(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    latest = {_group_key(entry): entry for entry in entries if not entry["is_p2p"]}
    return [entry for entry in entries if not entry["retired"] or latest.get(_group_key(entry)) is entry]


def recorded_operation(entry: dict[str, Any], members: list[int] | None) -> Operation:
    op, _, ends = entry["profiling_name"].partition(":")[2].partition(" ")
    operation = {"op": op, "ranks": members, "timeout": entry["timeout_ms"] / 1000}
    if entry["is_p2p"]:  # NCCL names them "send 0->1" and "recv 0<-1"
        peer = ends.replace("<-", "->").partition("->")[2]
        ranks = [members[int(peer)] if members else int(peer)] if peer.isdecimal() else members
        return {**operation, "kind": "transfer", "ranks": ranks}
    label = "" if entry["process_group"][1] in ("undefined", "default_pg") else entry["process_group"][1]
    return {
        **operation,
        "kind": "collective",
        "group": _group_key(entry),
        "label": label,
        "seq": entry["collective_seq_id"],
    }


def _group_key(entry: dict[str, Any]) -> str:
    """One group may have both backends, and each counts for itself. `pg_id` differs between ranks."""
    return f"{entry['profiling_name'].partition(':')[0]}:{entry['process_group'][0]}"
