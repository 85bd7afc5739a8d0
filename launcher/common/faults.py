"""Keeping a fault of ours from costing more than the one step in which it happens."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Hands an exception to the event loop's handler, which reports it, and goes on after the block."""
    try:
        yield
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": "internal error", "exception": error})
