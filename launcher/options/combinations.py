"""Refusing options that would do nothing, or that contradict each other."""

from collections.abc import Mapping
from typing import Any

from launcher.errors import Refused
from launcher.options.table import BY_FLAG


def check_combinations(given: Mapping[str, Any]) -> None:
    """Raises `Refused` for the first problem. `given` has the value for each flag, and True for a switch."""
    # A value such as `--max-restarts 0` turns its option off.
    active = [flag for flag, value in given.items() if value]
    _check_exclusions(active)
    sweep = next((flag for flag in ("--each", "--independent") if flag in active), None)
    if sweep and given.get("--gpus-per-task", 1) == 1:
        _check_single_tasks(active, sweep)
    _check_needs(active)
    _check_another_try(given, is_sweep=bool(sweep))


def _check_exclusions(active: list[str]) -> None:
    for flag in active:
        for other, remedy in BY_FLAG[flag].excludes.items():
            if other in active:
                raise Refused(f"{flag} cannot be used with {other}\n  {remedy}")


def _check_single_tasks(active: list[str], sweep: str) -> None:
    for flag in active:
        if remedy := BY_FLAG[flag].not_for_single_tasks:
            raise Refused(f"{flag} cannot be used with {sweep}\n  {remedy}")


def _check_needs(active: list[str]) -> None:
    for flag in active:
        needs = BY_FLAG[flag].needs
        if needs and not any(other in active for other in needs):
            raise _does_nothing(flag, needs[0])


def _check_another_try(given: Mapping[str, Any], is_sweep: bool) -> None:
    """Checks the options that serve both a job's restarts and a sweep's retries."""
    count = "--max-restarts"
    if is_sweep:
        count = "--retries"
    # A count of 0 is enough, since that is how a command line turns off the restarts of launch.toml.
    if count in given:
        return
    if given.get("--no-restart-on"):
        raise _does_nothing("--no-restart-on", count)
    resumes = given.get("--resume-if") or given.get("--requeue")
    if given.get("--restart-args") and not resumes:
        raise _does_nothing("--restart-args", count)


def _does_nothing(flag: str, needed: str) -> Refused:
    return Refused(f"{flag} does nothing without {needed}\n  Add {BY_FLAG[needed].usage}, or remove {flag}.")
