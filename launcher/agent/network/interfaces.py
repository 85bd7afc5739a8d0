"""This host's network interfaces."""

from __future__ import annotations

import os
import socket

import psutil

from launcher.agent import system
from launcher.common import debuglog
from launcher.protocol import Interface

_ARPHRD_INFINIBAND = "32"


def interfaces() -> list[Interface]:
    """Those that are up, in the kernel's order, which is also the order in which NCCL and Gloo meet them."""
    statistics = psutil.net_if_stats()
    found = []
    for name, addresses in psutil.net_if_addrs().items():
        stats = statistics.get(name.partition(":")[0])
        if not stats or not stats.isup:
            continue
        usable = [a for a in addresses if a.family in (socket.AF_INET, socket.AF_INET6)]
        first = next((a for a in usable if "%" not in a.address), None)
        sysfs = f"/sys/class/net/{name}"
        for each in usable:
            mask = socket.inet_pton(each.family, each.netmask or each.address.partition("%")[0])
            prefix = 8 * len(mask)
            if each.netmask:
                prefix = bin(int.from_bytes(mask, "big")).count("1")
            found.append(
                Interface(
                    name=name,
                    address=_with_numeric_zone(each.address),
                    prefix=prefix,
                    first=each is first,
                    speed=stats.speed,
                    infiniband=name.startswith("ib") or system.read(f"{sysfs}/type") == _ARPHRD_INFINIBAND,
                    physical=_is_physical(sysfs),
                )
            )
    return found


def _with_numeric_zone(address: str) -> str:
    """A link-local address as NCCL hands it to other hosts: with this host's number for the interface."""
    plain, _, zone = address.partition("%")
    with debuglog.suppress(OSError):
        if zone:
            return f"{plain}%{socket.if_nametoindex(zone)}"
        return plain
    return address


def _is_physical(sysfs: str) -> bool:
    """A card, or a bond, VLAN or bridge on one. Virtual links claim speeds that mean nothing."""
    try:
        names = os.listdir(sysfs)
    except OSError:
        debuglog.passed_over()
        return False
    return "device" in names or any(_is_physical(f"{sysfs}/{n}") for n in names if n.startswith("lower_"))


def bind_everywhere(port: int) -> socket.socket:
    """Bound on IPv4 and, where there is any, IPv6; not yet listening."""
    try:
        bound = socket.socket(socket.AF_INET6)
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        debuglog.passed_over()
        bound = socket.socket(socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
        bound.bind(("", port))
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    except OSError:
        bound.close()
        raise
    return bound


def plain_address(address: str) -> str:
    """An IPv4 caller as itself, where a dual-stack socket shows it as IPv6."""
    if "." in address:
        return address.removeprefix("::ffff:")
    return address
