"""`launch completion`, and the answers that the shell then asks for."""

import argparse
import os
from typing import Any

import argcomplete
from argcomplete.completers import FilesCompleter

from launcher.cli.main import COMMANDS
from launcher.cli.parser import Parser

_DESCRIPTION = """\
Print the code for tab completion. For bash, add this line to ~/.bashrc:
  eval "$(launch completion bash)\""""
_RUNS_OFFERED = 20


def main(words: list[str]) -> int:
    parser = Parser("launch completion", _DESCRIPTION)
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["launch"], shell=parser.parse_args(words).shell))
    return 0


def words_so_far() -> list[str]:
    """The command whose parser is to answer, if one has been typed."""
    typed = os.environ.get("COMP_LINE", "")[: int(os.environ.get("COMP_POINT", 0))]
    words = f"{typed}.".split()
    if len(words) < 3 or words[1] not in COMMANDS:
        return []
    os.environ["_ARGCOMPLETE"] = str(int(os.environ["_ARGCOMPLETE"]) + 1)  # so many words are skipped
    return words[1:2]


def complete(parser: Parser) -> None:
    """Answers, and ends the process."""
    if parser.prog == "launch":
        parser.add_argument("script", nargs="?").completer = _commands_and_scripts  # type: ignore[attr-defined]
        parser.add_argument("arguments", nargs=argparse.REMAINDER)
    for action in parser._actions:
        if action.dest == "run":
            action.completer = _runs  # type: ignore[attr-defined]
    argcomplete.autocomplete(parser, always_complete_options=False)


def _commands_and_scripts(prefix: str, **more: Any) -> list[str]:
    return [*COMMANDS, *FilesCompleter(["py"])(prefix, **more)]


def _runs(**_: Any) -> list[str]:
    from launcher.record.runs import all_runs

    return [run.about.get("name") or run.id for run in all_runs()[-_RUNS_OFFERED:]]
