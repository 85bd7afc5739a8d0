"""Reading a Slurm allocation's nodes and GPUs."""

import pytest

from launcher.spec.slurm import allocated_gpus, gpus_to_ask_for, read_allocation


def test_reading_an_allocation():
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a,lx[08-09,15]", "SLURM_TASKS_PER_NODE": "2(x3),1"}
    assert read_allocation(env | {"SLURM_NTASKS": "7"}).tasks == {"a": 2, "lx08": 2, "lx09": 2, "lx15": 1}
    assert set(read_allocation(env).tasks.values()) == {1}


@pytest.mark.parametrize("asked", ["gres:gpu:4", "cpu=2,gres/gpu:h100=4"])
def test_reading_the_gpus_of_each_node(asked):
    nodes = {"a[1-2]": "gpu:x:1(IDX:0),gpu:1g.5gb:2(IDX:1,3)", "b": "gpu:1(IDX:0)", "c": ""}
    job = "".join(f"   Nodes={name} CPU_IDs=0 Mem=0 GRES={gres}\n" for name, gres in nodes.items())
    assert gpus_to_ask_for(f"{job}  TresPerTask={asked}\n") == {"a1": 3, "a2": 3, "b": 1, "c": 0}
    assert gpus_to_ask_for(f"{job}  TresPerNode={asked}\n") == {}


@pytest.mark.parametrize(
    ("given", "count"),
    [("gpu(CNT:4)", 4), ("gpu:a100(CNT:2),mps(CNT:100)", 2), ("gpu:2(CNT:2)", 2), ("shard:gpu:8(IDX:0)", 0)],
)
def test_reading_gpus_without_device_files(given, count):
    assert allocated_gpus(f"   Nodes=a CPU_IDs=0 Mem=0 GRES={given}\n") == {"a": count}
