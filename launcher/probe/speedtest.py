"""For `launch check --speed`: a worker that times a matrix product, and transfers with each other host.

All measure at once. Whatever looks slow is measured again while the rest is idle, since neighbours can slow it down.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

Key = TypeVar("Key")

MOST_ROUNDS = 31
_MOST_RETESTS = 32
_SUSPECT = 0.9
_LONG_ENOUGH = 0.05
_SMALLEST_MATRIX = 128
_LARGEST_MATRIX = 8192
_FEWEST_BYTES = 64 << 10
_MOST_BYTES = 64 << 20
_REPEATS = 3


def rounds(hosts: int) -> list[list[tuple[int, int]]]:
    """Every pair once, and no host twice in a round, as in a league's season."""
    circle = list(range(hosts + hosts % 2))
    found = []
    for _ in circle[1:]:
        pairs = [(min(pair), max(pair)) for pair in zip(circle[: len(circle) // 2], reversed(circle))]
        found.append([pair for pair in pairs if pair[1] < hosts])
        circle.insert(1, circle.pop())
    return [each for each in found if each][:MOST_ROUNDS]


class Worker:
    """One rank of the speed test. It times a matrix product, and transfers between hosts."""

    def __init__(self, backend: str, leaders: list[int]) -> None:
        """`leaders` has one rank of each host."""
        self._torch: Any = __import__("torch.distributed")
        self._dist = self._torch.distributed
        self._leaders = leaders
        self._on_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        if self._on_gpu:
            self._torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        self._dist.init_process_group("gloo")
        self.rank = self._dist.get_rank()
        self.size = self._dist.get_world_size()
        uses_nccl = backend == "nccl" and len(leaders) > 1
        self._group = self._dist.new_group(leaders, backend="nccl") if uses_nccl else None

    def measure(self, batches: list[list[Key]], rate_of: Callable[[Key], float]) -> dict[Key, float]:
        """The things of one batch are measured at once. `rate_of` gives 0 in the ranks that have no figure for one."""

        def together(batch: list[Key]) -> dict[Key, float]:
            rates = self._torch.tensor([rate_of(key) for key in batch], dtype=self._torch.float64)
            self._dist.all_reduce(rates, self._dist.ReduceOp.MAX)
            return dict(zip(batch, rates.tolist()))

        rates = {key: rate for batch in batches for key, rate in together(batch).items()}
        slowest_first = sorted(rates, key=rates.__getitem__)
        for key in slowest_first[:_MOST_RETESTS]:
            if rates[key] < _SUSPECT * rates[slowest_first[len(rates) * 3 // 4]]:
                rates[key] = max(rates[key], together([key])[key])
        return rates

    def matrix_size(self) -> int:
        """The same for all, since a larger product gets more out of a device."""
        size = _SMALLEST_MATRIX
        self._multiply(size)
        while size < _LARGEST_MATRIX and self._multiply(size) < _LONG_ENOUGH / 2:
            size *= 2
        least = self._torch.tensor([size])
        self._dist.all_reduce(least, self._dist.ReduceOp.MIN)
        return int(least)

    def flops(self, rank: int, size: int) -> float:
        return (
            2 * size**3 / min(self._multiply(size) for _ in range(2 * _REPEATS)) if rank == self.rank else 0.0
        )

    def bytes_per_second(self, hosts: tuple[int, int]) -> float:
        first, second = (self._leaders[host] for host in hosts)
        if self.rank not in (first, second):
            return 0.0
        size = _FEWEST_BYTES
        while True:
            # The best of several, or one delay would settle on a size so small that delays are all that is measured.
            seconds = min(self._there_and_back(first, second, size) for _ in range(_REPEATS))
            if seconds >= 2 * _LONG_ENOUGH or size >= _MOST_BYTES:
                return 2 * size / seconds
            size *= 4

    def close(self) -> None:
        self._dist.destroy_process_group()

    def _multiply(self, size: int) -> float:
        matrix = self._torch.ones(size, size, device="cuda" if self._on_gpu else "cpu")
        return self._timed(lambda: matrix @ matrix)

    def _there_and_back(self, first: int, second: int, size: int) -> float:
        """The first one's time, which both get, so that they agree on what comes next."""
        torch, dist = self._torch, self._dist
        data = torch.zeros(size, dtype=torch.uint8, device="cuda" if self._group else "cpu")
        peer, moves = (
            (second, (dist.send, dist.recv)) if self.rank == first else (first, (dist.recv, dist.send))
        )
        seconds = torch.zeros(1, dtype=torch.float64)
        moves[1](seconds, peer)  # the second is ready
        seconds[0] = self._timed(lambda: [move(data, peer, self._group) for move in moves])
        moves[0](seconds, peer)
        return float(seconds)

    def _timed(self, work: Callable[[], object]) -> float:
        wait = self._torch.cuda.synchronize if self._on_gpu else lambda: None
        wait()
        began = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - began


def main(backend: str, leaders: list[int]) -> None:
    worker = Worker(backend, leaders)
    size = worker.matrix_size()
    flops = worker.measure([list(range(worker.size))], lambda rank: worker.flops(rank, size))
    links = worker.measure(rounds(len(leaders)), worker.bytes_per_second)
    if worker.rank == 0:
        rates = [[*hosts, rate] for hosts, rate in sorted(links.items())]
        print(json.dumps({"backend": backend, "flops": list(flops.values()), "links": rates}))
    worker.close()


if __name__ == "__main__":
    del sys.path[0]
    main(sys.argv[1], list(map(int, sys.argv[2:])))
