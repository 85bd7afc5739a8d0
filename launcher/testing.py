"""`@distributed_test`: run a pytest test in several workers, with the process group ready."""

import asyncio
import contextlib
import functools
import inspect
import os
import pickle
import signal
import sys
import tempfile
import traceback
import unittest
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, ParamSpec

import cloudpickle
import pytest
from _pytest.assertion import util as assertions

from launcher import api, wording
from launcher.client.embedded import python_streams, run_embedded
from launcher.common import debuglog
from launcher.diagnosis.failure.causes import CONSEQUENCE
from launcher.diagnosis.frames import Frame
from launcher.probe.frames import describe
from launcher.render.frames import own_frame, short
from launcher.render.stacks import folded_stacks
from launcher.results.report import Report
from launcher.supervisor.job import Job

__all__ = ["distributed_test"]

P = ParamSpec("P")
_EARLY = ("skip", "xfail")


class _Ending(NamedTuple):
    """How the test's function ended on one rank. `abandoned` is for one that needed a rank which had skipped."""

    kind: Literal["passed", "skip", "xfail", "abandoned", "assertion", "error"]
    text: str = ""
    location: str = ""
    """The function, file and line of a failed assertion."""
    operands: bytes = b""
    """Those of the last comparison that failed, pickled."""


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
    if isinstance(world_size, int):
        sizes = [world_size]
    elif callable(world_size):  # the decorator was written without parentheses
        sizes = []
    else:
        sizes = list(world_size)
    if not sizes or min(sizes) < 1 or backend not in (None, "gloo", "nccl"):
        raise ValueError('write @distributed_test(world_size=[1, 2]), with backend "gloo", "nccl" or None')

    def decorate(function: Callable[P, object]) -> Callable[P, None]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ValueError("a test that yields would never run its body; remove the yield")

        @functools.wraps(function)
        def test(*args: P.args, **kwargs: P.kwargs) -> None:
            __tracebackhide__ = True
            gpus = 0
            if backend != "gloo":
                gpus = _count_gpus()
            chosen = backend or ("nccl" if gpus else "gloo")
            endings = []
            for size in sizes:
                if chosen == "nccl" and size > gpus:
                    endings.append(
                        _Ending("skip", f"world size {size} needs {size} GPUs, and there are {gpus}")
                    )
                else:
                    endings += _run(function, (args, kwargs), size, chosen, stall_timeout, timeout)
            # Only now, so that a failure with a later world size is not hidden.
            for kind, end_test in (("xfail", pytest.xfail), ("skip", pytest.skip)):
                if reasons := [each.text or kind for each in endings if each.kind == kind]:
                    end_test("; ".join(dict.fromkeys(reasons)))

        return test

    return decorate


@functools.cache
def _count_gpus() -> int:
    return sum(worker.gpu is not None for worker in api.plan(["localhost"]).workers)


def _run(
    function: Any, arguments: Any, size: int, backend: str, stall_timeout: float, timeout: float
) -> list[_Ending]:
    """Runs the test with one world size. Raises if it has failed on any rank."""
    __tracebackhide__ = True
    overdue: list[str] = []

    async def enforce_timeout(job: Job) -> None:
        await asyncio.sleep(timeout)
        snapshots = {}
        if job.attempt:
            snapshots = job.attempt.state.read(await job.attempt.look())
        overdue.extend([f"not finished after {timeout:g} s", *folded_stacks(snapshots)])
        job.interrupt(signal.SIGTERM)

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "cpu": backend == "gloo",
            "nproc_per_node": size,
            "python": sys.executable,
            "preload": "torch",
            "stall_timeout": stall_timeout,
            "grace": 2,
            "allow_busy_gpus": True,
            "run_dir": f"{folder}/run",
        }
        options, hosts = api.parse_options(settings, [], ["localhost"])
        with _travelling_whole(function):
            options = api.with_call(options, _in_worker, (function, arguments, backend, folder), {})
        report, _ = run_embedded(
            replace(options, listed=False), lambda: hosts, python_streams(), enforce_timeout
        )
        endings = _read_endings(folder)
    if overdue:
        pytest.fail("\n".join(overdue), pytrace=False)
    _raise_for_failure(report, endings, size)
    return list(endings.values())


def _read_endings(folder: str) -> dict[int, _Ending]:
    return {int(path.stem): pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.ending"))}


def _raise_for_failure(report: Report, endings: dict[int, _Ending], size: int) -> None:
    __tracebackhide__ = True
    culprits = report["culprits"]
    if culprits and (blamed := endings.get(culprits[0])) and blamed.kind == "assertion":
        raise AssertionError(
            f"rank {culprits[0]} of {size}, in {blamed.location}: {blamed.text}{_comparison(blamed.operands)}"
        )
    # Under NCCL a rank gets no error when its peer skips. It waits, and the verdict blames the one that left.
    left = {rank for rank, each in endings.items() if each.kind in (*_EARLY, "abandoned")}
    if report["outcome"] != "succeeded" and not (culprits and left.issuperset(culprits)):
        pytest.fail(f"with world size {size}: {report['summary']}", pytrace=False)
    for rank, each in endings.items():
        if each.kind in ("assertion", "error"):
            pytest.fail(f"rank {rank} of {size}: {each.text}", pytrace=False)
    if report["outcome"] == "succeeded" and (silent := set(range(size)) - endings.keys()):
        pytest.fail(
            f"with world size {size}: {wording.ranks(silent)} exited before the test's end", pytrace=False
        )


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


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _location(error: BaseException) -> str:
    """Where the user's own code raised the error, or called the library that did."""
    outermost_first = [Frame(*describe(*each)) for each in traceback.walk_tb(error.__traceback__)]
    frame = own_frame(tuple(reversed(outermost_first)))
    assert frame  # an error that was caught has a traceback
    return short(frame)


def _failure_behind(lost_peer: BaseException) -> BaseException | None:
    """The test's own failure, if one was on its way up when a collective failed, as in a `finally`."""
    chain = [lost_peer]
    for error in chain:
        is_failure = isinstance(error, (Exception, pytest.fail.Exception))
        is_early_end = isinstance(error, (unittest.SkipTest, pytest.xfail.Exception))
        if is_failure and not is_early_end and not CONSEQUENCE.search(_describe(error)):
            return error
        chain += [each for each in (error.__cause__, error.__context__) if each and each not in chain]
    return None


def _in_worker(function: Any, arguments: Any, backend: str, folder: str) -> None:
    import torch
    import torch.distributed as dist

    rank = os.environ["RANK"]
    compared: list[object] = []
    assertions._reprcompare = lambda *operands: compared.append(operands)

    def leave_word(ending: _Ending) -> None:
        with debuglog.suppress(Exception):
            ending = ending._replace(operands=cloudpickle.dumps(compared[-1]))
        part = Path(folder, f"{rank}.part")
        part.write_bytes(pickle.dumps(ending))
        part.rename(part.with_suffix(".ending"))

    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    dist.barrier()  # a quick rank must not leave while another is still connecting to it
    try:
        result = function(*arguments[0], **arguments[1])
        if inspect.iscoroutine(result):
            asyncio.run(result)
    except (pytest.skip.Exception, unittest.SkipTest) as outcome:
        leave_word(_Ending("skip", str(outcome)))
    except pytest.xfail.Exception as outcome:
        leave_word(_Ending("xfail", str(outcome)))
    except AssertionError as error:
        leave_word(_Ending("assertion", str(error), _location(error)))
        raise
    except (Exception, pytest.fail.Exception) as error:
        has_a_rank_left = any(each.kind in _EARLY for each in _read_endings(folder).values())
        if not (has_a_rank_left and CONSEQUENCE.search(_describe(error))):
            leave_word(_Ending("error", _describe(error)))
            raise
        if failure := _failure_behind(error):
            leave_word(_Ending("error", _describe(failure)))
            raise failure from None
        # If this rank failed, the job would be ended before the others could show a failure of their own.
        leave_word(_Ending("abandoned"))
    else:
        leave_word(_Ending("passed"))
    if dist.is_initialized():
        dist.destroy_process_group()
