"""Other launchers' options and habits: what to write instead."""

import os
import re
import shlex

_ONE_COMMAND = "Run launch once, from any machine, and list the hosts in a file: --resources FILE."
_COUNT = (
    "For N workers on each host, write `host slots=N` in the --resources file. "
    "Use --nproc-per-node N for this machine, or for lines that have neither slots= nor GPU ids."
)
_ADVICE = {
    ("nnodes", "node-rank", "num-nodes", "num-machines", "machine-rank"): _ONE_COMMAND,
    (
        "rdzv",
        "local-addr",
        "main-process-ip",
    ): f"Leave it out: the address and port are found for you. {_ONE_COMMAND}",
    ("np", "n", "num-proc", "num-gpus", "num-accelerators", "num-processes", "npernode"): _COUNT,
    (
        "H",
        "host",
    ): "Use --hosts or a --resources file: `a:2,b:2` becomes --hosts 'a slots=2 b slots=2'.",
    (
        "include",
        "exclude",
        "i",
        "e",
    ): "List the GPUs in a --resources file: `a:0,2@b` becomes the lines `a:0,2` and `b`.",
    ("x",): "Use --env NAME or --env NAME=VALUE.",
    ("ssh-port", "p"): "Write port=N after the host in the --resources file.",
    ("network-interface", "network-interfaces"): "Use --interface NAME, or leave it out to have one found.",
    (
        "gloo",
        "mpi",
        "launcher",
    ): "Leave it out: Horovod runs on Gloo, and --transport chooses how hosts are reached.",
    (
        "log-dir",
        "redirects",
        "tee",
        "output-filename",
    ): "Every rank is logged and shown; --run-dir DIR says where.",
    ("local-ranks-filter",): "Use --show-ranks, with global ranks.",
    ("use-env", "no-local-rank"): "Leave it out: --local_rank is passed only with --local-rank-arg.",
}


def advice_for(option: str) -> str | None:
    name = option.lstrip("-").replace("_", "-")
    name = "rdzv" if name.startswith("rdzv") else name
    return next((advice for names, advice in _ADVICE.items() if name in names), None)


def advice_for_program(words: list[str]) -> str | None:
    """For a command that begins with the program that would run the script without us."""
    program = os.path.basename(words[0])
    rest = words[1:]
    if re.fullmatch(r"python[0-9.]*", program) and (program == words[0] or not program.endswith(".py")):
        own = ""
        if "/" in words[0]:
            own = f"--python {shlex.quote(words[0])} "
        script = shlex.join(each for n, each in enumerate(rest) if (n, each) != (0, "-u")) or "SCRIPT"
        return f"launch starts Python itself\n  Write: launch {own}{script}"
    if words[0] in ("uv", "poetry", "pdm", "pipenv", "hatch", "pixi") and rest[:1] == ["run"]:
        script = shlex.join(rest[1 + (rest[1:2] == ["python"]) :]) or "SCRIPT"
        return (
            f"launch starts Python itself, so it needs to be in the environment that {program} has made\n"
            f"  Write: {program} run launch {script}\n"
            f"  Or name that environment's interpreter: launch --python .venv/bin/python {script}"
        )
    if words[0] == "torchrun":
        return f"launch replaces torchrun\n  Write: launch {shlex.join(rest) or 'SCRIPT'}"
    return None
