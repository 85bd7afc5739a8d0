"""Which GPUs the workers get inside a Slurm allocation."""

import pytest

from launcher.planning.devices import within_allocation
from launcher.planning.slurm_variables import of_the_request
from launcher.protocol import Inventory


@pytest.mark.parametrize(
    ("present", "mask", "allocated", "expected"),
    [
        (4, None, 4, (None, "")),
        (4, None, 2, ("", "does not say which of the 4")),
        (4, None, 0, ("", "")),
        (0, "0,1", 2, ("0,1", "none can be seen")),
        (1, "0,1", 2, ("0,1", "1 can be seen")),
        (2, "2,3", 2, ("2,3", "names none of them")),
        (4, "1", 2, ("1", "")),
    ],
)
def test_the_gpus_in_sight_are_held_against_the_allocation(present, mask, allocated, expected):
    gpus = [{"index": n, "uuid": f"GPU-{n}", "parent": None} for n in range(present)]
    held = within_allocation(
        Inventory(gpus, mask=mask or "", in_slurm=True, is_unnamed=mask is None), allocated
    )
    assert held.mask == expected[0] and expected[1] in held.error and bool(held.error) == bool(expected[1])


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("SLURM_GPUS_PER_TASK", "4", "1"),
        ("SLURM_GPUS_PER_TASK", "2080:4", "2080:1"),
        ("SLURM_TRES_PER_TASK", "cpu=8,gres/gpu:a100=4", "cpu=8,gres/gpu:a100=1"),
        ("SLURM_TRES_PER_TASK", "gres:gpu:4,cpu:8", "gres:gpu:1,cpu:8"),
        ("SLURM_TRES_PER_TASK", "cpu=8", "cpu=8"),
    ],
)
def test_a_worker_is_told_of_one_gpu_however_slurm_spells_the_request(name, asked, given):
    assert of_the_request(1, {name: asked, "SLURM_TRES_BIND": "gres/gpu:per_task:4"}) == {name: given}
