"""Asking hosts about their GPUs for `launch gpus`, each at its own pace."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from launcher import protocol as p
from launcher.hosts.env import RunEnv
from launcher.hosts.link import Link
from launcher.hosts.pool import HostPool
from launcher.options.record import Options, for_looking
from launcher.planning.hosts import Host
from launcher.supervisor.prepare.preflight import take_inventory
from launcher.transport.stream import HostError

_WATCH_INTERVAL = 2.0
_LOGINS_RETRIED_AFTER = 10.0
_PATIENCE = 10.0

Answer = tuple[int, p.Inventory | HostError]
"""With the host's index in the list."""


async def survey_gpus(options: Options, hosts: Sequence[Host], goes_on: bool) -> AsyncGenerator[Answer, None]:
    """Yields one answer for each host, as they come. With `goes_on`, it keeps asking."""
    pool = HostPool(RunEnv.for_a_look("gpus", for_looking(options), lambda *_: None))
    answers: asyncio.Queue[Answer] = asyncio.Queue(len(hosts))

    async def inventory_of(link: Link) -> p.Inventory:
        asking = asyncio.ensure_future(take_inventory(link))
        try:
            while not (await asyncio.wait([asking], timeout=1))[0]:
                if link.silence > _PATIENCE:
                    raise HostError("it has stopped answering", "")
            return asking.result()
        finally:
            asking.cancel()

    async def follow(host_index: int) -> None:
        while True:
            link = pool.new_link(host_index, hosts[host_index], has_peers=False)
            try:
                await pool.open_link(link)
                while True:
                    await answers.put((host_index, await inventory_of(link)))
                    await asyncio.sleep(_WATCH_INTERVAL if goes_on else float("inf"))
            except HostError as error:
                await answers.put((host_index, error))
                await link.close(1)
                await asyncio.sleep(_LOGINS_RETRIED_AFTER if goes_on else float("inf"))

    work = [asyncio.create_task(follow(host_index)) for host_index in range(len(hosts))]
    try:
        awaited = len(hosts)
        while goes_on or awaited:
            yield await answers.get()
            awaited -= 1
    finally:
        for each in work:
            each.cancel()
        await asyncio.gather(*work, return_exceptions=True)
        await pool.close()
