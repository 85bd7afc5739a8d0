"""Naming the slow device, host or link from what `launch check --speed` has measured."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from launcher import wording
from launcher.planning.fitness import Problem
from launcher.planning.model import Plan, Worker

# Healthy GPUs of one model differ by a tenth. CPUs and networks are shared, and differ by more.
_SLOW_GPU, _SLOW_CPU, _SLOW_LINK = 1.2, 2.0, 2.0
_MOST_NAMED = 8

Links = Mapping[tuple[int, int], float]
"""Bytes a second, for pairs of hosts."""


def usual(rates: Collection[float]) -> float:
    """The median. Of a few it is the best, since one slow host spoils half of their links."""
    if len(rates) > 6:
        return sorted(rates)[len(rates) // 2]
    return max(rates)


def in_flops(rate: float) -> str:
    if rate >= 1e12:
        return f"{rate / 1e12:.3g} TFLOP/s"
    return f"{rate / 1e9:.3g} GFLOP/s"


def slow_devices(plan: Plan, flops: Sequence[float], troubles: Mapping[str, list[str]]) -> list[Problem]:
    """A GPU is compared with those of its own model. `troubles` has what NVML says against each, by UUID."""
    by_model: dict[str, list[float]] = {}
    for worker, rate in zip(plan.workers, flops, strict=True):
        by_model.setdefault(worker.device.name, []).append(rate)
    peers = {model: sorted(rates)[len(rates) // 2] for model, rates in by_model.items()}
    limit = _SLOW_GPU if plan.uses_gpus else _SLOW_CPU
    slow = [each for each in plan.workers if flops[each.rank] * limit < peers[each.device.name]]

    def problem(worker: Worker) -> Problem:
        rate = flops[worker.rank]
        others = peers[worker.device.name]
        if not plan.uses_gpus:
            what = f"the CPU of rank {worker.rank}"
        elif worker.gpu is None:
            what = f"the device of rank {worker.rank}"
        else:
            what = f"GPU {worker.gpu}"
        lines = [f"{what} is slow: {in_flops(rate)}, where the others have {in_flops(others)}"]
        lines += [f"It {text}." for text in troubles.get(worker.device.uuid or "", ())]
        remedy = "It slows down the whole job. Look for other work on it, check its cooling, or leave it out."
        return Problem("warning", [plan.hosts[worker.host_index].label], "\n".join(lines), remedy)

    return [problem(each) for each in sorted(slow, key=lambda each: flops[each.rank])[:_MOST_NAMED]]


def slow_links(plan: Plan, links: Links) -> Iterator[Problem]:
    """A host is named if most of its links are slow, and a link if neither of its hosts is."""
    if not links:
        return
    others = usual(links.values())
    slow = {pair: rate for pair, rate in links.items() if rate * _SLOW_LINK < others}
    beside = f"where the others have {wording.size(others)}/s"
    of_host: dict[int, list[tuple[int, int]]] = {}
    for pair in links:
        for host in pair:
            of_host.setdefault(host, []).append(pair)
    named = [
        host for host, own in of_host.items() if sum(pair in slow for pair in own) > max(1, 0.75 * len(own))
    ]
    for host in named[:_MOST_NAMED]:
        rate = usual([slow[pair] for pair in of_host[host] if pair in slow])
        problem = f"its network is slow: {wording.size(rate)}/s with other hosts, {beside}"
        remedy = "Check its cable, its port and its interface's speed (ethtool), or choose another with --interface."
        yield Problem("warning", [plan.hosts[host].label], problem, remedy)
    rest = sorted((pair for pair in slow if not set(pair) & set(named)), key=slow.__getitem__)
    for pair in rest[:_MOST_NAMED]:
        problem = f"the link between them is slow: {wording.size(slow[pair])}/s, {beside}"
        remedy = "Check the route and the switches between the two."
        yield Problem("warning", [plan.hosts[host].label for host in pair], problem, remedy)
