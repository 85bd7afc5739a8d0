"""Which options need one another, and which exclude one another."""

import re
from typing import Any

from launcher.errors import Refused

# Options that do nothing without another, and an example of that other.
_NEEDS = {
    "resume_if": ("restart_args", "--restart-args=--resume"),
    "no_restart_on": ("max_restarts", "--max-restarts 3"),
    "standby": ("max_restarts", "--max-restarts 3"),
    "min_workers": ("max_restarts", "--max-restarts 3"),
    "gpu_memory": ("gpus", "--gpus 2"),
    "retries": ("independent", "--each FILE"),
    "task_timeout": ("independent", "--each FILE"),
    "gpus_per_task": ("tasks", "--each FILE"),
}
_EXCLUDES = {
    "gpus": ("cpu", "no_gpu_check", "nproc_per_node", "allow_busy_gpus"),
    "gpus_per_task": ("survive", "workers_per_gpu"),
    "stdin": ("detach", "each", "independent"),
}
_FOR_GROUPS_ONLY = ("resume_if", "requeue", "share", "standby")


def check_combinations(given: dict[str, Any]) -> None:
    if given.get("independent") and given.get("max_restarts"):
        raise Refused("--max-restarts restarts a group, and independent tasks are none\n  Use --retries.")
    if given.get("progress_timeout") and given.get("independent") and given.get("gpus_per_task", 1) == 1:
        raise Refused("--progress-timeout watches a group, and independent tasks are none\n  Drop it.")
    if given.get("progress_timeout") and given.get("no_probe"):
        raise Refused("--progress-timeout needs the probe, so it cannot go with --no-probe\n  Drop one.")
    _check_restarts(given)
    _check_pairs(given)
    _check_sync(given)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_restarts(given: dict[str, Any]) -> None:
    for name in _FOR_GROUPS_ONLY if given.get("independent") else ():
        if given.get(name):
            raise Refused(f"{flag(name)} is for a group, and independent tasks are none\n  Drop it.")
    if "" in given.get("share", ()):
        raise Refused("--share is empty\n  Give it a value, or leave it out.")
    for other in ("no_probe", "no_python") if given.get("standby") else ():
        if given.get(other):
            raise Refused(
                f"--standby needs a Python worker's probe, so it cannot go with {flag(other)}\n  Drop one."
            )


def _check_pairs(given: dict[str, Any]) -> None:
    for name, (other, example) in _NEEDS.items():
        if given.get(name) and not given.get(other):
            needed = re.split("[ =]", example)[0]
            raise Refused(f"{flag(name)} does nothing without {needed}\n  Add it, as in {example}")
    for name, others in _EXCLUDES.items():
        if given.get(name) and (clash := next(filter(given.get, others), None)):
            raise Refused(f"{flag(name)} cannot go with {flag(clash)}\n  Drop one.")


def _check_sync(given: dict[str, Any]) -> None:
    if not given.get("sync"):
        if given.keys() & {"sync_include", "sync_dir"}:
            raise Refused("--sync-include and --sync-dir go with --sync\n  Add it.")
        return
    if "workdir" in given:
        remedy = "Drop it. To choose where the copies are kept, use --sync-dir."
        raise Refused(f"--sync runs in a copy of this folder, so it cannot go with --workdir\n  {remedy}")
    if not given.get("sync_dir", "/").startswith(("/", "~")):
        raise Refused("--sync-dir is a place on the hosts\n  Begin it with / or ~.")
