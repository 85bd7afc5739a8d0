"""This machine's interpreter and folder, which are the defaults for every host."""

import importlib.util
import os
import sys

from launcher.errors import Refused


def default_python() -> str:
    """Our own; but a launcher installed by pipx has no torch, and then the active environment is meant."""
    if "torch" not in sys.modules and importlib.util.find_spec("torch") is None:
        for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            python = os.path.join(os.environ.get(variable, ""), "bin", "python")
            if os.path.isabs(python) and os.path.exists(python):
                return python
    return sys.executable


def current_folder() -> str:
    """As the user reached it: a link such as /home/me is likelier to exist on other hosts than its target."""
    try:
        real, named = os.getcwd(), os.environ.get("PWD", "")
    except OSError:
        raise Refused("the current folder no longer exists\n  Change to one that does.") from None
    if os.path.isabs(named) and os.path.realpath(named) == real:
        return named
    return real


def unused_venv(python: str | None) -> str:
    """A remedy for a missing torch, if the working folder has an environment that the workers do not run in."""
    for folder in (".venv", "venv"):
        theirs = os.path.join(folder, "bin", "python")
        if os.path.exists(theirs) and os.path.abspath(folder) != os.path.dirname(
            os.path.dirname(python or "")
        ):
            return f"There is a ./{folder} here, which was not used. To run in it: --python {theirs}"
    return ""
