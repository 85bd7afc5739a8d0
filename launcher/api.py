"""The Python API. Its options go through the command line's own parser, so the two cannot drift apart."""

import io
import marshal
import os
import pickle
import shlex
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import cloudpickle

from launcher import wording
from launcher.cli import options as shared
from launcher.cli.parser import Parser
from launcher.errors import Refused, RunFailed
from launcher.planning.hosts import Host
from launcher.planning.model import Plan
from launcher.probe.frames import is_users
from launcher.supervisor.embedded import on_own_thread, python_streams, run_embedded
from launcher.supervisor.hosts import in_the_copy, load_hosts, parse_hosts
from launcher.supervisor.options import Command, Options
from launcher.supervisor.preflight import dry_run

T = TypeVar("T")
Resources = str | os.PathLike[str] | Sequence[str] | None

PICKLE_LIMIT = 256 << 20


def plan(resources: Resources = None, **options: Any) -> Plan:
    """The workers that `run` would start, as `launch --dry-run` lists them."""
    parsed = parse_options(options, [])
    return on_own_thread(dry_run(parsed, hosts_of(resources, parsed), lambda *_: None))


@overload
def run(
    target: Callable[..., T],
    resources: Resources = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[T]: ...


@overload
def run(
    target: str | os.PathLike[str], resources: Resources = None, args: Sequence[Any] = (), **options: Any
) -> list[None]: ...


def run(
    target: Any,
    resources: Resources = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Any]:
    """Runs a function or a script in every worker, and returns each rank's result in rank order.

    `options` are the command line's, with underscores: `cpu=True, nproc_per_node=2, env={"A": "1"}`.
    Raises `Refused` if nothing was started, and `RunFailed` for any other end than success.
    """
    if isinstance(args, str | bytes):
        raise Refused("args is a string\n  Pass a list or a tuple of arguments.")
    if callable(target):
        parsed = with_call(parse_options(options, []), target, args, kwargs or {})
    elif kwargs:
        raise Refused("a script takes no kwargs\n  Put its options in args.")
    else:
        parsed = parse_options(options, [os.fspath(target), *map(str, args)])
    hosts = hosts_of(resources, parsed)
    report, job = run_embedded(parsed, lambda: hosts, python_streams())
    raise_unless_succeeded(report)
    if not callable(target):
        return [None] * len(report["ranks"])
    results = [job.results.get(rank) for rank in range(len(report["ranks"]))]
    if silent := [rank for rank, result in enumerate(results) if not result]:
        summary = f"{wording.ranks(silent)} exited without returning from the function"
        raise RunFailed(
            report | {"outcome": "failed", "exit_code": 1, "summary": summary, "culprits": silent}
        )
    return [pickle.loads(result or b"") for result in results]


def raise_unless_succeeded(report: dict[str, Any]) -> None:
    if report["outcome"] == "refused":
        raise Refused(report["summary"])
    if report["outcome"] != "succeeded":
        raise RunFailed(report)


def hosts_of(resources: Resources, options: Options) -> list[Host]:
    if resources is None or isinstance(resources, str | os.PathLike):
        return load_hosts(None if resources is None else os.fspath(resources), options.access)
    return parse_hosts("\n".join(resources), "<resources>")


def parse_options(options: Mapping[str, Any], script: list[str]) -> Options:
    parser = Parser("launch", "", add_help=False)
    shared.add_job_options(parser)
    shared.add_supervision_options(parser)
    if options.get("requeue"):
        raise Refused("requeue= needs Slurm's signals, which belong to this program\n  Use the command line.")
    words = [word for name, value in options.items() for word in _words(name, value)]
    return shared.read_options(parser.parse_args(parser.split(words)[0]), script)


def _words(name: str, value: Any) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return [flag] * bool(value)
    if isinstance(value, Mapping):
        return [f"{flag}={key}={each}" for key, each in value.items()]
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [f"{flag}={value}"]
    parts = list(map(str, value))
    if name in ("env", "env_file", "sync_include", "share"):
        return [f"{flag}={part}" for part in parts]
    return [f"{flag}={shlex.join(parts) if name.endswith('_args') else ','.join(parts)}"]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        """cloudpickle's own way with code drops the file's name, which a verdict needs."""
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def with_call(
    options: Options, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Options:
    if options.survive:
        raise Refused(
            "a function's results need this program, so it cannot go with survive=\n  Pass a script."
        )
    if options.tasks is not None:
        raise Refused("each= gives arguments to a script, not to a function\n  Pass a script.")
    pickled = io.BytesIO()
    try:
        _Pickler(pickled).dump((function, tuple(args), dict(kwargs)))
    except Exception as error:
        remedy = "Leave open files, locks and the like out of its arguments and its closure."
        raise Refused(f"the function cannot be sent to the workers: {error}\n  {remedy}") from error
    call = pickled.getvalue()
    if len(call) > PICKLE_LIMIT:
        raise Refused(
            f"the function and its arguments exceed {wording.size(PICKLE_LIMIT)}\n  Pass file names instead."
        )
    # Functions from the caller's own modules travel by name, and must be found again.
    folders = [os.path.abspath(entry) for entry in sys.path if is_users(os.path.abspath(entry) + "/")]
    folders = list(map(in_the_copy, folders)) if options.sync else folders
    name = getattr(function, "__qualname__", "a function")
    return options._replace(
        command=Command("function", name, call=pickle.dumps((folders, PICKLE_LIMIT)) + call)
    )
