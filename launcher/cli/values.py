"""Turning a key of launch.toml, or a keyword of the Python API, into words of the command line."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping

from launcher import wording
from launcher.cli.parser import Parser
from launcher.errors import Refused

LONGEST_WORD = 128 << 10
"""Linux's limit for one argument or variable, with its closing NUL."""
REPEATABLE = ("--env", "--env-file", "--share", "--sync-include")
# The other options that take a list, and how the command line writes that in one word.
_JOINED: dict[str, Callable[[Iterable[str]], str]] = {
    "--hosts": " ".join,
    "--restart-args": shlex.join,
    "--srun-args": shlex.join,
    "--preload": ",".join,
    "--no-restart-on": ",".join,
    "--show-ranks": ",".join,
}
_SEE_HELP = "See `launch --help-all`."


def option_for(key: str, parser: Parser) -> str:
    """Returns `--max-restarts` for `max_restarts`. Refuses a key that names no option."""
    if not re.fullmatch(r"\w[\w-]{0,99}", key):
        raise Refused(f"{wording.clip(key, 40)!r} is not an option's name\n  {_SEE_HELP}")
    name = key.replace("_", "-")
    if f"--{name}" not in parser.options and f"--no-{name}" in parser.options:
        raise Refused(f"there is no option --{name}\n  That is on by default. To turn it off, set no_{key}.")
    (option,), _ = parser.split([f"--{name}"])
    return option


def words_for(option: str, value: object, parser: Parser) -> list[str]:
    """Refuses a value of the wrong kind. Whether its text is valid is left to the parser."""
    if parser.options[option].nargs == 0:
        if not isinstance(value, bool):
            raise Refused("it takes true or false\n  Write it without quotes.")
        return [option] if value else []
    if isinstance(value, bool):
        raise Refused(
            f"it takes a value, and not true or false\n  For its default, leave it out. {_SEE_HELP}"
        )
    if isinstance(value, Mapping):
        if option != "--env":
            raise Refused(f"it takes a value, and not a table\n  {_SEE_HELP}")
        return [f"{option}={_text(name)}={_text(each)}" for name, each in value.items()]
    if not _is_collection(value):
        return [f"{option}={_text(value)}"]
    assert isinstance(value, Iterable)
    if option in REPEATABLE:
        return [f"{option}={_text(each)}" for each in value]
    if option in _JOINED:
        return [f"{option}={_JOINED[option](map(_text, value))}"]
    raise Refused("it takes one value, and not a list\n  Write it as one string.")


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | os.PathLike)


def _text(value: object) -> str:
    """The value as an argument of a command could hold it."""
    if value is None or _is_collection(value):
        raise Refused(
            f"it holds a {type(value).__name__} where one value belongs\n  Write a string or a number."
        )
    try:
        text = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
        data = text.encode(errors="surrogateescape")
    except ValueError:  # a number of thousands of digits, or half a surrogate pair
        raise Refused("its value cannot be written as text\n  Check it.") from None
    if len(data) >= LONGEST_WORD:
        raise Refused("its value is longer than the 128 KiB that Linux allows\n  Put the text in a file.")
    if b"\0" in data:
        raise Refused("its value holds a NUL character\n  Remove that.")
    return text
