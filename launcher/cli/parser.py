"""argparse, with remedies, and the kinds of value that options take."""

import argparse
import difflib
import math
import re
import shlex
import unicodedata
from typing import Any, NoReturn

from launcher import wording
from launcher.cli import tab_completion
from launcher.cli.foreign_options import advice_for
from launcher.errors import Refused
from launcher.spec.entry import MAX_WORKERS
from launcher.spec.inline import InlineHosts

_TRANSPORTS = ("auto", "paramiko", "openssh", "slurm")
_CLOSE = 0.75


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28, width=80)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, **more: Any) -> None:
        super().__init__(
            prog, description=description, allow_abbrev=False, formatter_class=_Formatter, **more
        )

    @property
    def options(self) -> dict[str, argparse.Action]:
        return self._option_string_actions

    def parse_args(self, *args: Any, **more: Any) -> Any:
        if tab_completion.is_asked_for():
            tab_completion.complete(self)
        return super().parse_args(*args, **more)

    def error(self, message: str) -> NoReturn:
        raise Refused(f"{wording.clip(message, 500)}\n  See `{self.prog} --help`.")

    def split(self, words: list[str]) -> tuple[list[str], list[str]]:
        """Our own words, and the script with its arguments, which argparse must never see."""
        ours, rest = [], list(words)
        while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
            name, equals, _ = word.partition("=")
            if name.replace("_", "-") in self._option_string_actions:  # as torchrun and deepspeed spell them
                name = name.replace("_", "-")
                word = name + word[len(name) :]
            action = self._option_string_actions.get(name) or self._unknown(name)
            # Joined, since argparse would take a value such as `--resume` for an option.
            ours.append(f"{word}={rest.pop(0)}" if rest and not equals and action.nargs != 0 else word)
        return ours, rest

    def _unknown(self, name: str) -> NoReturn:
        if advice := advice_for(name):
            raise Refused(f"{name} belongs to another launcher\n  {advice}")
        close = difflib.get_close_matches(
            name.lstrip("-"), [o.lstrip("-") for o in self.options if o[1] == "-"], 1, _CLOSE
        )
        remedy = f"Did you mean --{close[0]}?" if close else "A script's own options go after the script."
        raise Refused(f"there is no option {name}\n  {remedy} See `{self.prog} --help`.")


def add_access_options(parser: Parser, resources: str) -> None:
    """Adds the options that say how hosts are reached. `resources` is the help for --resources."""
    add = parser.add_argument_group("hosts").add_argument
    add("--resources", "--hostfile", metavar="FILE", help=resources)
    add(
        "--hosts",
        dest="resources",
        type=InlineHosts,
        metavar="LINES",
        help="the same inline: 'gpu1:0,1 gpu2'",
    )
    add("--transport", choices=_TRANSPORTS, metavar="HOW", help=", ".join(_TRANSPORTS))
    add("--srun-args", type=shell_words, metavar="ARGS", help="more options for srun")
    add("--wrap", metavar="COMMAND", help='run inside this, such as "docker exec -i train"')
    add("--ssh-config", metavar="FILE", help="use this in place of ~/.ssh/config")
    add("--setup", metavar="COMMAND", help="shell code to run on each host first")
    add("--python", metavar="PATH", help="the interpreter on the hosts")
    add("--verbose", action="store_true", help="show the launcher's and the agents' debug log")


def live_run_parser(command: str, description: str) -> Parser:
    """For the commands that ask a run's hosts when its launcher cannot answer."""
    parser = run_parser(command, description)
    add_access_options(parser, "look for the run on these hosts")
    return parser


def run_parser(command: str, description: str) -> Parser:
    """For the commands that are about one recorded run."""
    parser = Parser(f"launch {command}", description, usage=f"launch {command} [RUN] [OPTIONS]")
    parser.add_argument(
        "run",
        nargs="?",
        metavar="RUN",
        help="a name, an id or its prefix, a folder or a Slurm job (default: the latest)",
    )
    return parser


def whole(text: str, least: int = 1, most: int = MAX_WORKERS) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and least <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
    return int(text)


def port(text: str) -> int:
    return whole(text, 0, 65535)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return value


def positive_seconds(text: str) -> float:
    if not seconds(text):
        raise argparse.ArgumentTypeError("it must be more than 0 seconds")
    return seconds(text)


def duration(text: str) -> float:
    """Seconds from `90`, `1.5h`, `1h30m`, or Slurm's `1:30:00` and `2-00:00:00`."""
    number = r"([0-9]{1,9}(?:\.[0-9]+)?)"
    in_units = re.fullmatch(rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text)
    if re.search("[dhmn][0-9.]+$", text):  # the 30 of 1h30 is more likely to be minutes than seconds
        in_units = None
    match = in_units or re.fullmatch("(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])", text)
    parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True) if match else ()
    if not (total := sum(float(part or 0) * unit for part, unit in parts)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 45s, 90m, 1h30m, 2d or 12:00:00")
    return total


def memory_size(text: str) -> int:
    """GB and GiB are both taken as GiB, as the makers of GPUs do."""
    if not (match := re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?) ?([GM])(?:i?B)?", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24G or 8000M")
    return int(float(match[1]) * (1 << 30 if match[2] in "Gg" else 1 << 20))


def gpu_count(text: str) -> int:
    if re.fullmatch(r"0|[0-9]+([,-][0-9]+)+,?|[0-9]+,", text):
        raise argparse.ArgumentTypeError(
            f"it takes a number of GPUs, and {text} looks like their ids\n"
            f"  For those, write: --hosts localhost:{text.rstrip(',')}"
        )
    return whole(text)


def run_name(text: str) -> str:
    if not (text[:1].isalnum() and len(text) <= 40 and all(map(_is_part_of_a_name, text))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name of up to 40 letters, digits and _.+=-")
    return text


def _is_part_of_a_name(character: str) -> bool:
    """Many scripts write vowels as combining marks, and some need the zero-width joiners."""
    is_mark = unicodedata.category(character).startswith("M")
    return character.isalnum() or is_mark or character in "_.+=-\u200c\u200d"


def exit_codes(text: str) -> tuple[int, ...]:
    return tuple(whole(part, 1, 255) for part in text.replace(",", " ").split() or [text])


def shell_words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{str(error).lower()} in {text!r}") from None


def rank_set(text: str) -> frozenset[int]:
    spans = []
    for part in text.replace(" ", "").rstrip(",").split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks such as 0,4-7")
        spans.append((int(match[1]), int(match[2] or match[1])))
    ranks: list[int] = []
    for first, last in sorted(spans):
        unseen = ranks[-1] + 1 if ranks else 0  # so that spans which overlap cost nothing more
        ranks += range(max(first, unseen), last + 1)
    return frozenset(ranks)
