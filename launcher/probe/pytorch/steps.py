"""Counting optimizer steps, and the batches that DDP has seen."""

from __future__ import annotations

import sys
from _thread import get_ident

from ..debuglog import passed_over
from ..system import now
from .recorder import release_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MOST_OPTIMIZERS = 10_000


class StepCounter:
    """`count` is the most steps that any one optimizer has taken, and `thread` is the one that took the latest."""

    def __init__(self, on_optimizer: Callable[[Any], None]) -> None:
        """`on_optimizer` gets each optimizer that has taken a step, in the training thread. It must not raise."""
        self.count = 0
        self.batches = 0
        """The forward passes after which DDP expects to reduce gradients."""
        self.thread: int | None = None
        self.latest = 0, 0.0
        """The count, and when it was reached."""
        self.listeners: list[Callable[[int], None]] = []
        """Each gets the new count, in the training thread. One that raises is dropped."""
        self._on_optimizer = on_optimizer
        self._by_optimizer: dict[int, int] = {}

    def watch(self, module: Any) -> None:
        torch = sys.modules["torch"]
        stepping = set()

        # A step may call its parent class's, and compiled code must not come to depend on our counter.
        def before(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                stepping.add(id(optimizer))

        def after(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling() and id(optimizer) in stepping:
                stepping.discard(id(optimizer))
                if len(self._by_optimizer) > _MOST_OPTIMIZERS:
                    self._by_optimizer.clear()
                count = self._by_optimizer[id(optimizer)] = self._by_optimizer.get(id(optimizer), 0) + 1
                self.thread = get_ident()
                self._on_optimizer(optimizer)
                if count > self.count:
                    self._advance(count)

        if release_of(torch.__version__) >= (2, 3):
            module.register_optimizer_step_pre_hook(before)
            module.register_optimizer_step_post_hook(after)

    def _advance(self, count: int) -> None:
        self.count, self.latest = count, (count, now())
        for listener in self.listeners:
            try:
                listener(count)
            except Exception:
                passed_over()
                self.listeners = [each for each in self.listeners if each is not listener]
