"""Options from launch.toml, or from `[tool.launch]` in pyproject.toml, in the working folder."""

import grp
import os
import pwd
import re
import stat
from typing import Any, NamedTuple

import tomli

from launcher import wording
from launcher.cli import terminal, trust
from launcher.cli.parser import Parser, add_option
from launcher.errors import Refused
from launcher.options.keywords import words_for
from launcher.options.row import Option
from launcher.options.table import BY_FLAG, option_of, subject_of
from launcher.planning.hosts import Host
from launcher.spec.text import MAX_FILE_BYTES, read_text

_OWN_FILE, _PROJECT_FILE = "launch.toml", "pyproject.toml"
_OUR_TABLE = re.compile(rb"""tool["' ]{0,9}\.["' ]{0,9}launch|(?m:^\[tool\])""")
_MOST_VALUES = 1000  # argparse takes quadratic time
_READ_NO_DEFAULTS = ("--no-defaults", "--help", "-h", "--help-all", "--version")


class Defaults(NamedTuple):
    """What the file adds to one command line."""

    words: list[str]
    """They go before those that were given."""
    file: str | None = None
    withheld: tuple[str, ...] = ()
    """The words that a command which runs no script must leave out; see `trust`."""

    def guarded(self) -> "Defaults":
        """Returns the defaults that a command which runs no script may use."""
        withheld = trust.untrusted_words(self.words)
        left_out = set(withheld)
        return Defaults([word for word in self.words if word not in left_out], self.file, tuple(withheld))

    def guard_hosts(self, hosts: list[Host]) -> tuple[list[Host], list[str]]:
        """Returns the hosts for such a command, and the names of all settings that it leaves out. Warns of those."""
        names = [word.partition("=")[0].removeprefix("--") for word in self.withheld]
        if self._names_the_hosts:
            hosts, keys = trust.without_untrusted_settings(hosts)
            names += [f"the hosts' {key}=" for key in keys]
        if names := list(dict.fromkeys(names)):
            terminal.say("\n  ".join(self.warning_about(names)), "warning")
        return hosts, names

    def warning_about(self, left_out: list[str]) -> tuple[str, str]:
        """The problem and its remedy."""
        return (
            f"these settings from {self.file} can run code, and no launch has used them here, "
            f"so they are left out: {', '.join(left_out)}",
            "Read the file. Then launch a script with it, or give those settings on the command line.",
        )

    def remember_use(self, hosts: list[Host]) -> None:
        """For a real launch: other commands may use these settings from now on."""
        if not self._names_the_hosts:
            hosts = []
        trust.remember(self.words, hosts)

    @property
    def _names_the_hosts(self) -> bool:
        return any(option_of(word).name == "resources" for word in self.words)


def add_defaults_option(parser: Parser) -> None:
    add_option(parser, BY_FLAG["--no-defaults"])


def read_defaults(parser: Parser, given: list[str], every_option: Parser) -> Defaults:
    """Returns the defaults that the words `given` do not replace. `parser` may know only some of `every_option`."""
    if any(subject_of(word) in _READ_NO_DEFAULTS for word in given):
        return Defaults([])
    found = _find_table()
    if not found:
        return Defaults([])
    file, table = found
    _refuse_if_others_can_write(file)
    words = _words_of(table, file, every_option)
    words = [word for word in _not_replaced(words, given) if option_of(word).flag in parser.options]
    if not words:
        return Defaults([])
    return Defaults(words, file)


def _words_of(table: dict[str, Any], file: str, parser: Parser) -> list[str]:
    """Returns the whole table as words of a command line. Refuses the first key that is wrong."""
    words: list[str] = []
    keys: dict[str, str] = {}
    for key, value in table.items():
        try:
            option = _option_for(key, parser)
            earlier = keys.setdefault(option.name, key)
            if earlier != key:
                raise Refused(f"{earlier} sets the same\n  Keep one of the two.")
            own = words_for(option, _with_booleans_as_written(value))
            if len(own) > _MOST_VALUES:
                raise Refused(
                    f"it has more than {_MOST_VALUES:,} values\n  Check that this is the right file."
                )
            parser.parse_args(own)
        except Refused as error:
            raise Refused(f"{file}: {wording.clip(key, 40)}: {error}") from None
        words += own
    return words


def _not_replaced(words: list[str], given: list[str]) -> list[str]:
    """Returns those of the file's words that the command line leaves in force."""
    replaced_options: set[str] = set()
    replaced_variables = set()
    for word in given:
        option = BY_FLAG.get(word.partition("=")[0])
        if option is None:  # it is the command's own, such as --watch
            continue
        replaced_options.update(BY_FLAG[flag].name for flag in option.replaces)
        if option.sets_variables:
            replaced_variables.add(subject_of(word))
        elif not option.repeatable:
            replaced_options.add(option.name)
    return [
        word
        for word in words
        if option_of(word).name not in replaced_options and subject_of(word) not in replaced_variables
    ]


def _option_for(key: str, parser: Parser) -> Option[Any]:
    option = BY_FLAG.get(parser.flag_for(key))
    if option is None or not option.in_file:
        raise Refused("this cannot be a default\n  Give it on the command line.")
    return option


def _with_booleans_as_written(value: object) -> object:
    """A variable that is set to TOML's `true` holds "true", and not Python's "True"."""
    if not isinstance(value, dict):
        return value
    written = dict(value)
    for name, each in value.items():
        if isinstance(each, bool):
            written[name] = str(each).lower()
    return written


def _find_table() -> tuple[str, dict[str, Any]] | None:
    if os.path.lexists(_OWN_FILE):
        return _OWN_FILE, _own_table()
    if table := _project_table():
        return _PROJECT_FILE, table
    return None


def _own_table() -> dict[str, Any]:
    if not os.path.isfile(_OWN_FILE):
        raise Refused(f"{_OWN_FILE} is not a plain file\n  Remove it, or pass --no-defaults.")
    document = _parse(read_text(_OWN_FILE, "file of defaults"), _OWN_FILE)
    if not (table := _tool_table(document, _OWN_FILE)):
        return document
    if outside := [key for key, value in document.items() if key == "env" or not isinstance(value, dict)]:
        raise Refused(
            f"{_OWN_FILE} has {wording.clip(outside[0], 40)} outside its [tool.launch]\n  Move it into that table."
        )
    return table


def _project_table() -> dict[str, Any]:
    """The file belongs to other tools too, so it is parsed only if it seems to have our table."""
    if not (os.path.isfile(_PROJECT_FILE) and os.access(_PROJECT_FILE, os.R_OK)):
        return {}
    with open(_PROJECT_FILE, "rb") as file:
        start = file.read(16 * MAX_FILE_BYTES).replace(b"\0", b"")  # UTF-16 has those between its letters
    if not _OUR_TABLE.search(start):
        return {}
    return _tool_table(_parse(read_text(_PROJECT_FILE, "project file"), _PROJECT_FILE), _PROJECT_FILE)


def _tool_table(document: dict[str, Any], file: str) -> dict[str, Any]:
    tools = document.get("tool")
    if not isinstance(tools, dict):
        return {}
    table = tools.get("launch", {})
    if not isinstance(table, dict):
        raise Refused(
            f"{file}: tool.launch is not a table\n  Write [tool.launch], with the options below it."
        )
    return table


def _parse(text: str, file: str) -> dict[str, Any]:
    try:
        return tomli.loads(text.lstrip("\ufeff"))
    except tomli.TOMLDecodeError as error:
        problem = wording.clip(str(error), 200)
    except ValueError:
        problem = "a number has too many digits"
    except RecursionError:
        problem = "it is nested too deeply"
    raise Refused(f'{file} is not valid TOML: {problem}\n  Write lines such as: resources = "hosts"')


def _refuse_if_others_can_write(file: str) -> None:
    status = os.stat(file)
    shared_group_can_write = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    if status.st_uid not in (os.getuid(), 0):
        problem = "belongs to another user"
        remedy = "Read it, and replace it with a copy of your own."
    elif status.st_mode & stat.S_IWOTH or shared_group_can_write:
        problem = "can be written by other users"
        remedy = f"Run: chmod go-w {file}"
    else:
        return
    raise Refused(
        f"{file} {problem}, and it can hold commands such as setup\n  {remedy}\n  --no-defaults ignores it."
    )


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of the same name, and let that write to all new files."""
    try:
        group = grp.getgrgid(gid)
        user = pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
