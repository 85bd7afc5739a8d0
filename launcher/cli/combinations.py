"""Which options need one another, and which exclude one another."""

import re
from typing import Any

from launcher.errors import Refused

# Options that do nothing without another, and an example of that other.
_NEEDS = {
    "resume_if": ("restart_args", "--restart-args=--resume"),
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
# Options that a sweep cannot obey, and what to do in their place.
_FOR_GROUPS_ONLY = {
    "max_restarts": "Use --retries.",
    "min_workers": "Drop it. A sweep goes on without a lost host anyway.",
    "master_port": "Drop it. Tasks that run side by side cannot share a port.",
    "resume_if": "Drop it. With --retries, every try but the first gets --restart-args.",
    "requeue": "Drop it.",
    "share": "Drop it.",
    "standby": "Drop it.",
}
# A sweep obeys these only with --gpus-per-task, which makes each task a group.
_FOR_SEVERAL_RANKS = {
    "stall_timeout": "Use --task-timeout.",
    "progress_timeout": "Use --task-timeout.",
    "master_addr": "Drop it.",
}


def check_combinations(given: dict[str, Any]) -> None:
    """Refuses options that would do nothing, or that contradict each other."""
    if given.get("independent"):
        _check_sweep(given)
    if given.get("progress_timeout") and given.get("no_probe"):
        raise Refused("--progress-timeout needs the probe, so it cannot go with --no-probe\n  Drop one.")
    _check_restarts(given)
    _check_pairs(given)
    _check_another_try(given)
    _check_sync(given)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_sweep(given: dict[str, Any]) -> None:
    remedies = dict(_FOR_GROUPS_ONLY)
    if given.get("gpus_per_task", 1) == 1:
        remedies |= _FOR_SEVERAL_RANKS
    mode = "--each" if given.get("tasks") else "--independent"
    for name, remedy in remedies.items():
        if given.get(name):
            raise Refused(f"{flag(name)} is for a group of ranks, so it cannot go with {mode}\n  {remedy}")


def _check_another_try(given: dict[str, Any]) -> None:
    """A count of 0 will do, since that is how a command line turns off the restarts of launch.toml."""
    count = "retries" if given.get("independent") else "max_restarts"
    if count in given:
        return
    remedy = f"Add it, as in {flag(count)} 3"
    if given.get("no_restart_on"):
        raise Refused(f"--no-restart-on does nothing without {flag(count)}\n  {remedy}")
    if given.get("restart_args") and not (given.get("resume_if") or given.get("requeue")):
        raise Refused(f"--restart-args does nothing without {flag(count)}\n  {remedy}")


def _check_restarts(given: dict[str, Any]) -> None:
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
