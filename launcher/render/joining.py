"""Workers that join wrongly, or not at all, in words."""

from launcher import wording
from launcher.diagnosis.events import Ungrouped
from launcher.diagnosis.evidence import Join
from launcher.diagnosis.mistakes.children import ChildJoin
from launcher.diagnosis.mistakes.joining import Misjoin
from launcher.diagnosis.roster import Roster
from launcher.render import stacks
from launcher.render.rows import Row, culprits_first

_DROP_SPAWN = (
    "Drop mp.spawn and call its function with RANK, or keep it and write `launch watch python SCRIPT`. "
    "One worker, with --nproc-per-node 1, works too, but its ranks are not supervised."
)


def misjoin_rows(misjoin: Misjoin, roster: Roster) -> list[Row]:
    """Shows the address, rank and size that each call really used. Ranks that kept their number share a row."""

    def describe(rank: int, call: Join) -> str:
        text = "joins"
        if len(roster.plan.hosts) > 1:
            text = f"on {roster.host_name(rank)} joins"
        if call.address:
            text += f" at {call.address}:{call.port}"
        number = "its own rank" if call.rank == rank else f"rank {call.rank}"
        text += f" as {number} of {call.size}"
        if call.at:
            text += f", in {stacks.short(call.at)}"
        return text

    texts = {rank: describe(rank, call) for rank, call in misjoin.calls.items()}
    return culprits_first(texts, misjoin.culprits)


def misjoin_advice(misjoin: Misjoin, roster: Roster) -> list[str]:
    who = wording.ranks(misjoin.culprits)
    call = misjoin.calls[misjoin.culprits[0]]
    planned = f"{call.planned_address}:{call.planned_port}"
    keep = "Leave MASTER_ADDR and MASTER_PORT as they are, and give init_process_group no init_method."
    if misjoin.what == "port":
        return [
            "The script changed MASTER_PORT, so the ranks look for each other on different ports. "
            f"The plan has {planned}.",
            keep,
        ]
    if misjoin.what == "loopback":
        cause = f"The script changed MASTER_ADDR to {call.address}, making {who} look for rank 0 on the wrong host."
        return [f"{cause} The plan has {planned}.", keep]
    if misjoin.what == "address":
        cause = f"The script changed MASTER_ADDR to {call.address}, which probably does not lead to rank 0."
        return [f"{cause} The plan has {planned}.", keep]
    keep = "Give init_process_group neither rank nor world_size: it reads RANK and WORLD_SIZE itself."
    if misjoin.what == "size":
        return [
            f"The script gave a world size of {call.size}, and the plan has {roster.world_size} workers.",
            keep,
        ]
    is_local = all(each.rank == roster.placement_of(rank).local_rank for rank, each in misjoin.calls.items())
    mistaken = ", probably from LOCAL_RANK" if is_local else ""
    return [
        f"The script passed ranks that differ from the plan{mistaken}, so some are missing or used twice.",
        keep,
    ]


def child_join_advice(child: ChildJoin) -> list[str]:
    where = f", in {stacks.short(child.at)}" if child.at else ""
    if child.kind == "reruns":
        return [
            f"A spawned child process of rank {child.rank} ran the script's top level, "
            f"and called init_process_group again{where}.",
            'Put that call under `if __name__ == "__main__":`.',
        ]
    started = f" in {stacks.short(child.started_at)}" if child.started_at else ""
    return [
        f"The script starts its own processes{started}, which call init_process_group{where}. "
        "So each worker starts a whole job.",
        _DROP_SPAWN,
    ]


def describe_ungrouped(finding: Ungrouped, roster: Roster) -> str:
    if finding.framework == "spawn":
        return (
            f"{wording.ranks(finding.ranks)} start their own processes with mp.spawn, and have joined no group\n"
            f"  If those are ranks, each worker starts a whole job.\n  {_DROP_SPAWN}"
        )
    sizes = {
        1 if on_host[0].alone else len(roster.ranks_on(n)) for n, on_host in enumerate(roster.plan.by_host)
    }
    if finding.framework != "lightning":
        remedy = "Call init_process_group and wrap the model in DistributedDataParallel, or use hvd.init()."
    elif len(sizes) == 1 and 0 not in sizes:
        devices = sizes.pop()
        remedy = (
            f'Give the Trainer devices={devices}, num_nodes={roster.world_size // devices}, strategy="ddp".'
        )
    else:
        remedy = (
            "Lightning needs the same number of workers on each host. "
            "Then give the Trainer their number as devices=, and num_nodes=."
        )
    if roster.is_planned:
        remedy += "\n  If separate models are what you want, launch with --independent."
    return (
        f"{wording.ranks(finding.ranks)} take optimizer steps without having joined a group, "
        "so each trains its own model\n"
        f"  {remedy}"
    )
