"""Which hosts a launch is for, and how each gets to its interpreter."""

import importlib.util
import os
import sys

from launcher.errors import Refused
from launcher.job.options import Options
from launcher.plan.environment import forwarded
from launcher.plan.hosts import Host, merge_entries
from launcher.spec.text import read_text, refuse_if_any
from launcher.transport.dialer import Dialer
from launcher.transport.script import Startup


def load_hosts(path: str | None) -> list[Host]:
    """Spares included."""
    if path is None:
        return [Host("localhost")]
    return parse_hosts(read_text(path, "resource file"), path)


def parse_hosts(text: str, file: str) -> list[Host]:
    from launcher.spec.resources import parse_resources  # pyparsing is slow to import

    entries, mistakes = parse_resources(text, file)
    hosts, conflicts = merge_entries(entries)
    refuse_if_any([*mistakes, *conflicts])
    return hosts


def make_dialer(host: Host, options: Options) -> Dialer:
    local = options.access.is_local(host)
    python = host.settings.get("python") or (options.python and _anchored(options.python, is_program=True))
    startup = Startup(
        python=python or default_python(),
        python_is_default=not python,
        workdir=host.settings.get("workdir") or _anchored(options.workdir or "."),
        setup=host.settings.get("setup") or options.setup,
        exports={} if local else forwarded(os.environ),
        extend_path=not local or bool(python),
        patience=max(options.peer_timeout, 10),
    )
    return Dialer(options.access, host, startup)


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
    return named if os.path.isabs(named) and os.path.realpath(named) == real else real


def _anchored(path: str, is_program: bool = False) -> str:
    if path.startswith(("/", "~")) or (is_program and "/" not in path):
        return path
    return os.path.abspath(path) if ".." in path else os.path.normpath(os.path.join(current_folder(), path))
