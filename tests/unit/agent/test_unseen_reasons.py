"""Why no rank is seen below a watched command."""

import pytest

from launcher.agent.workers.unseen_reasons import Descendant, certain_reason, likely_reason

SITE = "/cache/site"
HOOKED = {"LAUNCH_WATCH": "1:/probe", "LAUNCH_RANK": "0", "PYTHONPATH": f".:{SITE}"}
REPLACED = HOOKED | {"PYTHONPATH": "."}
RANK = {"RANK": "0", "WORLD_SIZE": "2"}
SHELL = Descendant(["bash", "run.sh"], 0.0)


def python(env, line="x.py", cpu_seconds=5.0, **more):
    return Descendant(["/usr/bin/python3", *line.split()], cpu_seconds, env, **more)


@pytest.mark.parametrize(
    ("process", "words"),
    [
        (python(REPLACED | RANK), "PYTHONPATH=.:$PYTHONPATH"),
        (python(REPLACED, has_torch=True), "PYTHONPATH=.:$PYTHONPATH"),
        (python(REPLACED | RANK, is_below_a_trainer=True), "has been replaced"),
        (python(HOOKED | RANK | {"PYTHONPATH": ""}), "has been unset"),
        (python(RANK), "`env -i`"),
        (python(HOOKED | RANK, "-I x.py"), "Remove -I."),
        (python(HOOKED | RANK, "-W ignore -uE x.py"), "Remove -E."),
        (python(HOOKED | RANK, "-S -m x"), "Remove -S."),
    ],
)
def test_a_busy_rank_without_the_hook_is_certain(process, words):
    assert words in certain_reason([SHELL, process], SITE)


@pytest.mark.parametrize(
    "process",
    [
        python(HOOKED | RANK, has_torch=True),
        python(HOOKED | RANK, "x.py -I"),
        python(HOOKED | RANK, "-m x -E"),
        python(HOOKED | RANK, "-Wignore::ImportWarning x.py"),
        python(REPLACED),
        python(REPLACED | RANK, cpu_seconds=0.01),
        python(REPLACED, has_torch=True, is_below_a_trainer=True),
        Descendant(["docker", "run"], 5.0),
    ],
)
def test_nothing_else_is_certain(process):
    assert certain_reason([SHELL, process], SITE) is None


@pytest.mark.parametrize(
    ("process", "words"),
    [
        (Descendant(["/usr/bin/docker", "run"], 0.1), "runs docker"),
        (Descendant(["apptainer", "exec"], 0.1), "--wrap"),
        (Descendant(["srun", "torchrun"], 0.1), "Leave srun out"),
        (Descendant(["pdsh", "-w", "a"], 0.1), "--resources"),
        (Descendant(["./trainer"], 20.0), "trainer, which does not seem to be Python"),
        (python(REPLACED), "PYTHONPATH=.:$PYTHONPATH"),
        (python(HOOKED | RANK), "sitecustomize.py"),
        (python(HOOKED, has_torch=True), "plain `launch SCRIPT`"),
    ],
)
def test_the_likely_reason_follows_the_evidence(process, words):
    assert words in likely_reason([SHELL, process], SITE)
