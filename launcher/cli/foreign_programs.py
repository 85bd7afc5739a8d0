"""Commands that begin with the wrong program, under `launch` or `launch watch`: what to write instead."""

import os
import re
import shlex
from collections.abc import Container, Sequence

from launcher.cli.command_list import COMMANDS
from launcher.options.table import BY_FLAG
from launcher.probe.other_launchers import is_python
from launcher.spec.envfile import VARIABLE_NAME

START_THEIR_OWN_RANKS = (
    "accelerate", "accelerate-launch", "axolotl", "deepspeed", "fabric", "ft_launcher", "horovodrun", "litgpt",
    "llamafactory-cli", "lmf", "mpiexec", "mpirun", "swift", "torchrun", "trl", "tune",
)  # fmt: skip
_SHELL_SYNTAX = re.compile(r"[|&;<>$`*(\n]")


def as_typed(ours: Sequence[str], hides_secrets: bool = False) -> list[str]:
    """Our options as `Parser.split` has them, each spelt and quoted as a user would write it."""
    typed = []
    for word in ours:
        flag, equals, value = word.partition("=")
        if not equals:
            typed.append(flag)
        elif hides_secrets and flag in BY_FLAG and BY_FLAG[flag].is_secret(value):
            name = value.partition("=")[0] + "=" if flag == "--env" else ""
            typed.append(f"{flag} {name}...")
        else:
            typed.append(f"{flag} {shlex.quote(value)}")
    return typed


def for_watching(ours: Sequence[str], without: Container[str] = ()) -> list[str]:
    """Those of our options that `launch watch` takes."""
    kept = []
    for word in ours:
        flag = word.partition("=")[0]
        if flag in BY_FLAG and not (BY_FLAG[flag].not_for_watching or flag in without):
            kept.append(word)
    return kept


def options_for_later_advice(ours: Sequence[str]) -> tuple[str, ...]:
    """Those to repeat if a running job turns out to need `launch watch`. That advice is recorded."""
    # The command chooses its own number of ranks, and a 1 here would leave it a single GPU.
    return tuple(as_typed(for_watching(ours, without=["--nproc-per-node"]), hides_secrets=True))


def watch_line(ours: Sequence[str], command: Sequence[str]) -> str:
    return " ".join(["launch watch", *as_typed(for_watching(ours)), shlex.join(command) or "COMMAND"])


def advice_for_program(words: list[str], ours: Sequence[str] = ()) -> str | None:
    """For a plain launch that begins with the program that would run the script without us."""
    program = os.path.basename(words[0])
    rest = words[1:]
    if re.fullmatch(r"python[0-9.]*", program):
        own = ""
        if "/" in words[0]:
            own = f"--python {shlex.quote(words[0])} "
        script = shlex.join(each for n, each in enumerate(rest) if (n, each) != (0, "-u")) or "SCRIPT"
        return f"launch starts Python itself\n  Write: launch {own}{script}"
    if words[0] in ("uv", "poetry", "pdm", "pipenv", "hatch", "pixi") and rest[:1] == ["run"]:
        script = shlex.join(rest[1 + (rest[1:2] == ["python"]) :]) or "SCRIPT"
        return (
            f"launch starts Python itself, so it needs to be in the environment that {program} has made\n"
            f"  Write: {program} run launch {script}\n"
            f"  Or name that environment's interpreter: launch --python .venv/bin/python {script}"
        )
    if words[0] == "torchrun":
        return (
            f"launch replaces torchrun\n  Write: launch {shlex.join(rest) or 'SCRIPT'}\n"
            f"  Or keep torchrun, and have its ranks supervised: {watch_line(ours, words)}"
        )
    if os.path.isfile(words[0]) or os.path.isfile(os.path.join(words[0], "__main__.py")):
        return None  # a script of that name
    if words[0] in START_THEIR_OWN_RANKS:
        return (
            f"{words[0]} starts its own ranks, and so does a plain launch\n  Write: {watch_line(ours, words)}"
        )
    if words[0] == "watch":
        return f"options go after the word `watch`\n  Write: {watch_line(ours, rest)}"
    return None


def advice_for_watching(words: list[str], ours: Sequence[str]) -> str | None:
    """For a command that `launch watch` could not run, or below which it would find no rank."""
    program = os.path.basename(words[0])
    if _is_assignment(words[0]) and not _is_a_whole_line(words):
        return f"{words[0].partition('=')[0]}=... is no program\n  Write: {_with_variables(words, ours)}"
    if _is_a_whole_line(words):
        return f"the command is one quoted word\n  Write: {_unquoted(words[0], ours)}"
    if words[0] == "launch":
        rest = words[1:]
        if rest[:1] == ["watch"]:
            line = watch_line(ours, rest[1:])
        elif rest and rest[0] in COMMANDS:
            line = shlex.join(words)
        else:
            line = " ".join(["launch", *as_typed(ours), shlex.join(rest) or "SCRIPT"])
        return f"launch supervises its ranks already, so there is nothing to watch\n  Write: {line}"
    if program == "sbatch":
        return (
            "sbatch only submits a job, whose ranks `launch watch` would not see\n"
            f"  Put `launch watch` before the training command inside the batch script, and run: {shlex.join(words)}"
        )
    if program == "srun":
        return (
            "Slurm starts srun's tasks, so `launch watch` would not see them\n"
            "  Inside sbatch or salloc, launch reaches every node by itself. Leave srun and its options out.\n"
            f"  Write: {_without_srun(words, ours)}"
        )
    return None


def _is_assignment(word: str) -> bool:
    name, equals, _ = word.partition("=")
    return bool(equals and VARIABLE_NAME.fullmatch(name)) and not os.path.exists(word)


def _is_a_whole_line(words: list[str]) -> bool:
    """A path may have spaces too, and may exist only on the hosts."""
    parts = words[0].split()
    if len(words) > 1 or len(parts) < 2 or os.path.exists(words[0]):
        return False
    return "/" not in parts[0] or os.path.isfile(parts[0]) or _is_assignment(parts[0])


def _with_variables(words: list[str], ours: Sequence[str]) -> str:
    command = list(words)
    options = list(ours)
    before = ""
    while command and _is_assignment(command[0]):
        name, _, value = command.pop(0).partition("=")
        if name == "CUDA_VISIBLE_DEVICES":  # the plan has to know it
            before = f"{name}={shlex.quote(value)} "
        else:
            options.append(f"--env={name}={value}")
    return before + watch_line(options, command)


def _unquoted(line: str, ours: Sequence[str]) -> str:
    in_a_shell = watch_line(ours, ["bash", "-c", line])
    if _SHELL_SYNTAX.search(line):
        return in_a_shell
    try:
        return _with_variables(shlex.split(line), ours)
    except ValueError:  # a quote is not closed
        return in_a_shell


def _without_srun(words: list[str], ours: Sequence[str]) -> str:
    for n, word in enumerate(words):
        if os.path.basename(word) in START_THEIR_OWN_RANKS or word.endswith(".sh") or word in ("bash", "sh"):
            return watch_line(ours, words[n:])
        if is_python(word):  # srun would have made each of these a rank
            return " ".join(["launch", *as_typed(ours), shlex.join(words[n + 1 :]) or "SCRIPT"])
    return watch_line(ours, [])
