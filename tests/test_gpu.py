"""NCCL and CUDA for real. These skip without enough GPUs, under CI too."""

import subprocess
import sys

import pytest
from support import EXAMPLES

pytestmark = [pytest.mark.gpu, pytest.mark.torch]
ERRORS = EXAMPLES / "faults" / "gpu_errors.py"


@pytest.fixture(scope="module")
def need_gpus():
    count = int(
        subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    )
    return lambda wanted: count >= wanted or pytest.skip(f"needs {wanted} real GPU(s)")


def test_training_over_nccl(box, need_gpus):
    need_gpus(1)
    launch = box.run(EXAMPLES / "train.py", "--steps", "3000")
    assert "GPU worker" in launch.err and "stalled" not in launch.err
    assert all(rank["peak_gpu_memory"] and rank["steps"] == 3000 for rank in launch.report["ranks"])


@pytest.mark.parametrize(("fault", "words"), [("memory", "in use"), ("ordinal", "sees one GPU")])
def test_cuda_errors(box, need_gpus, fault, words):
    need_gpus(1)
    assert words in box.run("--nproc-per-node", "1", ERRORS, fault, expect=1).report["summary"]


def test_nccl_on_a_shared_gpu(box, need_gpus):
    need_gpus(1)
    launch = box.run("--nproc-per-node", "1", "--workers-per-gpu", "2", ERRORS, "duplicate", expect=1)
    assert "this plan shares GPUs" in launch.report["summary"]


def test_an_nccl_stall(box, need_gpus):
    need_gpus(2)
    report = box.run("--nproc-per-node", "2", "--stall-timeout", "20", ERRORS, "stall", expect=124).report
    assert report["culprits"] == [1] and "all_reduce (collective 2" in report["summary"]
