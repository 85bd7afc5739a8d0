"""Interpreters of other versions."""

import glob
import os
import shutil
import subprocess

from support import lacking


def bare_environment(version, folder):
    """A virtual environment with nothing in it."""
    pyenv = glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python"))
    for python in filter(None, [*pyenv, shutil.which(f"python{version}")]):
        if (
            subprocess.run(
                [python, "-m", "venv", "--without-pip", folder], check=False, capture_output=True
            ).returncode
            == 0
        ):
            return str(folder / "bin" / "python")
    return lacking(f"needs python{version} on PATH or under pyenv")
