"""`@distributed_test`: run a pytest test in several workers, with the process group ready."""

import asyncio
import contextlib
import functools
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import cloudpickle
import pytest
from _pytest.assertion import util as assertions

from launcher.common import debuglog

if TYPE_CHECKING:
    from launcher.supervisor.job import Job

__all__ = ["distributed_test"]

P = ParamSpec("P")


def distributed_test(
    world_size: int | Sequence[int] = 2,
    backend: str | None = None,
    stall_timeout: float = 10,
    timeout: float = 300,
) -> Callable[[Callable[P, object]], Callable[P, None]]:
    """Runs the function once for each world size, on this machine.

    `backend` is "nccl", "gloo", or None for NCCL where there are GPUs. A world size for which there are too few
    is skipped. A wait for other ranks fails after `stall_timeout` seconds, and anything else after `timeout`.
    """
    sizes = [world_size] if isinstance(world_size, int) else [] if callable(world_size) else list(world_size)
    if not sizes or min(sizes) < 1 or backend not in (None, "gloo", "nccl"):
        raise ValueError('write @distributed_test(world_size=[1, 2]), with backend "gloo", "nccl" or None')

    def decorate(function: Callable[P, object]) -> Callable[P, None]:
        @functools.wraps(function)
        def test(*args: P.args, **kwargs: P.kwargs) -> None:
            __tracebackhide__ = True
            gpus = 0 if backend == "gloo" else _count_gpus()
            chosen = backend or ("nccl" if gpus else "gloo")
            skipped = []
            for size in sizes:
                if chosen == "nccl" and size > gpus:
                    skipped.append(f"world size {size} needs {size} GPUs, and there are {gpus}")
                elif reason := _run(function, (args, kwargs), size, chosen, stall_timeout, timeout):
                    skipped.append(reason)
            if skipped:
                pytest.skip("; ".join(dict.fromkeys(skipped)))

        return test

    return decorate


@functools.cache
def _count_gpus() -> int:
    from launcher.api import plan

    return sum(worker.gpu is not None for worker in plan(["localhost"]).workers)


def _run(function: Any, arguments: Any, size: int, backend: str, stall_timeout: float, timeout: float) -> str:
    """Returns the reason for a skip."""
    __tracebackhide__ = True
    from launcher import api
    from launcher.render.stacks import folded_stacks
    from launcher.supervisor.embedded import python_streams, run_embedded

    overdue: list[str] = []

    async def enforce_timeout(job: "Job") -> None:
        await asyncio.sleep(timeout)
        snapshots = job.attempt.state.read(await job.attempt.look()) if job.attempt else {}
        overdue.extend([f"not finished after {timeout:g} s", *folded_stacks(snapshots)])
        job.interrupt(signal.SIGTERM)

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "cpu": backend == "gloo",
            "nproc_per_node": size,
            "python": sys.executable,
            "preload": "torch",
        }
        settings |= {
            "stall_timeout": stall_timeout,
            "grace": 2,
            "allow_busy_gpus": True,
            "run_dir": f"{folder}/run",
        }
        with _travelling_whole(function):
            options = api.with_call(
                api.parse_options(settings, []), _in_worker, (function, arguments, backend, folder), {}
            )
        hosts = api.hosts_of(["localhost"], options)
        report, _ = run_embedded(
            options._replace(listed=False), lambda: hosts, python_streams(), enforce_timeout
        )
        outcomes = {
            int(path.stem): pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.outcome")
        }

    # When one rank skips, the others may fail for want of it. A failure of their own still counts.
    kind, text, operands = outcomes.get(next(iter(report["culprits"]), -1)) or next(
        iter(outcomes.values()), ("", "", b"")
    )
    if kind == "skip":
        return str(text or "skipped")
    if kind == "xfail":
        pytest.xfail(text)
    if kind == "assertion" and report["culprits"]:
        where = "\n".join(report["summary"].splitlines()[1:2])
        raise AssertionError(
            f"rank {report['culprits'][0]} of {size},{where[1:]}: {text}{_comparison(operands)}"
        )
    if overdue:
        pytest.fail("\n".join(overdue), pytrace=False)
    if report["outcome"] != "succeeded":
        pytest.fail(f"with world size {size}: {report['summary']}", pytrace=False)
    return ""


@contextlib.contextmanager
def _travelling_whole(function: Any) -> Iterator[None]:
    """The test's module is sent as pytest compiled it. Imported anew, its asserts would lose their detail."""
    module = sys.modules.get(function.__module__)
    with contextlib.ExitStack() as undo:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _comparison(operands: bytes) -> str:
    """pytest's diff needs its configuration, so it is made here and not in the worker."""
    with debuglog.suppress(Exception):
        if assertions._reprcompare and (detail := assertions._reprcompare(*pickle.loads(operands))):
            return "\n" + assertions.format_explanation(detail).replace("%%", "%").partition("\n")[2]
    return ""


def _in_worker(function: Any, arguments: Any, backend: str, folder: str) -> None:
    import torch
    import torch.distributed as dist

    compared: list[object] = []
    assertions._reprcompare = lambda *operands: compared.append(operands)

    def leave_word(kind: str, text: str) -> None:
        operands = b""
        with debuglog.suppress(Exception):
            operands = cloudpickle.dumps(compared[-1])
        Path(folder, f"{os.environ['RANK']}.outcome").write_bytes(pickle.dumps((kind, text, operands)))

    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    dist.barrier()  # a quick rank must not leave while another is still connecting to it
    try:
        function(*arguments[0], **arguments[1])
    except (pytest.skip.Exception, pytest.xfail.Exception) as outcome:
        leave_word("skip" if isinstance(outcome, pytest.skip.Exception) else "xfail", outcome.msg or "")
    except AssertionError as error:
        leave_word("assertion", str(error))
        raise
    if dist.is_initialized():
        dist.destroy_process_group()
