"""From the arguments of a `live_run_parser` to the values that client/ takes."""

import argparse

from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.client.handle import RunHandle
from launcher.client.on_hosts import HostAccess


def host_access(parsed: argparse.Namespace) -> HostAccess:
    return HostAccess(parsed.resources, lambda: shared.read_options(parsed, []))


def open_handle(parsed: argparse.Namespace, name: str | None) -> RunHandle:
    """The run of this name, with its hosts to be reached as the command line says."""
    return RunHandle.find(name, terminal.say, host_access(parsed))
