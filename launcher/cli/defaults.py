"""Options from launch.toml, or from `[tool.launch]` in pyproject.toml, in the working folder."""

import grp
import os
import pwd
import shlex
import stat
from typing import Any, NamedTuple

from launcher.cli.parser import Parser
from launcher.errors import Refused
from launcher.spec.text import read_text

_OWN_FILE, _PROJECT_FILE = "launch.toml", "pyproject.toml"
_NOT_A_DEFAULT = (
    "detach",
    "dry-run",
    "json",
    "help",
    "help-all",
    "version",
    "module",
    "no-python",
    "no-defaults",
)
_REPEATABLE = ("env", "env-file", "share", "sync-include")
_WHICH_HOSTS = ("--resources", "--hostfile", "--hosts", "--standalone")
# Options of the command line, and the defaults that each replaces besides its own.
_REPLACES = {
    **dict.fromkeys(_WHICH_HOSTS, _WHICH_HOSTS),
    **dict.fromkeys(("--cpu", "--nproc-per-node"), ("--gpus", "--gpu-memory")),
    "--gpus": ("--cpu", "--nproc-per-node"),
}


class Defaults(NamedTuple):
    words: list[str]
    file: str | None = None


def add_defaults_option(parser: Parser) -> None:
    parser.add_argument("--no-defaults", action="store_true", help="ignore launch.toml and pyproject.toml")


def read_defaults(parser: Parser, given: list[str], every_option: Parser) -> Defaults:
    """The words to put before those that were given. `parser` may know only some of `every_option`."""
    names = {word.partition("=")[0] for word in given}
    if names & {"--no-defaults", "--help", "-h", "--help-all", "--version"} or not (found := _find_table()):
        return Defaults([])
    file, table = found
    _refuse_if_others_can_write(file)
    replaced = {other for name in names for other in _REPLACES.get(name, ())}
    words = []
    for key, value in table.items():
        try:
            own = _words_for(key.replace("_", "-"), value, every_option)
            every_option.parse_args(own)
        except Refused as error:
            raise Refused(f"{file}: {key}: {error}") from None
        words += [
            word
            for word in own
            if (name := word.partition("=")[0]) in parser.options and name not in replaced
        ]
    return Defaults(words, file if words else None)


def _find_table() -> tuple[str, dict[str, Any]] | None:
    if os.path.lexists(_OWN_FILE):
        document = _parse(read_text(_OWN_FILE, "file of defaults"), _OWN_FILE)
        return _OWN_FILE, _tool_table(document) or document
    if os.path.isfile(_PROJECT_FILE) and os.access(_PROJECT_FILE, os.R_OK):
        with open(_PROJECT_FILE, "rb") as file:
            is_ours_too = b"tool.launch" in file.read().replace(b"\0", b"")
        if is_ours_too and (
            table := _tool_table(_parse(read_text(_PROJECT_FILE, "project file"), _PROJECT_FILE))
        ):
            return _PROJECT_FILE, table
    return None


def _tool_table(document: dict[str, Any]) -> dict[str, Any]:
    tools = document.get("tool")
    table = tools.get("launch") if isinstance(tools, dict) else None
    return table if isinstance(table, dict) else {}


def _parse(text: str, file: str) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(text.lstrip("\ufeff"))
    except tomli.TOMLDecodeError as error:
        raise Refused(
            f'{file} is not valid TOML: {error}\n  Write lines such as: resources = "hosts"'
        ) from None


def _words_for(name: str, value: object, parser: Parser) -> list[str]:
    if name in _NOT_A_DEFAULT:
        raise Refused("this cannot be a default\n  Give it on the command line.")
    (option,), _ = parser.split([f"--{name}"])
    action = parser.options[option]
    if (action.nargs == 0) != isinstance(value, bool):
        raise Refused(
            "it takes true or false\n  Write it without quotes."
            if action.nargs == 0
            else "it takes a value\n  See `launch --help-all`."
        )
    if isinstance(value, bool):
        return [option] * value
    if isinstance(value, dict) and name == "env":
        return [
            f"{option}={variable}={str(each).lower() if isinstance(each, bool) else each}"
            for variable, each in value.items()
        ]
    if isinstance(value, dict):
        raise Refused("it takes a value, and not a table\n  See `launch --help-all`.")
    if not isinstance(value, list):
        return [f"{option}={value}"]
    if name in _REPEATABLE:
        return [f"{option}={each}" for each in value]
    join = shlex.join if name.endswith("-args") else " ".join if name == "hosts" else ",".join
    return [f"{option}={join(map(str, value))}"]


def _refuse_if_others_can_write(file: str) -> None:
    status = os.stat(file)
    if status.st_uid not in (os.getuid(), 0):
        problem, remedy = "belongs to another user", "Read it, and replace it with a copy of your own."
    elif status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    ):
        problem, remedy = "can be written by other users", f"Run: chmod go-w {file}"
    else:
        return
    raise Refused(
        f"{file} {problem}, and it can hold commands such as setup\n  {remedy}\n  --no-defaults ignores it."
    )


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of the same name, and let that write to all new files."""
    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
