"""The table of `launch gpus`. Its columns have fixed widths, since hosts are shown as they answer."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from launcher import wording
from launcher.planning.occupancy import obstacles
from launcher.protocol import Gpu, Holder, Inventory
from launcher.render.table import bar, clip, line, width_of

Document = dict[str, Any]

_BAR_WIDTH = 6
_MODEL_WIDTH = 14
_LONGEST_HOST = 16
_WIDTHS = (3, _MODEL_WIDTH, 14, 4, 7, 0)
"""Of the columns after the host."""


def host_document(label: str, inventory: Inventory, name_of: Callable[[str], str | None]) -> Document:
    """A host's entry in the JSON. `name_of` takes a run's id."""
    why = obstacles(inventory)
    split = {gpu["parent"] for gpu in inventory.gpus}

    def run_of(gpu: Gpu) -> str | None:
        runs = [inventory.claims.get(gpu["uuid"], "").partition(" ")[0], *(h["run"] for h in gpu["holders"])]
        return next(filter(None, runs), None)

    def document_of(gpu: Gpu) -> Document:
        run = run_of(gpu)
        return {
            **{
                key: gpu[key]
                for key in ("index", "uuid", "name", "total", "used", "busy", "holders", "troubles")
            },
            "free": not why[gpu["uuid"]],
            "run": run,
            "run_name": name_of(run) if run else None,
            "is_mig": gpu["parent"] is not None,
        }

    gpus = [document_of(gpu) for gpu in inventory.gpus if gpu["uuid"] not in split]
    return {"host": label, "problem": inventory.error or None, "gpus": gpus, "lost_gpus": inventory.lost}


def unreached_document(label: str, problem: str) -> Document:
    return {"host": label, "problem": problem, "gpus": [], "lost_gpus": []}


class GpuTable:
    """Makes the lines of the table, for one host at a time or for all."""

    def __init__(self, labels: Sequence[str], width: int, has_unicode: bool) -> None:
        self._host_width = max(4, min(_LONGEST_HOST, max(map(width_of, labels))))
        self._width = width
        self._marks = "\u2588\u2591" if has_unicode else "#."

    @property
    def heading(self) -> str:
        return self._row("host", "GPU", "model", "memory (GiB)", "use", "health", "held by")

    def whole(self, hosts: Sequence[Document]) -> list[str]:
        return [self.heading, *(row for host in hosts for row in self.rows(host))]

    def rows(self, host: Document) -> list[str]:
        label = host["host"]
        if host["problem"] or not (host["gpus"] or host["lost_gpus"]):
            return [self.note(label, " ".join((host["problem"] or "no GPU").split()))]
        rows = [(gpu["index"], self._gpu_row(label, gpu)) for gpu in host["gpus"]]
        rows += [
            (card["index"], self._row(label, card["index"], "", "", "", "lost", card["error"]))
            for card in host["lost_gpus"]
        ]
        return [row for _, row in sorted(rows, key=lambda each: each[0])]

    def note(self, label: str, text: str) -> str:
        cells = [clip(wording.printable(label), self._host_width), wording.printable(text)]
        return clip(line(cells, (self._host_width, 0)), self._width)

    def _gpu_row(self, label: str, gpu: Document) -> str:
        use = "-" if gpu["busy"] is None else f"{gpu['busy']}%"
        troubles = sorted(gpu["troubles"], key=lambda each: not each["is_fault"])
        health = "-"
        if troubles:
            health = troubles[0]["kind"].replace("throttled", "slowed")
        index = f"{gpu['index']}*" if gpu["is_mig"] else gpu["index"]
        model = re.sub(r"^(NVIDIA |Tesla |GeForce )+", "", gpu["name"])
        return self._row(label, index, model, self._memory(gpu), use, health, _held_by(gpu))

    def _memory(self, gpu: Document) -> str:
        if not gpu["total"] or gpu["used"] is None:
            return "unknown"
        drawn = bar(gpu["used"] / gpu["total"], _BAR_WIDTH, self._marks)
        return f"{drawn} {gpu['used'] / 2**30:.0f}/{gpu['total'] / 2**30:.0f}"

    def _row(
        self, label: str, index: object, model: str, memory: str, use: str, health: str, held_by: str
    ) -> str:
        cells = [str(index), clip(model, _MODEL_WIDTH), memory, f"{use:>4}", health, held_by]
        return self.note(label, line(cells, _WIDTHS, gap=" "))


def _held_by(gpu: Document) -> str:
    if gpu["run"]:
        return f"run {gpu['run_name'] or gpu['run']}"
    if not gpu["holders"]:
        return "free" if gpu["free"] else "a hidden process"
    first, *others = sorted(gpu["holders"], key=lambda each: -(each["memory"] or 0))
    if others:
        return f"+{len(others)} {_holder(first)}"
    return _holder(first)


def _holder(holder: Holder) -> str:
    """Returns the process's user and command. The interpreter is left out, to save room."""
    if holder["user"] is None:
        return f"pid {holder['pid']}"
    words = (holder["command"] or "").split()
    if words[1:] and os.path.basename(words[0]).startswith("python"):
        words = [word for word in words[1:] if word not in ("-u", "-m")]
    return f"{holder['user']}: {' '.join([*map(os.path.basename, words[:1]), *words[1:]])}"
