"""Calling NVML, whose functions differ between drivers, cards and versions of its Python binding."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import pynvml

from launcher.common import debuglog


class Queries:
    """Calls NVML's functions by name, and passes each name to `announce` first, with whether it is optional."""

    def __init__(self, skipped: Container[str], announce: Callable[[str, bool], None]) -> None:
        self._skipped = skipped
        self._announce = announce
        self.own_errors: dict[str, Exception] = {}
        """For each optional query that failed in Python and not in the driver, the exception."""

    def require(self, function: str, *arguments: Any) -> Any:
        """For an answer without which no GPU can be used. Raises NVMLError."""
        self._announce(function, False)
        return getattr(pynvml, function)(*arguments)

    def ask(self, function: str, *arguments: Any, raising: Container[int] = ()) -> Any:
        """Returns None if there is no answer. Raises only the NVML errors whose codes are in `raising`."""
        if function in self._skipped or not hasattr(pynvml, function):
            return None
        self._announce(function, True)
        try:
            return getattr(pynvml, function)(*arguments)
        except pynvml.NVMLError as error:
            if error.value in raising:
                raise
        except UnicodeDecodeError:  # some drivers give a card's name as garbage
            debuglog.passed_over()
        except Exception as error:
            self.own_errors[function] = error
        return None

    def ask_first(self, functions: tuple[str, ...], *arguments: Any, raising: Container[int] = ()) -> Any:
        """Like `ask`, for a query that has several names, of which a driver may have any."""
        answers = (self.ask(function, *arguments, raising=raising) for function in functions)
        return next((answer for answer in answers if answer is not None), None)
