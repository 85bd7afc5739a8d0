"""Choosing which troubles of the workers' GPUs the launcher hears of."""

from __future__ import annotations

from collections.abc import Mapping

from launcher.protocol import GpuTrouble, Inventory


class TroubleWatch:
    def __init__(self) -> None:
        self._before: set[tuple[int, str]] = set()
        self._latest: set[tuple[int, str]] = set()
        self._cards: dict[str, tuple[int, str]] = {}
        """For each device that has ever answered, its card's index and UUID."""
        self._told: set[tuple[int, str]] = set()

    def begin_attempt(self) -> None:
        self._before, self._told = set(self._latest), set()

    def note(self, inventory: Inventory) -> None:
        """Takes an inventory from between the attempts."""
        self.news(inventory, {})

    def news(self, inventory: Inventory, ranks: Mapping[str, list[int]]) -> list[GpuTrouble]:
        """Each kind once in an attempt. `ranks` has the workers of each device."""
        self._cards |= {gpu["uuid"]: (gpu["index"], gpu["parent"] or gpu["uuid"]) for gpu in inventory.gpus}
        users: dict[tuple[int, str], list[int]] = {}
        for uuid in ranks.keys() & self._cards.keys():
            users.setdefault(self._cards[uuid], []).extend(ranks[uuid])
        troubles = {gpu["index"]: gpu["troubles"] for gpu in inventory.gpus if not gpu["parent"]}
        troubles |= {card["index"]: card["troubles"] for card in inventory.lost}
        earlier, self._latest = (
            self._latest,
            {(n, each["text"]) for n, own in troubles.items() for each in own},
        )
        found = []
        for (index, uuid), workers in users.items():
            for each in troubles.get(index, ()):
                state = index, each["text"]
                # A card may be throttled for a moment, and narrows its link while it is idle.
                if (index, each["kind"]) not in self._told and (each["is_fault"] or state in earlier):
                    self._told.add((index, each["kind"]))
                    is_new = state not in self._before
                    found.append(
                        GpuTrouble(
                            sorted(workers), index, uuid, each["kind"], each["text"], each["is_fault"], is_new
                        )
                    )
        return found
