"""Rank 0 ends first, and takes the store with it."""

import pytest

from launcher.output.lost_store import NOTICE

pytestmark = [pytest.mark.torch, pytest.mark.nccl, pytest.mark.core]

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
total = torch.ones(4, device="cuda")
dist.all_reduce(total)
total.sum().item()
while rank == 1 and not os.path.exists("go"):
    time.sleep(0.05)
print("rank", rank, "has written its results", file=sys.stderr)
"""


def test_its_peers_backtraces_become_one_line(box, build):
    if not (2, 6) <= build.release <= (2, 15):
        pytest.skip("this torch does not poll the store")
    launch = box.start(*build.options(2, TORCH_DIST_USE_NCCL2=0), box.write("x.py", SCRIPT))
    launch.wait_for(NOTICE)
    box.write("go", "")
    launch.wait(0)
    assert launch.err.count(NOTICE) == 1 and "[1] rank 1 has written its results" in launch.err
    assert "frame #" not in launch.err and "TCPStore" not in launch.err
    assert "frame #0" in (launch.folder / "logs" / "all.log").read_text()
