"""Installed the usual ways, `launch` works outside the checkout."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, need_programs


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_launch_runs_a_job(box, tmp_path, way):
    need_programs("git")

    def run(*argv):
        subprocess.run(argv, check=True, cwd=source, stdout=subprocess.DEVNULL)

    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path)  # by way of the sdist
        (package,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", "-q")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-qm", "all")
        package = f"git+file://{source}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "-q", "--no-compile", package
    )
    shutil.rmtree(source)

    box.write("x.py", "import sys; print(sys.executable, '_launch_probe' in sys.modules)")
    launch = [venv / "bin/launch", "--cpu", "x.py"]
    assert box.spawn(launch).wait(0).out == f"{venv}/bin/python True\n"
    assert list(venv.glob("lib/*/site-packages/launcher/py.typed"))
    # With no torch of its own, as under pipx, it takes the active environment's interpreter.
    assert box.spawn(launch, {"VIRTUAL_ENV": sys.prefix}).wait(0).out == f"{sys.prefix}/bin/python True\n"
