"""Which hosts a launch is for, and how each gets to its interpreter."""

import os
from dataclasses import replace

from launcher.common import debuglog
from launcher.options.record import Options
from launcher.planning.environment import forwarded
from launcher.planning.hosts import Host, merge_entries
from launcher.spec.inline import InlineHosts
from launcher.spec.resources import parse_resources
from launcher.spec.schedulers import from_torques_gpu_file, is_torques_gpu_file
from launcher.spec.text import read_text, refuse_if_any
from launcher.transport.dialer import ConnectOptions, Dialer, ShowOutput
from launcher.transport.here import current_folder, default_python
from launcher.transport.script import Startup


def load_hosts(path: str | None, access: ConnectOptions | None = None) -> list[Host]:
    """Returns the hosts of --resources or --hosts, spares included, or else Slurm's nodes or this machine."""
    if isinstance(path, InlineHosts):
        return parse_hosts(path.as_lines(), "--hosts")
    if path is not None:
        text = read_text(path, "resource file")
        if is_torques_gpu_file(path, os.environ):
            text = from_torques_gpu_file(text)
        return parse_hosts(text, path)
    if access and access.allocation:
        return [Host(node, cpu_workers=tasks) for node, tasks in access.allocation.tasks.items()]
    return [Host("localhost")]


def parse_hosts(text: str, file: str) -> list[Host]:
    entries, mistakes = parse_resources(text, file)
    hosts, conflicts = merge_entries(entries)
    refuse_if_any([*mistakes, *conflicts])
    return hosts


def make_dialer(host: Host, options: Options, show_output: ShowOutput | None = None) -> Dialer:
    access = options.access
    inherits = access.transport_for(host).inherits_environment and not access.wrap
    python = chosen_python(host, options)
    workdir = None
    if not options.sync:
        workdir = host.settings.get("workdir") or _workdir(options)
    exports = options.exports or {}
    if not (exports or inherits):
        exports = forwarded(os.environ)
    startup = Startup(
        python=python or fallback_python(options),
        python_is_default=not python,
        workdir=workdir,
        setup=host.settings.get("setup") or options.setup,
        exports=exports,
        extend_path=not (inherits and access.is_local(host)) or bool(python),
        any_python=bool(access.wrap) and not python,  # a container seldom has the launcher's
        patience=max(options.peer_timeout, 10),
    )
    return Dialer(access, host, startup, show_output)


def pinned(options: Options) -> Options:
    """The same options, with all that depends on this folder and this interpreter spelt out."""
    here = ""
    with debuglog.suppress(OSError):  # with --workdir, the job can do without this folder
        here = os.getcwd()
    workdir = _workdir(options)
    origin = here
    if workdir and os.path.normpath(options.workdir or ".") not in (".", here):
        origin = f"{here}, in {workdir}"
    return replace(
        options,
        python=_named_python(options),
        workdir=workdir,
        origin=origin,
        default_python=fallback_python(options),
    )


def in_the_copy(path: str) -> str:
    """For --sync: an absolute path into the working folder becomes relative."""
    if not os.path.isabs(path):
        return path
    folder, name = os.path.split(path)
    for real in (os.path.join(os.path.realpath(folder), name), os.path.realpath(path)):
        inside = os.path.relpath(real, os.path.realpath(current_folder()))
        if inside.partition("/")[0] != "..":
            return f"./{inside}"
    return path


def chosen_python(host: Host, options: Options) -> str | None:
    return host.settings.get("python") or _named_python(options)


def _named_python(options: Options) -> str | None:
    """With --sync, a relative path inside the working folder means the copy's."""
    python = options.python
    if not python or (options.sync and not os.path.normpath(python).startswith("..")):
        return python
    return _anchored(python, is_program=True)


def fallback_python(options: Options) -> str:
    return options.default_python or default_python()


def _workdir(options: Options) -> str | None:
    """Returns the workers' folder. With --sync there is none yet, since each host chooses its copy."""
    if options.sync:
        return None
    return _anchored(options.workdir or ".")


def _anchored(path: str, is_program: bool = False) -> str:
    if path.startswith(("/", "~")) or (is_program and "/" not in path):
        return path
    if ".." in path:
        return os.path.abspath(path)
    return os.path.normpath(os.path.join(current_folder(), path))
