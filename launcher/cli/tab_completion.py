"""Answering a shell that asks what could come next on the command line."""

import argparse
import glob
import os
from typing import Any

import argcomplete
from argcomplete.completers import FilesCompleter

from launcher.cli.command_list import COMMANDS
from launcher.record.runs import all_runs

_RUNS_OFFERED = 20


def is_asked_for() -> bool:
    """True if a shell has started this process to complete a word."""
    return "_ARGCOMPLETE" in os.environ


def words_so_far() -> list[str]:
    """Returns the command whose parser must answer, if one has been typed."""
    cursor = int(os.environ.get("COMP_POINT", 0))
    typed = os.environ.get("COMP_LINE", "")[:cursor]
    words = f"{typed}.".split()
    if len(words) < 3 or words[1] not in COMMANDS:
        return []
    os.environ["_ARGCOMPLETE"] = str(int(os.environ["_ARGCOMPLETE"]) + 1)  # so many words are skipped
    return words[1:2]


def complete(parser: argparse.ArgumentParser) -> None:
    """Answers the shell, and ends the process."""
    if parser.prog == "launch":
        parser.add_argument("script", nargs="?").completer = _commands_and_scripts  # type: ignore[attr-defined]
        parser.add_argument("arguments", nargs=argparse.REMAINDER)
    elif parser.prog == "launch watch":
        parser.add_argument("program", nargs="?").completer = _programs  # type: ignore[attr-defined]
        parser.add_argument("arguments", nargs=argparse.REMAINDER)
    for action in parser._actions:
        if action.dest == "run":
            action.completer = _runs  # type: ignore[attr-defined]
    argcomplete.autocomplete(parser, always_complete_options=False)


def _commands_and_scripts(prefix: str, **more: Any) -> list[str]:
    return [*COMMANDS, *FilesCompleter(["py"])(prefix, **more)]


def _programs(prefix: str, **more: Any) -> list[str]:
    if not prefix or os.sep in prefix:
        return list(FilesCompleter()(prefix, **more))
    found = (
        path for folder in os.get_exec_path() for path in glob.glob(glob.escape(f"{folder}/{prefix}") + "*")
    )
    return sorted({os.path.basename(path) for path in found if os.access(path, os.X_OK)})


def _runs(**_: Any) -> list[str]:
    return [run.about.name or run.id for run in all_runs()[-_RUNS_OFFERED:]]
