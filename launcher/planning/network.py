"""Whom each host tries to reach, and which address each should use, given the results of those tests."""

import ipaddress
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher import wording
from launcher.errors import Refused, Unreachable
from launcher.planning.hosts import Host
from launcher.planning.nccl import nccl_interfaces
from launcher.protocol import Hello, Interface

# Up to one more host than this, every pair is tried. Beyond, the work per host stays the same.
_NEIGHBOURS_TESTED = 7

Reachability = Mapping[tuple[int, int], Mapping[str, str]]
"""(from, to) to each address tried and its error, which is empty for success."""


class Route(NamedTuple):
    """The interface and address on which a host talks to the others."""

    interface: str
    address: str
    nccl_pin: tuple[str, ...] = ()
    """The interfaces to which NCCL is confined; empty where its choice is left alone."""

    def defaults(self) -> dict[str, str]:
        variables = {"GLOO_SOCKET_IFNAME": self.interface, "HOROVOD_GLOO_IFACE": self.interface}
        if self.nccl_pin:
            return variables | {"NCCL_SOCKET_IFNAME": "=" + ",".join(self.nccl_pin)}
        return variables


def hosts_to_test(source: int, hosts: int) -> list[int]:
    """The first host talks to all the others, and they to it and to their next few."""
    if source == 0:
        return list(range(1, hosts))
    return sorted({0, *((source + step) % hosts for step in range(1, _NEIGHBOURS_TESTED + 1))} - {source})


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
    one_machine = _is_one_machine(hellos)

    def merit(each: Interface) -> tuple[object, ...]:
        speeds = members[_subnet(each)]
        return (
            len(speeds),
            each["infiniband"],
            each["physical"],
            min(speeds.values()),
            ":" not in each["address"],
        )

    result = []
    problems = []
    for host, hello in zip(hosts, hellos, strict=True):
        asked = _asked_for(host, hello, interface)
        if asked is None:
            # An address that several machines have, such as Docker's bridge, leads each to itself.
            usable = [i for i in hello.interfaces if i["first"] and len(machines_at[i["address"]]) == 1]
            asked = [i for i in usable if _is_loopback(i) == one_machine]
        if not asked:
            has = ", ".join(
                f"{i['name']} ({i['address']})" for i in hello.interfaces if "%" not in i["address"]
            )
            wanted = host.settings.get("interface") or interface or host.settings.get("address")
            if wanted:
                lacks = f"has no interface {wanted} with an address"
            else:
                lacks = "has no address of its own"
            problems.append(f"{host.label} {lacks}; it has {has}")
        result.append(sorted(asked, key=lambda each: (merit(each), str(_subnet(each))), reverse=True))
    if problems:
        raise Refused("\n".join(problems) + "\n  Name one for each host with interface= or address=.")
    return result


def addresses_to_test(options: Sequence[Interface], hello: Hello) -> list[str]:
    """The candidates, and every interface that NCCL would use, to learn whether it needs correcting."""
    for_nccl = [each for each in nccl_interfaces(hello) if not _is_loopback(each)]
    return list(dict.fromkeys(each["address"] for each in [*options, *for_nccl]))


def choose_routes(
    hosts: Sequence[Host],
    hellos: Sequence[Hello],
    options: Sequence[Sequence[Interface]],
    reached: Reachability,
) -> list[Route]:
    incoming = _by_target(reached)
    one_machine = _is_one_machine(hellos)
    routes = []
    problems = []
    for target, hello in enumerate(hellos):
        working = [each for each in options[target] if not _failure(each, incoming[target], one_machine)]
        if not working:
            problems += _blocked(hosts, target, options[target], incoming[target])
            continue
        best = working[0]
        own = nccl_interfaces(hello)
        sound = [each["name"] for each in own if not _failure(each, incoming[target], one_machine)]
        pin: tuple[str, ...] = ()
        if not hello.nccl_configured and len(sound) < len(own):
            # NCCL spreads its traffic over its interfaces, so it keeps all that work and that the user allows.
            allowed = {each["name"] for each in working}
            pin = tuple(name for name in sound if name in allowed) or (best["name"],)
        routes.append(Route(best["name"], best["address"], pin))
    if problems:
        if len(problems) > 12:
            more = [f"... and {len(problems) - 12} more"]
        else:
            more = []
        remedy = "  Allow TCP on all ports between the job's hosts, or choose a network with interface=."
        raise Unreachable("\n".join([*problems[:12], *more, remedy]))
    return routes


def nccl_warnings(
    hosts: Sequence[Host], hellos: Sequence[Hello], routes: Sequence[Route], reached: Reachability
) -> list[str]:
    """At most one warning, about hosts where the user's own NCCL_SOCKET_IFNAME would fail."""
    incoming = _by_target(reached)
    one_machine = _is_one_machine(hellos)
    lines = []
    remedy = ""
    for target, (host, hello) in enumerate(zip(hosts, hellos, strict=True)):
        if not hello.nccl_configured:
            continue
        selected = nccl_interfaces(hello)
        failing = [
            f"{each['name']} ({each['address']}: {failure})"
            for each in selected
            if (failure := _failure(each, incoming[target], one_machine))
        ]
        if failing or not selected:
            if failing:
                what = f"{wording.some(failing, 3)}, which other hosts cannot reach"
            else:
                what = "no interface"
            lines.append(f"on {host.label}, NCCL_SOCKET_IFNAME={hello.nccl_ifname} selects {what}")
            remedy = remedy or (
                f"  NCCL may fail or hang. Correct the value (on {host.label}, ={routes[target].interface} "
                "works), or remove it from the environment and nccl.conf."
            )
    if len(lines) > 4:
        more = [f"... and {len(lines) - 4} more"]
    else:
        more = []
    if not lines:
        return []
    return ["\n".join([*lines[:4], *more, remedy])]


def describe_routes(hosts: Sequence[Host], routes: Sequence[Route]) -> str:
    each = [f"{h.name} {r.interface} ({r.address})" for h, r in zip(hosts, routes, strict=True)]
    pinned = [host.name for host, route in zip(hosts, routes, strict=True) if route.nccl_pin]
    note = ""
    if pinned:
        note = f"; NCCL's own choice fails on {wording.some(pinned)}, so it is pinned"
    return f"network: {wording.some(each, 4)}{note}"


def _asked_for(host: Host, hello: Hello, interface: str | None) -> list[Interface] | None:
    name = host.settings.get("interface", interface)
    address = host.settings.get("address")
    if not name and not address:
        return None
    owning = [
        i for i in hello.interfaces if i["address"] == hello.resolved and (name or i["name"]) == i["name"]
    ]
    if owning:
        return owning
    named = [i for i in hello.interfaces if i["name"] == name and i["first"]]
    # An address that no interface has is translated on the way, so the interface must be named.
    if address:
        return [{**each, "address": hello.resolved or address} for each in named]
    return named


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


def _by_target(reached: Reachability) -> dict[int, dict[int, Mapping[str, str]]]:
    incoming: dict[int, dict[int, Mapping[str, str]]] = defaultdict(dict)
    for (source, target), errors in reached.items():
        incoming[target][source] = errors
    return incoming


def _failure(each: Interface, seen: Mapping[int, Mapping[str, str]], one_machine: bool) -> str:
    """The first error that another host had with this address; empty if all of them reached it."""
    untried = "" if one_machine else "it is loopback"  # the only kind that is ever left out
    return next(filter(None, (errors.get(each["address"], untried) for errors in seen.values())), "")


def _is_one_machine(hellos: Sequence[Hello]) -> bool:
    return len({hello.machine for hello in hellos}) == 1


def _subnet(each: Interface) -> object:
    return ipaddress.ip_interface(f"{each['address']}/{each['prefix']}").network


def _is_loopback(each: Interface) -> bool:
    return ipaddress.ip_address(each["address"]).is_loopback
