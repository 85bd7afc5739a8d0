"""Which network interfaces NCCL would use on a host."""

from collections.abc import Sequence

from launcher.protocol import Hello, Interface

_MOST_INTERFACES = 16
_OWN_CHOICES = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")


def nccl_interfaces(hello: Hello) -> list[Interface]:
    """Those that NCCL_SOCKET_IFNAME selects, or else the first of NCCL's own selections to match any."""
    usable = [each for each in hello.interfaces if _fits_family(each["address"], hello.nccl_family)]
    is_chosen_by_user = len(hello.nccl_ifname) > 1
    selections = [hello.nccl_ifname] if is_chosen_by_user else _OWN_CHOICES
    # NCCL disregards a value of one character.
    for selection in selections:
        if found := _select(usable, selection):
            return found
    return []


def _fits_family(address: str, family: str) -> bool:
    other_family = "AF_INET" if ":" in address else "AF_INET6"
    return address != "::1" and family != other_family


def _select(interfaces: Sequence[Interface], selection: str) -> list[Interface]:
    """Returns the first address of each interface that fits a list of prefixes.

    A leading `^` inverts the list, and a `=` before the first name asks for whole names.
    """
    inverted = selection.startswith("^")
    listed = selection.removeprefix("^")
    exact = listed.startswith("=")
    names = [name for entry in listed.removeprefix("=").split(",") if (name := entry.partition(":")[0])]
    found: dict[str, Interface] = {}
    for each in interfaces:
        if not names:
            fits = True
        elif exact:
            fits = each["name"] in names
        else:
            fits = each["name"].startswith(tuple(names))
        if fits != inverted:
            found.setdefault(each["name"], each)
    return list(found.values())[:_MOST_INTERFACES]
