"""The options that several commands share, and their translation for the supervisor."""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from launcher.cli import terminal
from launcher.cli.combinations import check_combinations, flag
from launcher.cli.foreign_options import advice_for_program
from launcher.cli.parser import (
    Parser,
    add_access_options,
    duration,
    exit_codes,
    gpu_count,
    memory_size,
    port,
    positive_seconds,
    rank_set,
    run_name,
    seconds,
    shell_words,
    whole,
)
from launcher.cli.values import LONGEST_WORD
from launcher.common import debuglog
from launcher.errors import Refused
from launcher.hosts.dialing import in_the_copy
from launcher.options.record import PRELOADABLE, Command, Options
from launcher.planning.model import PlanOptions
from launcher.slurm import controller
from launcher.spec.envfile import VARIABLE_NAME, parse_env_file
from launcher.spec.inline import InlineHosts
from launcher.spec.slurm import (
    Allocation,
    SlurmJob,
    is_heterogeneous,
    read_allocation,
    read_job,
    refuse_one_launcher_per_task,
)
from launcher.spec.tasks import parse_tasks
from launcher.spec.text import read_text
from launcher.transport.dialer import ConnectOptions

_NEVER_EMPTY = (
    "python",
    "workdir",
    "run_dir",
    "interface",
    "master_addr",
    "ssh_config",
    "resources",
    "wrap",
    "sync_dir",
    "resume_if",
    "on_event",
    "share_from",
)


def add_job_options(parser: Parser) -> None:
    add_access_options(parser, "hosts and GPUs (default: Slurm's, or this machine)")
    add = parser.add_argument_group("workers").add_argument
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    add("--no-python", action="store_true", help="SCRIPT is a program of its own")
    add("--nproc-per-node", type=_workers, metavar="N", help="slots=N for hosts that name no GPUs or slots")
    add("--gpus", type=gpu_count, metavar="N", help="take any N free GPUs among the hosts")
    add("--gpu-memory", type=memory_size, metavar="SIZE", help="only those of this size or more, such as 24G")
    add("--cpu", action="store_true", help="CPU workers, one for each GPU, slot or bare line")
    add("--workers-per-gpu", type=whole, metavar="N", help="share each GPU among N workers")
    add("--no-gpu-check", action="store_true", help="trust the file, for GPUs that NVML cannot see")
    add("--allow-busy-gpus", action="store_true", help="use GPUs that another run holds")
    add("--wait-for-gpus", action="store_true", help="start when the GPUs are free")
    add("--bind", choices=("numa", "none"), metavar="numa", help="pin each worker to the CPUs near its GPU")
    add("--independent", action="store_true", help="separate tasks, and not one group")
    add("--each", metavar="FILE", help="queue a task for each line of arguments")
    add("--local-rank-arg", action="store_true", help="pass --local_rank=N, for older scripts")
    add("--standalone", action="store_true", help="this machine only, even under Slurm")
    add("--workdir", metavar="DIR", help="the workers' folder (default: this one)")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="a variable for every worker")
    add("--env-file", action="append", default=[], metavar="FILE", help="NAME=VALUE lines for every worker")

    add = parser.add_argument_group("hosts that cannot see this folder").add_argument
    add("--sync", action="store_true", help="copy it to each host, and run in the copy")
    add("--sync-include", action="append", metavar="PATH", help="copy this in spite of .gitignore")
    add("--sync-dir", metavar="DIR", help="keep copies here (~/.local/share/launcher/sync)")

    add = parser.add_argument_group("network (tested by default)").add_argument
    add("--interface", metavar="NAME", help="the interface that workers use")
    add("--master-addr", metavar="ADDRESS", help="MASTER_ADDR")
    add("--master-port", type=port, metavar="PORT", help="MASTER_PORT")


def add_supervision_options(parser: Parser) -> None:
    add = parser.add_argument_group("supervision (in seconds)").add_argument
    add(
        "--stall-warning", type=positive_seconds, metavar="S", help="explain a wait that lasts this long (30)"
    )
    add("--stall-timeout", type=positive_seconds, metavar="S", help="end the job for one this long (never)")
    add("--progress-timeout", type=positive_seconds, metavar="S", help="end it if no rank advances (never)")
    add("--peer-timeout", type=positive_seconds, metavar="S", help="silence that makes a host lost (30)")
    add(
        "--launcher-timeout",
        type=positive_seconds,
        metavar="S",
        help="how long hosts go on without us (86400)",
    )
    add("--survive", action="store_true", help="train on if the launcher dies, for `launch attach`")
    add("--grace", type=seconds, metavar="S", help="from SIGTERM to SIGKILL (30)")
    add("--gpu-timing", action="store_true", help="time NCCL's work, to name a GPU that is stuck")
    add("--no-probe", action="store_true", help="run nothing inside the workers, and diagnose less")

    add = parser.add_argument_group("starting and restarting").add_argument
    add("--preload", type=_modules, metavar="MODULES", help="import these once on each host, such as torch")
    add(
        "--max-restarts",
        type=lambda text: whole(text, 0),
        metavar="N",
        help="start again after a failure (0)",
    )
    add(
        "--restart-args",
        type=shell_words,
        metavar="ARGS",
        help="more arguments for restarts, such as --resume",
    )

    add("--resume-if", metavar="GLOB", help="add those exactly when rank 0's host has this")
    add(
        "--no-restart-on",
        type=exit_codes,
        metavar="CODES",
        help="no restart after these exit codes, such as 2,3",
    )
    add(
        "--share",
        action="append",
        metavar="PATH",
        help="give every host the newest whole copy of these files",
    )
    add("--share-from", metavar="RUN", help="which run's files --share takes, if there is a choice")
    add("--standby", action="store_true", help="do the imports for a restart in advance")
    add("--min-workers", type=whole, metavar="N", help="restart without lost hosts, down to N workers")

    add = parser.add_argument_group("tasks, with --each or --independent").add_argument
    add("--retries", type=lambda text: whole(text, 0, 100), metavar="N", help="run a failed task again (0)")
    add("--task-timeout", type=duration, metavar="TIME", help="end a task after this long, such as 30m")
    add("--gpus-per-task", type=whole, metavar="N", help="make each a distributed job on one host")

    add = parser.add_argument_group("leaving it alone").add_argument
    add("--time-limit", type=duration, metavar="TIME", help="stop after this long, such as 90m or 12h")
    add("--requeue", action="store_true", help="under Slurm: save on USR1, requeue and resume")
    add_event_option(add)

    add = parser.add_argument_group("output").add_argument
    add("--name", type=run_name, metavar="NAME", help="a name for the run, which serves as RUN")
    add("--stdin", action="store_true", help="let rank 0 read this command's stdin")
    add("--show-ranks", type=rank_set, metavar="LIST", help="print only these ranks, such as 0,4-7")
    add("--no-tag", action="store_true", help="no [rank] before each line")
    add("--run-dir", metavar="DIR", help="the folder for this run's logs and report")


def add_event_option(add: Callable[..., object]) -> None:
    add("--on-event", metavar="COMMAND", help="run this for stalls, restarts and the end")


def read_options(
    parsed: argparse.Namespace, script: list[str], only_tasks: Mapping[int, Sequence[str]] | None = None
) -> Options:
    """Options that the command lacks, or that were not given, keep their defaults."""
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    for name in _NEVER_EMPTY:
        if given.get(name) == "":
            name = "hosts" if isinstance(given[name], InlineHosts) else name
            raise Refused(f"{flag(name)} is empty\n  Give it a value, or leave it out.")
    if "ssh_config" in given:
        _check_ssh_config(given["ssh_config"])
        given["ssh_config"] = os.path.abspath(given["ssh_config"])
    if only_tasks:
        numbers = range(max(only_tasks) + 1)
        given["tasks"] = tuple(tuple(only_tasks.get(number, ())) for number in numbers)
        given |= {"independent": True, "skipped_tasks": tuple(n for n in numbers if n not in only_tasks)}
    elif "each" in given:
        given |= {
            "independent": True,
            "tasks": parse_tasks(read_text(given["each"], "task file"), given["each"]),
        }
    check_combinations(given)
    if "share_from" in given and not given.get("share"):
        raise Refused("--share-from chooses the files of --share\n  Add --share PATH, or drop it.")
    env = read_variables(given.get("env_file", []), given.get("env", []))
    if given.get("gpu_timing"):
        env.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")
    if given.get("sync"):
        script = [*map(in_the_copy, script[:1]), *script[1:]]
        entries = env.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
        if (moved := list(map(in_the_copy, entries))) != entries:
            env["PYTHONPATH"] = os.pathsep.join(moved)
    if (allocation := _allocation(given)) and allocation.tasks_per_gpu:
        given.setdefault("workers_per_gpu", allocation.tasks_per_gpu)
    if given.get("survive") and allocation:
        raise Refused("under Slurm the job ends with the launcher, so --survive cannot work\n  Drop it.")
    if given.get("verbose"):
        debuglog.show_with(lambda text: terminal.say(f"debug: {text}"))
    given |= {
        "allocation": allocation,
        "slurm": _slurm_job(given, allocation),
        "sync_include": tuple(given.get("sync_include", ())),
        "share": tuple(given.get("share", ())),
        "gpu_check": not given.get("no_gpu_check"),
        "tag": not given.get("no_tag"),
        "probe": not given.get("no_probe"),
        "command": _command(given, script),
        "env": env,
    }

    def fields_of(kind: type[Options | PlanOptions | ConnectOptions]) -> dict[str, Any]:
        return {name: given[name] for name in kind._fields if name in given}

    return Options(
        rules=PlanOptions(**fields_of(PlanOptions)),
        access=ConnectOptions(**fields_of(ConnectOptions)),
        **fields_of(Options),
    )


def _check_ssh_config(path: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path) and path != os.devnull:
        raise Refused(
            f"the ssh config {path} is not a plain file\n  It is read again for each host, so save it in one."
        )
    read_text(path, "ssh config")


def _workers(text: str) -> int | None:
    """torchrun's words for one worker on each GPU name our default."""
    return None if text in ("auto", "gpu") else whole(text)


def _allocation(given: dict[str, Any]) -> Allocation | None:
    if given.get("standalone") and "resources" in given:
        raise Refused("--standalone means this machine only, so it cannot go with --resources\n  Drop one.")
    refuse_one_launcher_per_task(os.environ)
    allocation = None if given.get("standalone") else read_allocation(os.environ)
    if is_heterogeneous(os.environ) and not (given.get("standalone") or "resources" in given):
        raise Refused(
            "this Slurm job is heterogeneous, and only its first component could be used\n"
            "  Ask for all nodes in one component. Or name the nodes with --resources."
        )
    if given.get("transport") == "slurm" and allocation is None:
        raise Refused("--transport slurm needs an allocation\n  Run inside sbatch or salloc.")
    return allocation


def _slurm_job(given: dict[str, Any], allocation: Allocation | None) -> SlurmJob | None:
    job = read_job(os.environ)
    if not given.get("requeue"):
        return job if allocation else None
    if job is None or not job.is_batch:
        raise Refused("--requeue needs a Slurm batch job\n  Submit the command with sbatch, or drop it.")
    if (state := controller.state_of(job.id)) and not state.can_requeue:
        raise Refused(f"Slurm job {job.id} may not be requeued\n  Add `#SBATCH --requeue` to its script.")
    return job


def _modules(text: str) -> tuple[str, ...]:
    names = tuple(text.replace(",", " ").split())
    for name in names:
        if name not in PRELOADABLE:
            raise argparse.ArgumentTypeError(
                f"{name} is not known to be safe; choose from {', '.join(PRELOADABLE)}"
            )
    return names


def _command(given: dict[str, Any], script: list[str]) -> Command | None:
    if given.get("module") and given.get("no_python"):
        raise Refused("-m and --no-python exclude each other\n  Drop one.")
    if given.get("preload") and given.get("no_python"):
        raise Refused("--preload forks Python workers, so it cannot go with --no-python\n  Drop one.")
    if not script:
        return None
    if given.get("module") or given.get("no_python"):
        return Command("module" if given.get("module") else "program", script[0], tuple(script[1:]))
    if advice := advice_for_program(script):
        raise Refused(advice)
    if script[0].endswith(".sh"):
        raise Refused(f"{script[0]} is not a Python script\n  Write: --no-python bash {script[0]}")
    return Command("script", script[0], tuple(script[1:]))


def read_variables(files: list[str], assignments: list[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for path in files:
        variables |= parse_env_file(read_text(path, "env file"), path)
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not VARIABLE_NAME.fullmatch(name):
            raise Refused(
                f"--env: {name!r} is not a variable's name\n  Write --env NAME=VALUE, or --env NAME."
            )
        if not equals and name not in os.environ:
            raise Refused(
                f"--env {name}: there is no such variable here\n  Export it, or write --env {name}=VALUE."
            )
        variables[name] = value if equals else os.environ[name]
    for name, value in variables.items():
        if len(f"{name}={value}".encode(errors="surrogateescape")) >= LONGEST_WORD:
            raise Refused(
                f"the variable {name[:40]} is longer than the 128 KiB that Linux allows\n  Put its value in a file."
            )
    return variables
