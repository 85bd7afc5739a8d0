"""Recognising another launcher's command line, and what accelerate's default config would have changed."""

import shlex

import pytest

from launcher.probe.accelerate_config import default_path, unused_settings
from launcher.probe.other_launchers import launcher_in


@pytest.mark.parametrize(
    ("line", "launcher"),
    [
        ("/v/bin/python3.11 /v/bin/torchrun x.py", "torchrun"),
        ("python -u -W ignore -m torch.distributed.run x.py", "torchrun"),
        ("python -m accelerate.commands.launch x.py", "accelerate launch"),
        ("/bin/sh -c 'accelerate launch x.py'", "accelerate launch"),
        ("python -u -m deepspeed.launcher.launch --world_info=e30= x.py", "deepspeed"),
        ("mpirun -np 2 python x.py", "mpirun"),
        ("mpirun --version", None),
        ("accelerate env", None),
        ("python train.py --launcher torchrun", None),
        ("python deepspeed.py x", None),
        ("python -c torchrun x", None),
        ("pip install deepspeed", None),
        ("python", None),
        ("", None),
    ],
)
def test_a_launcher_is_known_by_the_program_alone(line, launcher):
    assert launcher_in(shlex.split(line)) == launcher


BOTH = "distributed_type: FSDP  # sharded\nfsdp_config:\n  fsdp_version: 2\nmixed_precision: 'bf16'\n"


@pytest.mark.parametrize(
    ("text", "strategy", "precision", "env", "unused"),
    [
        (BOTH, "MULTI_GPU", "no", {}, ["FSDP", "bf16 precision"]),
        (BOTH, "DEEPSPEED", "no", {}, ["bf16 precision"]),
        (BOTH, "NO", "fp16", {}, ["FSDP"]),
        (BOTH, "NO", "no", {"ACCELERATE_USE_FSDP": "false", "ACCELERATE_MIXED_PRECISION": "no"}, []),
        ('{"distributed_type": "DEEPSPEED", "mixed_precision": "no"}', "NO", "no", {}, ["DeepSpeed"]),
        ("distributed_type: MULTI_GPU\n# mixed_precision: bf16", "NO", "no", {}, []),
    ],
)
def test_only_settings_that_nobody_has_chosen_otherwise_are_unused(text, strategy, precision, env, unused):
    assert unused_settings(text, strategy, precision, env) == unused


def test_the_config_is_looked_for_as_accelerate_does():
    assert default_path({"XDG_CACHE_HOME": "/c"}) == "/c/huggingface/accelerate/default_config.yaml"
    assert default_path({"XDG_CACHE_HOME": "/c", "HF_HOME": "/h"}) == "/h/accelerate/default_config.yaml"
