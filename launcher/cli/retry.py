"""`launch retry`."""

import os
import shlex
from typing import Any

from launcher import wording
from launcher.cli import run as launching
from launcher.cli import terminal
from launcher.cli.parser import run_parser
from launcher.errors import Refused
from launcher.record.runs import Run, all_runs, find_run
from launcher.render.tasks import has_failed

_DESCRIPTION = """\
Run the tasks of a sweep again that failed or never ran, as a new run.
They keep their numbers, and the sweep's options. Any option of `launch` may
follow RUN, and replaces the earlier one."""


def main(words: list[str]) -> int:
    parser = run_parser("retry", _DESCRIPTION)
    parser.add_argument("--force", action="store_true", help="also those that may still be running")
    named = words[:1] if words and not words[0].startswith("-") else []
    own = [word for word in words if word in parser.options]
    parsed = parser.parse_args([*named, *own])
    added, rest = launching.make_parser().split([word for word in words[len(named) :] if word not in own])
    if rest:
        raise Refused(f"unexpected {shlex.join(rest)}\n  Write: launch retry [RUN] [OPTIONS]")
    run = find_run(
        parsed.run or next((each.id for each in reversed(all_runs()) if each.about["tasks"]), None)
    )
    recorded = _recorded_words(run, added)
    if not (tasks := _tasks_to_run(run, parsed.force)):
        terminal.say(f"run {run.id} has no task that failed or never ran")
        return 0
    _enter(recorded["folder"][0], has_options=bool(added))
    terminal.say(
        f"running {'task' if len(tasks) == 1 else 'tasks'} {wording.spans(tasks)} of run {run.id} again"
    )
    return launching.launch([*recorded["options"], *added], recorded["script"], tasks)


def _recorded_words(run: Run, added: list[str]) -> dict[str, list[str]]:
    recorded: dict[str, list[str]] | None = run.about.get("words")
    if not recorded:
        raise Refused(
            f"run {run.id} has no command line of a sweep on record\n  Only `launch --each` can be retried."
        )
    if not run.is_own:
        raise Refused(f"run {run.id} is not among your own, so its command is not run\n  Launch it yourself.")
    if not run.is_over:
        raise Refused(f"run {run.id} is still going\n  Wait for it with `launch wait {run.id}`.")
    given = {" ".join(word.split("=")[: 2 if word.startswith("--env=") else 1]) for word in added}
    if missing := [each for each in recorded["withheld"] if each not in given]:
        again = " ".join(f"{each}{'=' if ' ' in each else ' '}..." for each in missing)
        raise Refused(
            f"run {run.id} had options whose values are never recorded\n  Repeat them: launch retry {run.id} {again}"
        )
    return recorded


def _tasks_to_run(run: Run, force: bool) -> dict[int, list[str]]:
    def is_due(task: dict[str, Any]) -> bool:
        has_succeeded = task["exit_code"] == 0 and not task["stopped"]
        return has_failed(task) or not (has_succeeded or task["ended_by"] == "stopped")

    if not (tasks := run.report()["tasks"]):
        raise Refused(f"run {run.id} started no task\n  Launch it again, or retry the run before it.")
    due = list(filter(is_due, tasks))
    if (risky := [each for each in due if each["may_still_run"]]) and run.needs_cleanup and not force:
        hosts = wording.some(sorted({each["host"] for each in risky}))
        survives = f"`launch attach {run.id}` gets their results. " * bool(run.about.get("survive"))
        raise Refused(
            f"tasks of run {run.id} may still be running on {hosts}: {wording.spans(each['task'] for each in risky)}\n"
            f"  {survives}`launch cleanup {run.id}` ends them. If that host is off, pass --force."
        )
    return {each["task"]: each["args"] for each in due}


def _enter(folder: str, has_options: bool) -> None:
    try:
        if has_options and not os.path.samefile(folder, "."):  # they may hold paths from here
            raise Refused(
                f"the sweep ran in another folder\n  To add options, first run: cd {shlex.quote(folder)}"
            )
        os.chdir(folder)
    except OSError as error:
        raise Refused(
            f"cannot enter {folder}, where the sweep ran: {error.strerror}\n  Launch it anew."
        ) from None
    os.environ["PWD"] = folder
