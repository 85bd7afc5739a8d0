"""The backends and versions of torch that the diagnosis is tested on, and what it cannot see elsewhere."""

import functools
import re

from launcher.diagnosis.evidence import BlindSpot, RankStatus
from launcher.probe.pytorch.tested import NEWEST, OLDEST, OLDEST_BY_BACKEND


def can_prove(backend: str, version: str) -> bool:
    return backend in OLDEST_BY_BACKEND and OLDEST_BY_BACKEND[backend] <= _release(version) <= NEWEST


def blind_spots(status: RankStatus) -> list[BlindSpot]:
    """What keeps the diagnosis of this rank from being complete."""
    spots = list(status.blind)
    is_in_range = OLDEST <= _release(status.torch_version) <= NEWEST
    if status.torch_version and (status.progress_count or status.backends) and not is_in_range:
        return [*spots, BlindSpot("untested", f"torch {status.torch_version}")]
    untested = [backend for backend in status.backends if not can_prove(backend, status.torch_version)]
    return spots + [
        BlindSpot("untested", f"{backend} on torch {status.torch_version}") for backend in untested
    ]


@functools.lru_cache(maxsize=64)
def _release(version: str) -> tuple[int, ...]:
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
