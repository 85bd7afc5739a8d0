"""The `launch` command. Each subcommand's module is imported only when it is used."""

import difflib
import gc
import importlib
import os
import resource
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from launcher.cli import tab_completion, terminal
from launcher.cli.command_list import COMMANDS
from launcher.cli.foreign_programs import advice_for_program
from launcher.common import debuglog
from launcher.errors import LaunchError, Refused

_OPEN_FILES = 8192


def entry() -> NoReturn:
    """Runs `launch`, and exits without waiting for threads, since one may be stuck on a disk that hangs."""
    code = main()
    with debuglog.suppress(OSError):
        sys.stderr.flush()
    os._exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    _open_standard_streams()
    words = list(sys.argv[1:] if argv is None else argv)
    if tab_completion.is_asked_for():
        words = tab_completion.words_so_far()
    try:
        command = _command(words)
        _allow_many_connections()
        module = importlib.import_module(f"launcher.cli.commands.{command}")
        collect_rarely()
        code: int = module.main(words)
        sys.stdout.flush()
    except SystemExit:  # after --help
        sys.stdout.flush()
        return 0
    except LaunchError as error:
        terminal.say(str(error), "error")
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    return code


def collect_rarely() -> None:
    """Makes the garbage collector run less often."""
    # A large plan, or the stacks of thousands of ranks, would set off one fruitless collection after another.
    gc.set_threshold(100_000)


def _command(words: list[str]) -> str:
    """Takes the command's name off `words`."""
    if not words or words[0].startswith("-") or "/" in words[0] or "." in words[0]:
        return "run"
    if words[0] in COMMANDS:
        return words.pop(0)
    if advice := advice_for_program(words):
        raise Refused(advice)
    if close := difflib.get_close_matches(words[0], COMMANDS, 1, 0.7):
        hint = f"Did you mean `launch {close[0]}`?"
    else:
        hint = f"The commands are: {', '.join(COMMANDS)}."
    raise Refused(f"there is no command {words[0]!r}\n  {hint} For a script of that name, write ./{words[0]}")


def _open_standard_streams() -> None:
    """Under `>&-` the next file that we open would become stdout."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:
        with debuglog.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
