"""Making the fleet whole again between attempts."""

import asyncio
import contextlib
import dataclasses

from launcher import wording
from launcher.common.timing import silence_limit
from launcher.errors import LaunchError, Unreachable
from launcher.job.attempt import Attempt
from launcher.job.fleet import Fleet
from launcher.job.link import Link
from launcher.planning.hosts import Host

_MARGIN = 4.0  # for news to travel among cut-off hosts, and for SIGKILL to take effect
_TIMEOUTS_WAITED_WITHOUT_A_SPARE = 10


async def restore_hosts(fleet: Fleet, attempt: Attempt, spares: list[Host]) -> bool:
    """Returns whether any agent is new. Takes from `spares` those that it tries."""
    broken = attempt.broken_links()
    restorations = [asyncio.create_task(_restore(fleet, attempt, link, spares)) for link in broken]
    try:
        await asyncio.gather(*restorations)
    finally:
        for restoration in restorations:
            restoration.cancel()
    return bool(broken)


async def _restore(fleet: Fleet, attempt: Attempt, old: Link, spares: list[Host]) -> None:
    options, ledger = fleet.options, attempt.ledger
    await old.close(1)
    # A host that was called lost has been ending its workers since. Any other may notice only a timeout later.
    noticing = 0 if old in attempt.presence.lost and not old.gone else silence_limit(options.peer_timeout)
    ended_by = (ledger.stopping or 0) + noticing + options.grace + _MARGIN
    give_up_at = ended_by + _TIMEOUTS_WAITED_WITHOUT_A_SPARE * options.peer_timeout
    if old.index not in ledger.sweeps:
        left = wording.duration(max(0, ended_by - fleet.clock.now()))
        then = f"; in {left} its workers must have ended, and a spare can take over" if spares else ""
        fleet.say(f"trying {old.host.label} again{then}", "")

    async def come_back(until: float) -> bool:
        while old.index not in ledger.sweeps and fleet.clock.now() < until:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    attempt.presence.sweep_from_outside(old, options.grace), until - fleet.clock.now()
                )
            await asyncio.sleep(0 if old.index in ledger.sweeps else 1)
        swept = ledger.sweeps.get(old.index)
        return swept is not None and not swept.survivors and await _replace(fleet, old, old.host)

    if await come_back(ended_by):
        return
    while spares:
        spare = spares.pop(0)
        fleet.say(f"the spare {spare.label} takes the place of {old.host.label}", "")
        if await _replace(fleet, old, _sized_like(spare, attempt, old, options.rules.workers_per_gpu)):
            return
    if not await come_back(give_up_at):
        raise Unreachable(f"{old.host.label} did not come back, and there is no spare left")


def _sized_like(spare: Host, attempt: Attempt, old: Link, workers_per_gpu: int) -> Host:
    """A spare that names neither GPUs nor slots takes as many workers as the lost host had."""
    crew = attempt.ledger.plan.by_host[old.index]
    slots = len(crew) // (workers_per_gpu if crew[0].device.is_gpu else 1)
    return dataclasses.replace(spare, spare=False, slots=spare.slots or (None if spare.gpus else slots))


async def _replace(fleet: Fleet, old: Link, host: Host) -> bool:
    link = fleet.links[old.index] = fleet.new_link(old.index, host, len(fleet.links) > 1)
    try:
        await fleet.open([link])
    except LaunchError as error:
        fleet.say(str(error), "warning")
        await link.close(1)
        return False
    return True
