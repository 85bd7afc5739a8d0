"""Choosing which troubles of the workers' GPUs the launcher hears of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from launcher.protocol import GpuTrouble, Inventory, Trouble, WorkerSpec

# A card may be throttled for a moment, and may narrow its link while it is idle.
_PASSING = ("throttled", "pcie")


class TroubleWatch:
    """Tells of each kind of trouble once for each card in an attempt."""

    def __init__(self) -> None:
        self._before: dict[int, list[Trouble]] = {}
        self._latest: dict[int, list[Trouble]] = {}
        """Each card's troubles, by its index: before the attempt, and at the last look."""
        self._cards: dict[str, tuple[int, str]] = {}
        """For each device that has ever answered, its card's index and UUID."""
        self._told: set[tuple[int, str]] = set()

    def begin_attempt(self) -> None:
        self._before, self._told = self._latest, set()

    def note(self, inventory: Inventory) -> None:
        """Takes an inventory from between the attempts."""
        if inventory.error:
            return
        self._cards |= {gpu["uuid"]: (gpu["index"], gpu["parent"] or gpu["uuid"]) for gpu in inventory.gpus}
        self._latest = {gpu["index"]: gpu["troubles"] for gpu in inventory.gpus if not gpu["parent"]}
        self._latest |= {card["index"]: card["troubles"] for card in inventory.lost}

    def known_at_start(self, workers: Iterable[WorkerSpec]) -> list[GpuTrouble]:
        """What the last inventory showed on these workers' GPUs. A short job may end before the next one."""
        ranks: dict[str, list[int]] = {}
        for worker in workers:
            ranks.setdefault(worker["gpu"] or "", []).append(worker["rank"])
        return self._untold(ranks, self._latest)

    def news(self, inventory: Inventory, ranks: Mapping[str, list[int]]) -> list[GpuTrouble]:
        """Takes an inventory from during an attempt. `ranks` has the workers of each device."""
        earlier = self._latest
        self.note(inventory)
        return self._untold(ranks, earlier)

    def _untold(
        self, ranks: Mapping[str, list[int]], earlier: Mapping[int, list[Trouble]]
    ) -> list[GpuTrouble]:
        users: dict[tuple[int, str], list[int]] = {}
        for uuid in filter(self._cards.__contains__, ranks):
            users.setdefault(self._cards[uuid], []).extend(ranks[uuid])
        found = []
        for (index, uuid), workers in users.items():
            for each in self._latest.get(index, ()):
                kind = each["kind"]
                is_fault = each["is_fault"]
                is_new = each not in self._before.get(index, ())
                if kind in _PASSING:
                    matters = any(other["kind"] == kind for other in earlier.get(index, ()))
                else:
                    matters = is_fault or is_new  # an Xid that is no fault concerns only its own attempt
                if matters and (index, kind) not in self._told:
                    self._told.add((index, kind))
                    found.append(
                        GpuTrouble(sorted(workers), index, uuid, kind, each["text"], is_fault, is_new)
                    )
        return found
