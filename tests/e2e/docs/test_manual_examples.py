"""The manual says what the product does."""

import re
import shlex
import subprocess
import sys

import pytest
from support import EXAMPLES, ROOT, WORKERS, need_programs
from support.manual import README, blocks, page

from launcher.cli.command_list import COMMANDS
from launcher.planning.environment import FORWARDED_PREFIXES


@pytest.mark.torch
def test_the_readmes_make_commands(box):
    """Installing is left out here: `.ci/run` does that on a new machine, and test_packaging offline."""
    need_programs("make")
    assert re.findall(r"(?m)^make (\w+)", *blocks("sh", README)) == ["demo", "test"]
    make = ["make", "-C", ROOT, f"VENV={sys.prefix}"]
    make += [f"--old-file={sys.prefix}/.{step}" for step in ("demo", "horovod")]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", box.spawn([*make, "demo"]).wait(0).out)]
    assert losses[-1] < losses[0] / 10
    assert "bin/pytest" in box.spawn([*make, "--dry-run", "test"]).wait(0).out


@pytest.mark.torch
@pytest.mark.parametrize(("number", "code"), [(0, 0), (1, 124)])
@pytest.mark.slow
def test_the_readmes_output_is_real(box, number, code):
    def steady(text):
        return re.sub(r"(pid|stalled for) \d+", r"\1 N", text)

    command, shown = blocks("console", README)[number].split("\n", 1)
    box.write("resource_info", *blocks("resources", README))
    (box.work / "examples").symlink_to(EXAMPLES)
    launch = box.run(*shlex.split(command.removeprefix("$ launch")), expect=code)
    assert steady(shown.removeprefix("...\n")) in steady(launch.out + launch.err)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_a_terminal_and_every_option_is_documented(box, command):
    shown = box.run(*command.split(), "--help" if command else "--help-all").out
    assert max(map(len, shown.splitlines())) <= 80
    documented = set(re.findall(r"--[a-z-]+", page("command-line").read_text() + page("options").read_text()))
    assert set(re.findall(r"(?m)^  (?:-\w(?: N)?, )?(--[a-z-]+)", shown)) <= documented


def test_every_variable_is_documented(box):
    (record,) = box.run("--cpu", WORKERS / "report.py").records()
    plain = subprocess.check_output([sys.executable, WORKERS / "report.py"], env=box.env, text=True)
    names = {name for name in record if f'"{name}"' not in plain} - {"PWD", "OLDPWD", "SHLVL", "_"}
    documented = set(re.findall(r"`([A-Z_0-9]+)", page("environment").read_text()))
    assert "RANK" in names and names | set(FORWARDED_PREFIXES) <= documented


@pytest.mark.torch
def test_the_python_examples_run(box):
    script, test = blocks("python", page("python-api"))
    box.spawn([sys.executable, box.write("example.py", script)]).wait(0)
    pytest_argv = [sys.executable, "-m", "pytest", "-k", "2.5", box.write("test_example.py", test)]
    assert "1 passed" in box.spawn(pytest_argv).wait(0).out
