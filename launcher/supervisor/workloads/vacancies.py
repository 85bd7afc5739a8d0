"""Following which of a sweep's GPUs others hold, so that tasks take them only as they become free."""

import asyncio
import contextlib
from collections.abc import Iterator

from launcher import protocol as p
from launcher.common import debuglog
from launcher.hosts.env import RunEnv
from launcher.hosts.link import Link
from launcher.hosts.pool import HostPool
from launcher.planning.occupancy import obstacles
from launcher.supervisor.journal import Journal
from launcher.supervisor.owner import RunOwner
from launcher.supervisor.prepare.preflight import take_inventory
from launcher.transport.stream import HostError

_INTERVAL = 1.0
_MOST_TOLD = 8


class Vacancies:
    """Asks each host about its GPUs once a second, and claims those that have become free."""

    def __init__(self, env: RunEnv, pool: HostPool, journal: Journal, owner: RunOwner) -> None:
        self._env = env
        self._pool = pool
        self._journal = journal
        self._owner = owner
        self._plan = plan = journal.state.plan
        self._barred = {host: set(plan.workers_on(host)) for host in range(len(plan.hosts))}
        """Until a host has answered, all of its workers."""
        self._watches: list[asyncio.Task[None]] = []
        self._told: set[str] = set()
        self._has_told_fault = False

    def barred(self) -> set[int]:
        """The workers whose GPUs are not to be used now."""
        if self._plan.workers[0].device.uuid is None:
            return set()
        self._watches = self._watches or [
            asyncio.create_task(self._watch(link)) for link in self._journal.links
        ]
        return set().union(*self._barred.values())

    def close(self) -> None:
        for watch in self._watches:
            watch.cancel()

    async def _watch(self, link: Link) -> None:
        state = self._journal.state
        workers = self._plan.by_host[link.index]
        claimed: set[str] | None = None

        def in_use() -> set[str | None]:
            return {each.device.uuid for each in workers if state.is_busy(each.number)}

        while state.tasks.may_start_more and link.index not in state.out:
            with self._trying_again_later(link):
                before = in_use()
                inventory = await take_inventory(link)
                found = {} if inventory.error else obstacles(inventory, self._env.run_id, before | in_use())
                wanted = {each.device.uuid or "" for each in workers} - inventory.claims.keys()
                if wanted != claimed:
                    lost_a_race = (await link.ask(p.Claim(sorted(wanted), False), p.Claimed)).conflicts
                    claimed = None if lost_a_race else wanted
                usable = {uuid for uuid in claimed or () if inventory.error or found.get(uuid) == ""}
                self._barred[link.index] = {each.number for each in workers if each.device.uuid not in usable}
                self._tell(link, found)
                if len(self._barred[link.index]) == len(workers) and not state.tasks.running:
                    self._owner.on_started()  # so that --detach does not wait for someone else's job
                self._pool.wake()
            await asyncio.sleep(_INTERVAL)

    @contextlib.contextmanager
    def _trying_again_later(self, link: Link) -> Iterator[None]:
        """If one bad look ended the watch, the host's GPUs would stay barred and the sweep would wait for ever."""
        try:
            with debuglog.suppress(HostError):
                yield
        except Exception as error:
            if not self._has_told_fault:
                self._has_told_fault = True
                problem = f"cannot tell which GPUs of {link.host.label} are free: {error!r}"
                self._env.say(
                    f"{problem}\n  The sweep keeps asking. --allow-busy-gpus does without.", "warning"
                )

    def _tell(self, link: Link, found: dict[str, str]) -> None:
        for worker in self._plan.by_host[link.index]:
            uuid = worker.device.uuid or ""
            if (why := found.get(uuid)) and uuid not in self._told and len(self._told) < _MOST_TOLD:
                self._told.add(uuid)
                remedy = "Tasks go there once it is free. --allow-busy-gpus would share it."
                self._env.say(f"GPU {worker.gpu} on {link.host.label} {why}\n  {remedy}", "")
