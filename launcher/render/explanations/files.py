"""A file that the failed rank's host lacks, and another machine has."""

import posixpath
import shlex
from collections.abc import Callable

from launcher import wording
from launcher.diagnosis.failure.clues import LAUNCHER, Presence, clues_to
from launcher.render.explanations.case import Case

Answers = dict[int, Presence]
"""What each host has answered about one path."""


def missing_file(case: Case) -> list[str]:
    """Says nothing of a file that is nowhere, or that could not be looked for."""
    return _first_story(case, _left_out, _elsewhere, _folder_elsewhere)


def module_left_out(case: Case) -> list[str]:
    return _first_story(case, _left_out)


def _first_story(case: Case, *stories: Callable[[Case, Presence, Answers], list[str]]) -> list[str]:
    by_path: dict[str, Answers] = {}
    for host, clues in sorted(clues_to(case.failure, case.state).items()):
        for file in clues.files:
            by_path.setdefault(file.path, {})[host] = file
    lacking = [file for file in case.clues(case.worker_at_fault.host_index).files if not file.exists]
    for story in stories:
        for file in lacking:
            if lines := story(case, file, by_path[file.path]):
                return lines
    return []


def _left_out(case: Case, file: Presence, answers: Answers) -> list[str]:
    here = answers.get(LAUNCHER)
    path = file.path
    # If a host has it, the job wrote it there, and the launching machine's is an old one.
    if here is None or [host for host, each in answers.items() if each.exists] != [LAUNCHER]:
        return []
    host = case.worker_at_fault.host
    folder = here.ignored_as.rstrip("/")
    whole = f", or --sync-include {shlex.quote(folder)} for that whole folder" if folder != path else ""
    return {
        "ignored": [
            f"--sync left out {path}, as it does whatever .gitignore lists, and Python environments.",
            f"Add --sync-include {shlex.quote(path)}{whole}.",
        ],
        "link": [
            f"{path} is reached through a symlink. --sync copied the link, but its target is missing on {host}.",
            "Put the target at the same path on every host, or replace the link by a copy.",
        ],
        "outside": [
            f"{path} is on the launching machine, but not on {host}, where the job runs in --sync's copy.",
            "Keep it in the working folder and name it by a relative path, or copy it to every host.",
        ],
    }.get(here.left_out, [])


def _elsewhere(case: Case, file: Presence, answers: Answers) -> list[str]:
    having = [host for host, each in answers.items() if each.exists]
    if not having:
        return []
    lacking = [host for host, each in answers.items() if not each.exists and host != LAUNCHER]
    remedy = "Copy it to every host, or put it on a file system that they share."
    if having != [LAUNCHER]:
        remedy += " If one rank writes it, have one on each host do so, or broadcast its content."
    elif not posixpath.isabs(file.path):
        remedy += " It is in the folder that you launched from, which --sync would copy."
    return [
        f"{file.path} is missing on {_names(case, lacking)}, but exists on {_names(case, having)}.",
        remedy,
    ]


def _folder_elsewhere(case: Case, file: Presence, answers: Answers) -> list[str]:
    having = [host for host, each in answers.items() if each.has_folder]
    if file.has_folder or not having or "No module named" in case.failure.details:
        return []
    host = case.worker_at_fault.host
    others = _names(case, having)
    return [
        f"{file.path} was not found on any host. Its folder is missing on {host}, but exists on {others}.",
        "If the script writes that file, have every rank call os.makedirs(folder, exist_ok=True) first.",
    ]


def _names(case: Case, hosts: list[int]) -> str:
    """The launching machine is named only if no host of the job is: it may well be one of them."""
    labels = [case.state.plan.hosts[host].label for host in hosts if host != LAUNCHER]
    return wording.some(labels) or "the launching machine"
