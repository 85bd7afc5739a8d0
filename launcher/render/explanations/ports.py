"""A port that is taken."""

import re

from launcher import wording
from launcher.diagnosis.failure import mentions
from launcher.diagnosis.failure.clues import LAUNCHER, PortHolder
from launcher.render.explanations.case import Case


def describe_port_holder(holder: PortHolder, own_run: str) -> str:
    """Completes "The port is held by"."""
    if holder.state == "closed":
        return "a connection that has just closed, which the kernel remembers for a minute"
    how = "a connection of " if holder.state == "connected" else ""
    if holder.pid is None:
        return f"{how}a process of user {holder.user} that cannot be seen from here"
    who = f"pid {holder.pid} (user {holder.user}): {_shortened(holder.command)}"
    if not holder.run:
        return how + who
    rank = "" if holder.rank is None else f"rank {holder.rank} of "
    if holder.run == own_run:
        return f"{how}{rank}this same job (pid {holder.pid})"
    return f"{how}{rank}run {holder.run}, {who}"


def port_in_use(case: Case) -> list[str]:
    host = case.worker.host
    launcher = case.clues(LAUNCHER)
    named = mentions.named_port(case.failure)
    holder = next(iter(case.clues(case.worker.host_index).ports), None)
    taken = f"A port that the script listens on is taken on {host}"
    if holder:
        which = f"Port {holder.port}" if named else f"It is probably port {holder.port}, which"
        lines = [f"{taken}.", f"{which} is held by {describe_port_holder(holder, launcher.run)}"]
    elif named:
        lines = [f"{taken}: port {named}. No holder was found afterwards; `ss -tanp` there may show one."]
    else:
        lines = [f"{taken}; `ss -ltnp` there shows by whom."]
    return [*lines, _remedy(case, holder, holder.port if holder else named)]


def _remedy(case: Case, holder: PortHolder | None, port: int | None) -> str:
    launcher = case.clues(LAUNCHER)
    is_store = re.search(r"server socket|TCPStore|init_process_group", case.failure.details)
    is_ours = holder is not None and holder.run == launcher.run
    if port and port == launcher.master_port:
        if holder and not is_ours:
            return "That is MASTER_PORT, which was free at the start. Without --master-port, a free one is reserved."
        return "That is MASTER_PORT, on which only rank 0's store may listen. Use another port for anything else."
    if holder and is_ours:
        if holder.rank == case.failure.rank:
            return "The rank listens on it twice. Close the first socket, or use port 0 to get a free one."
        return (
            "Several ranks of a host listen on one port. Let only one do so, or add LOCAL_RANK to the number."
        )
    stop = f", or end that run with `launch stop {holder.run}`" if holder and holder.run else ""
    if is_store:
        return f"The launcher's MASTER_PORT is free, so leave it as it is and use init_method='env://'{stop}."
    return f"Choose another port, or port 0 to get a free one{stop}."


def _shortened(command: str) -> str:
    """An interpreter's folder would crowd out the script's name."""
    return wording.clip(re.sub(r"^/\S*/", "", " ".join(command.split())), 80)
