"""Telling from a stack whether the training thread is fetching input or writing a checkpoint."""

from __future__ import annotations

from . import live

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .live import FrameCopy

PHASES = INPUT, COMPUTE, PEERS, CHECKPOINT, GARBAGE = range(5)

_LOADERS = ("datasets/", "webdataset/", "torchdata/", "litdata/", "nvidia/dali/", "accelerate/data_loader.py")
_FETCHING = ("get_", "next_", "load_", "read_", "fetch_", "sample_")
_SAVED_THINGS = ("checkpoint", "ckpt", "pretrained", "model", "state")
_MOST_KNOWN = 4096
_known: dict[tuple[str, str], int] = {}


def phase_of(frame: FrameCopy | None) -> int:
    """INPUT, CHECKPOINT, or else COMPUTE. The outermost frame that tells decides."""
    phase = COMPUTE
    for each in live.with_callers(frame):
        function = each.f_code.co_filename, each.f_code.co_name
        if (found := _known.get(function)) is None:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            found = _known[function] = phase_of_function(*function)
        if found != COMPUTE:
            phase = found
    return phase


def phase_of_function(file: str, name: str) -> int:
    name, installed_as = name.lstrip("_").lower(), file.rpartition("-packages/")[2]
    if "/torch/utils/data/" in file or installed_as.startswith(_LOADERS):
        return INPUT
    if name.startswith(_FETCHING) and name.endswith(("_batch", "_batches")):
        return INPUT
    if "/torch/distributed/checkpoint/" in file:
        return CHECKPOINT
    is_saver = file.endswith("/torch/serialization.py") or installed_as.startswith("safetensors/")
    if name.startswith(("save", "write_")) and (is_saver or name.endswith(_SAVED_THINGS)):
        return CHECKPOINT
    return COMPUTE
