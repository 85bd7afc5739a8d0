"""The `launch` command. Each subcommand's module is imported only when it is used."""

import gc
import importlib
import os
import resource
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from launcher.common import debuglog
from launcher.errors import LaunchError, Refused

COMMANDS = {
    "gpus": "show every host's GPUs, and who holds them",
    "check": "check the hosts, and time an all-reduce",
    "status": "list the runs, or show each rank of one",
    "logs": "print or follow a run's output",
    "stacks": "show where every rank is now",
    "profile": "trace a few steps of every rank, for Perfetto",
    "stop": "stop a run, or one of its tasks",
    "attach": "take over a run whose launcher is gone",
    "retry": "run the tasks again that failed or never ran",
    "wait": "wait for a run, and exit with its code",
    "report": "show a run's verdict, and how each rank fared",
    "fetch": "bring a job's files from its hosts",
    "explain": "explain a hang from flight-recorder dumps",
    "cleanup": "end what dead runs left behind",
    "prune": "remove old runs' folders, or old synced copies",
    "completion": "print the code for a shell's tab completion",
}


def entry() -> NoReturn:
    """The process is ours alone here, so it can be trimmed: this takes a quarter off a launch's own time."""
    gc.disable()
    sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
    code = main()
    with debuglog.suppress(OSError):
        sys.stderr.flush()
    os._exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    _open_standard_streams()
    words = list(sys.argv[1:] if argv is None else argv)
    if "_ARGCOMPLETE" in os.environ:
        from launcher.cli.commands.completion import words_so_far

        words = words_so_far()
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
        from launcher.cli.terminal import say

        say(str(error), "error")
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    return code


def collect_rarely() -> None:
    """A large plan, or the stacks of thousands of ranks, would set off one fruitless collection after another."""
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()


def _command(words: list[str]) -> str:
    """Takes the command's name off `words`."""
    if not words or words[0].startswith("-") or "/" in words[0] or "." in words[0]:
        return "run"
    if words[0] in COMMANDS:
        return words.pop(0)
    import difflib

    from launcher.cli.foreign_options import advice_for_program

    if advice := advice_for_program(words):
        raise Refused(advice)
    close = difflib.get_close_matches(words[0], COMMANDS, 1, 0.7)
    hint = f"Did you mean `launch {close[0]}`?" if close else f"The commands are: {', '.join(COMMANDS)}."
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
    if 0 <= soft < 8192:
        with debuglog.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (8192 if hard < 0 else min(8192, hard), hard))
