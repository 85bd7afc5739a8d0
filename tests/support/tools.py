"""The commands with which other tools start a script's ranks on one host."""

import shlex
import sys
from pathlib import Path

from support import WORKERS, need_module

BIN = Path(sys.executable).parent
WATCHED = WORKERS / "watched"
_ACCELERATE = "compute_environment: LOCAL_MACHINE\nmixed_precision: 'no'\nnum_machines: 1\nnum_processes: 2\n"
ACCELERATE_CONFIGS = {
    "fsdp": f"{_ACCELERATE}distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2\n",
    "deepspeed": f"{_ACCELERATE}distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n",
}
TOOLS = (
    "torchrun",
    "torch.distributed.run",
    "accelerate-fsdp",
    "accelerate-deepspeed",
    "deepspeed",
    "horovodrun",
    "spawn",
    "fork",
    "shell",
)


def command_for(box, tool, ranks, script):
    """The words after `launch watch`. Each takes a port that is free, so that tests can run side by side."""
    torchrun = ["--nproc-per-node", ranks, "--master-port", "{master_port}", script]
    if tool == "torchrun":
        return [BIN / "torchrun", *torchrun]
    if tool == "torch.distributed.run":
        return [sys.executable, "-m", tool, *torchrun]
    if tool.startswith("accelerate"):
        config = box.write("config.yaml", ACCELERATE_CONFIGS[tool.partition("-")[2]])
        options = ["--config_file", config, "--num_processes", ranks, "--main_process_port", "{master_port}"]
        return [BIN / "accelerate", "launch", *options, script]
    if tool == "deepspeed":
        hosts = box.write("hostfile", f"localhost slots={ranks}\n")
        options = ["--hostfile", hosts, "--no_ssh_check", "--master_addr", "127.0.0.1", "--no_local_rank"]
        return [BIN / "deepspeed", *options, "--master_port", "{master_port}", script]
    if tool == "horovodrun":
        need_module("horovod")
        return [
            BIN / "horovodrun",
            "-np",
            ranks,
            sys.executable,
            WATCHED / "from_horovodrun.py",
            "{master_port}",
            script,
        ]
    if tool in ("spawn", "fork"):
        return [
            "env",
            f"START_METHOD={tool}",
            sys.executable,
            WATCHED / "spawned.py",
            ranks,
            "{master_port}",
            script,
        ]
    assert tool == "shell"
    line = shlex.join(map(str, [BIN / "torchrun", *torchrun])).replace("'{master_port}'", '"$1"')
    box.write(
        "train.sh", f"#!/bin/bash\nset -eo pipefail\n{line} 2>&1 | tee train.log\necho trained\n"
    ).chmod(0o755)
    return ["./train.sh", "{master_port}"]
