"""Turning a key of launch.toml, or a keyword of the Python API, into words of the command line."""

import datetime
import os
from collections.abc import Iterable, Mapping
from typing import Any

from launcher.errors import Refused
from launcher.options.row import Option

LONGEST_WORD = 128 << 10
"""Linux's limit for one argument or variable, with its closing NUL."""
_SEE_HELP = "See `launch --help-all`."


def words_for(option: Option[Any], value: object) -> list[str]:
    """Returns the words that give this value. Refuses a value of the wrong type; the parser checks its text."""
    if not option.is_switch:
        return [f"{option.flag}={text}" for text in _texts(option, value)]
    if not isinstance(value, bool):
        raise Refused("it takes true or false\n  Write it without quotes.")
    if value:
        return [option.flag]
    return []


def _texts(option: Option[Any], value: object) -> list[str]:
    """Returns the text for each time that the flag is to be given."""
    if isinstance(value, bool):
        raise Refused(
            f"it takes a value, and not true or false\n  For its default, leave it out. {_SEE_HELP}"
        )
    if isinstance(value, Mapping):
        if not option.sets_variables:
            raise Refused(f"it takes a value, and not a table\n  {_SEE_HELP}")
        return [f"{_text(name)}={_text(each)}" for name, each in value.items()]
    if not _is_collection(value):
        return [_text(value)]
    assert isinstance(value, Iterable)
    if option.repeatable:
        return [_text(each) for each in value]
    if option.join:
        return [option.join(map(_text, value))]
    raise Refused("it takes one value, and not a list\n  Write it as one string.")


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)


def _text(value: object) -> str:
    """Returns the value as an argument of a command could hold it."""
    if value is None or _is_collection(value):
        raise Refused(
            f"it holds a {type(value).__name__} where one value belongs\n  Write a string or a number."
        )
    try:
        if isinstance(value, bytes | os.PathLike):
            value = os.fsdecode(value)
        elif isinstance(value, datetime.timedelta):  # its own text has the word "day"
            value = f"{value.total_seconds():f}s"
        text = str(value)
        data = text.encode(errors="surrogateescape")
    except ValueError:  # a number of thousands of digits, or half a surrogate pair
        raise Refused("its value cannot be written as text\n  Check it.") from None
    if len(data) >= LONGEST_WORD:
        raise Refused("its value is longer than the 128 KiB that Linux allows\n  Put the text in a file.")
    if b"\0" in data:
        raise Refused("its value holds a NUL character\n  Remove that.")
    return text
