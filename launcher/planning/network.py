"""Whom each host probes, and which address each should use, given the probes' results."""

import ipaddress
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher import wording
from launcher.common.protocol import Hello, Interface
from launcher.errors import Refused, Unreachable
from launcher.planning.hosts import Host

# Up to one more host than this, every pair is tried. Beyond, the work per host stays the same.
_NEIGHBOURS_PROBED = 7

Probes = Mapping[tuple[int, int], Mapping[str, str]]
"""(from, to) to each address tried and its error, which is empty for success."""


@dataclass(frozen=True)
class Route:
    interface: str
    address: str
    pin_nccl: bool = False

    def defaults(self) -> dict[str, str]:
        variables = {"GLOO_SOCKET_IFNAME": self.interface, "HOROVOD_GLOO_IFACE": self.interface}
        return variables | ({"NCCL_SOCKET_IFNAME": f"={self.interface}"} if self.pin_nccl else {})


def probe_targets(source: int, hosts: int) -> list[int]:
    """The first host talks to all the others, and they to it and to their next few."""
    if source == 0:
        return list(range(1, hosts))
    return sorted({0, *((source + step) % hosts for step in range(1, _NEIGHBOURS_PROBED + 1))} - {source})


def loopback_route(hello: Hello) -> Route:
    name = next((i["name"] for i in hello.interfaces if i["address"] == "127.0.0.1"), "lo")
    return Route(name, "127.0.0.1")


def candidates(
    hosts: Sequence[Host], hellos: Sequence[Hello], interface: str | None
) -> list[list[Interface]]:
    """For each host, the addresses worth probing, best first."""
    machines_at: dict[str, set[str]] = defaultdict(set)
    members: dict[object, dict[str, int]] = defaultdict(dict)
    for hello in hellos:
        for each in hello.interfaces:
            machines_at[each["address"]].add(hello.machine)
            members[_subnet(each)][hello.machine] = each["speed"]
    one_machine = len({hello.machine for hello in hellos}) == 1

    def merit(each: Interface) -> tuple[object, ...]:
        speeds = members[_subnet(each)]
        return (
            len(speeds),
            each["infiniband"],
            each["physical"],
            min(speeds.values()),
            ":" not in each["address"],
        )

    result, problems = [], []
    for host, hello in zip(hosts, hellos, strict=True):
        asked = _asked_for(host, hello, interface)
        if asked is None:
            # An address that several machines have, such as Docker's bridge, leads each to itself.
            usable = [i for i in hello.interfaces if i["first"] and len(machines_at[i["address"]]) == 1]
            asked = [i for i in usable if _is_loopback(i) == one_machine]
        if not asked:
            has = ", ".join(f"{i['name']} ({i['address']})" for i in hello.interfaces)
            wanted = host.settings.get("interface") or interface or host.settings.get("address")
            lacks = f"has no interface {wanted} with an address" if wanted else "has no address of its own"
            problems.append(f"{host.label} {lacks}; it has {has}")
        result.append(sorted(asked, key=lambda each: (merit(each), str(_subnet(each))), reverse=True))
    if problems:
        raise Refused("\n".join(problems) + "\n  Name one for each host with interface= or address=.")
    return result


def addresses_to_probe(options: Sequence[Interface], hello: Hello) -> list[str]:
    """The candidates, and NCCL's own choice, to learn whether it needs correcting."""
    default = _nccl_default(hello)
    extra = [default["address"]] if default and not hello.nccl_configured else []
    return list(dict.fromkeys([*(each["address"] for each in options), *extra]))


def choose_routes(
    hosts: Sequence[Host], hellos: Sequence[Hello], options: Sequence[Sequence[Interface]], probes: Probes
) -> list[Route]:
    incoming: dict[int, dict[int, Mapping[str, str]]] = defaultdict(dict)
    for (source, target), errors in probes.items():
        incoming[target][source] = errors

    def works(target: int, each: Interface | None) -> bool:
        return each is not None and all(seen.get(each["address"]) == "" for seen in incoming[target].values())

    routes, problems = [], []
    for target, hello in enumerate(hellos):
        best = next((each for each in options[target] if works(target, each)), None)
        if best is None:
            problems += _blocked(hosts, target, options[target], incoming[target])
            continue
        pin = not hello.nccl_configured and not works(target, _nccl_default(hello))
        routes.append(Route(best["name"], best["address"], pin))
    if problems:
        more = [f"... and {len(problems) - 12} more"] if len(problems) > 12 else []
        remedy = "  Allow TCP on all ports between the job's hosts, or choose a network with interface=."
        raise Unreachable("\n".join([*problems[:12], *more, remedy]))
    return routes


def describe_routes(hosts: Sequence[Host], routes: Sequence[Route]) -> str:
    each = [f"{h.name} {r.interface} ({r.address})" for h, r in zip(hosts, routes, strict=True)]
    pinned = [host.name for host, route in zip(hosts, routes, strict=True) if route.pin_nccl]
    note = f"; NCCL's own choice fails on {wording.some(pinned)}, so it is pinned" if pinned else ""
    return f"network: {wording.some(each, 4)}{note}"


def _asked_for(host: Host, hello: Hello, interface: str | None) -> list[Interface] | None:
    name, address = host.settings.get("interface", interface), host.settings.get("address")
    if not name and not address:
        return None
    owning = [
        i for i in hello.interfaces if i["address"] == hello.resolved and (name or i["name"]) == i["name"]
    ]
    if owning:
        return owning
    named = [i for i in hello.interfaces if i["name"] == name and i["first"]]
    # An address that no interface has is translated on the way, so the interface must be named.
    return [{**each, "address": hello.resolved or address} for each in named] if address else named


def _blocked(
    hosts: Sequence[Host], target: int, options: Sequence[Interface], seen: Mapping[int, Mapping[str, str]]
) -> list[str]:
    addresses = [each["address"] for each in options]
    closest = max(addresses, key=lambda address: sum(errors.get(address) == "" for errors in seen.values()))
    return [
        f"{hosts[source].label} cannot reach {hosts[target].label}: "
        + ", ".join(f"{address} ({errors[address]})" for address in addresses if errors.get(address))
        for source, errors in seen.items()
        if errors.get(closest) != ""
    ]


def _nccl_default(hello: Hello) -> Interface | None:
    """NCCL takes the first ib* interface, else the first that is neither loopback nor Docker's."""
    usable = [i for i in hello.interfaces if not _is_loopback(i) and not i["name"].startswith("docker")]
    return next((i for i in usable if i["name"].startswith("ib")), usable[0] if usable else None)


def _subnet(each: Interface) -> object:
    return ipaddress.ip_interface(f"{each['address']}/{each['prefix']}").network


def _is_loopback(each: Interface) -> bool:
    return ipaddress.ip_address(each["address"]).is_loopback
