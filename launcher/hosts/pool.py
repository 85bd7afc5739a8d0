"""A run's hosts, for as long as the run lasts: their links, and one source of events from all of them."""

import asyncio
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from launcher import protocol as p
from launcher import wording
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.common.timing import RunningClock
from launcher.errors import LaunchError, Refused, Unreachable
from launcher.hosts.dialing import make_dialer
from launcher.hosts.guard import Guard
from launcher.hosts.host_state import ALIVE, HostState
from launcher.hosts.link import Link
from launcher.hosts.oneshot import Sighting
from launcher.hosts.start_output import StartOutput
from launcher.options.record import Options, for_looking
from launcher.planning.hosts import Host
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError

if TYPE_CHECKING:
    from launcher.hosts.syncing import SyncSender

T = TypeVar("T")
Say = Callable[[str, str], None]
"""Text, and a level: "", "warning" or "error"."""

_TICK = 0.25
_MOST_LOGINS_AT_ONCE = 128
_FIRST_PROGRESS_NOTE = 2.0
_WAIT_FOR_MORE_FAILURES = 3.0
_AGENTS_PER_EPOCH = 1 << 20


class Listener(Protocol):
    def on_frame(self, link: Link, frame: p.Frame) -> None: ...
    def on_sighting(self, link: Link, sighting: Sighting) -> None: ...


class HostPool:
    def __init__(
        self,
        run_id: str,
        options: Options,
        say: Say,
        clock: RunningClock | None = None,
        dialer_for: Callable[[Host, Options], Dialer] = make_dialer,
        guard: Guard | None = None,
    ) -> None:
        """The last three are for a simulation to replace."""
        self.run_id = run_id
        self.options = options
        self.say = say
        self.clock = clock or RunningClock()
        self.began = self.clock.real()
        self.started = time.time()
        """When the run was launched, as run.json has it."""
        self.links: list[Link] = []
        """One for each place in the plan."""
        self.listener: Listener | None = None
        self.when_superseded: Callable[[str], None] = lambda _: None
        self.when_short: Callable[[str, str], None] = lambda _resource, _text: None
        self.when_signalled: Callable[[int], None] = lambda _: None
        self.epoch = 0
        """Of two launchers, agents obey the one with the higher epoch."""
        self.token = os.urandom(16).hex()
        self.key = os.urandom(16).hex()
        self.sync_sender: SyncSender | None = None
        self.faulty_gpus: dict[str, p.Trouble] = {}
        """By UUID, those that later plans leave out."""
        self.has_reached_a_host = asyncio.Event()
        self.dialer_for = dialer_for
        self._guard = guard or Guard()
        self._is_unguarded = False
        self._every_link: list[Link] = []
        self._agent_numbers = itertools.count()
        self._logins = asyncio.Semaphore(_MOST_LOGINS_AT_ONCE)
        self._start_output = StartOutput(lambda text, level: self.say(text, level))
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    @property
    def elapsed(self) -> float:
        """Real seconds since the run began."""
        return self.clock.real() - self.began

    @property
    def hears_nobody(self) -> bool:
        """Whether the fault may well be this machine's own connection."""
        return all(link.state in (HostState.SILENT, HostState.LOST) for link in self.links)

    async def changed(self) -> None:
        """Waits until a host has reported something or changed its state, or the clock has ticked."""
        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def connect(self, hosts: Sequence[Host]) -> None:
        self.links = [self.new_link(index, host, len(hosts) > 1) for index, host in enumerate(hosts)]
        await self.pack()
        await self.open(self.links)

    def scouts(self) -> "HostPool":
        """A pool for agents of the same run that only look at GPUs and hold them."""
        scouts = HostPool(self.run_id, for_looking(self.options), self.say, self.clock, self.dialer_for)
        scouts.epoch, scouts._agent_numbers = self.epoch, self._agent_numbers
        return scouts

    def arrange(self, links: list[Link]) -> None:
        """Makes these the places of the plan, in this order."""
        self.links = links
        for index, link in enumerate(links):
            link.index = index

    async def pack(self) -> None:
        """Reads the working folder, for --sync."""
        if not self.options.sync:
            return
        from launcher.hosts.syncing import SyncSender, select_files  # few launches need it

        if fixed := [link.host.label for link in self.links if "workdir" in link.host.settings]:
            remedy = "Drop workdir=. To choose where the copies are kept, use --sync-dir."
            raise Refused(f"--sync runs in a copy of this folder, but {fixed[0]} has workdir=\n  {remedy}")
        selection = await in_thread(lambda: select_files(self.options))
        self.say(selection.describe(), "")
        self.sync_sender = await in_thread(
            lambda: SyncSender(selection, self.options, self.run_id, self.started)
        )

    async def open_link(self, link: Link) -> None:
        if self.sync_sender is None:
            return await link.open(link.request.lease)
        async with self.sync_sender.deliver(link.dialer) as lease:
            await link.open(lease)

    def new_link(
        self, index: int, host: Host, has_peers: bool, agent: int | None = None, lease: str = ""
    ) -> Link:
        """A link for this place in the plan: to a new agent, unless the number of one is given."""
        command = self.options.command
        request = p.Open(
            version=p.VERSION,
            run_id=self.run_id,
            agent=self.epoch * _AGENTS_PER_EPOCH + next(self._agent_numbers) if agent is None else agent,
            epoch=self.epoch,
            key=self.key,
            launcher_host=os.uname().nodename,
            token=self.token if has_peers else "",
            peer_timeout=self.options.peer_timeout,
            launcher_timeout=self.options.launcher_timeout,
            grace=self.options.grace,
            env=dict(self.options.env),
            target=[command.kind, command.target] if command else [],
            address=host.settings.get("address"),
            ends_on_close=not self.options.survive,
            is_wrapped=bool(self.options.access.wrap),
            verbose=self.options.verbose,
            lease=lease,
        )
        dialer = self.dialer_for(host, self.options)
        dialer.show_output = lambda lines: self._start_output.add(host.label, lines)
        link = Link(dialer, index, request, self.clock, self)
        self._every_link.append(link)
        if self._timer is None:
            self._tick()
        return link

    async def open(self, links: Sequence[Link]) -> None:
        """Starts an agent for each link, or raises one error for all the hosts that fail."""
        has_failed = asyncio.Event()
        waiting: dict[Link, asyncio.Task[None]] = {}
        given_up: set[Link] = set()

        async def log_in(link: Link) -> None:
            async with self._logins:
                await self.open_link(link)
            if problems := link.hello.problems:
                raise HostError(
                    "\n".join(what for what, _ in problems), " ".join(r for _, r in problems), reached=True
                )

        async def open_one(link: Link) -> None:
            waiting[link] = asyncio.create_task(log_in(link))
            try:
                await waiting[link]
            except HostError:
                has_failed.set()
                raise
            except asyncio.CancelledError:
                if link not in given_up:
                    raise
            finally:
                del waiting[link]

        async def give_up_slow_starts() -> None:
            """One host's failure must not wait for minutes to be told, until another's container is up."""
            await has_failed.wait()
            while True:
                await asyncio.sleep(_WAIT_FOR_MORE_FAILURES)
                for link in waiting.keys() - given_up:
                    if link.dialer.awaited:
                        given_up.add(link)
                        waiting[link].cancel()

        async def show_progress() -> None:
            pause = _FIRST_PROGRESS_NOTE
            while True:
                await asyncio.sleep(pause)
                pause = min(pause * 2.5, 60)
                self.say(self._progress_note(list(waiting), len(links)), "")

        self._start_output.forget()
        watches = [asyncio.create_task(each) for each in (show_progress(), give_up_slow_starts())]
        try:
            if self.sync_sender:
                await in_thread(self.sync_sender.refresh)
            await self.on_each(open_one, links)
        finally:
            for watch in watches:
                watch.cancel()
            self._start_output.show()
            for text, level in self.sync_sender.take_news() if self.sync_sender else ():
                self.say(text, level)

    def _progress_note(self, waiting: list[Link], total: int) -> str:
        doing = "connecting or copying" if self.sync_sender else "connecting"
        hosts = wording.some([link.host.label for link in waiting])
        note = f"still {doing} to {hosts} ({total - len(waiting)} of {total} ready)"
        if awaited := sorted({link.dialer.awaited for link in waiting} - {""}):
            note += f": waiting for {' and '.join(awaited)}"
        return note

    async def on_each(
        self, action: Callable[[Link], Awaitable[T]], links: Sequence[Link] | None = None
    ) -> list[T]:
        links = self.links if links is None else links
        results = await asyncio.gather(*map(action, links), return_exceptions=True)
        failures = [
            (link.host, r) for link, r in zip(links, results, strict=True) if isinstance(r, HostError)
        ]
        if failures:
            raise hosts_error(failures)
        values = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            values.append(result)
        return values

    async def close(self, timeout: float = 3.0) -> None:
        """Dismisses every agent that can be reached, those that were replaced too."""
        try:
            await asyncio.gather(*(link.close(timeout) for link in self._every_link))
        finally:
            self._guard.release()
            if self._timer:
                self._timer.cancel()
            if self.sync_sender:
                self.sync_sender.close()

    def let_go(self) -> None:
        """Leaves the hosts to another launcher. Agents that have no workers yet leave by themselves."""
        for link in self._every_link:
            link.let_go()

    # What the links report.

    def on_dialled(self) -> None:
        self.has_reached_a_host.set()

    def on_hello(self, link: Link) -> None:
        if self.options.survive or link.dialer.is_local or link.dialer.via == "slurm" or self._is_unguarded:
            return
        try:
            self._guard.watch_over(link.dialer, link.hello.python, link.address)
        except OSError as error:
            self._is_unguarded = True
            self.say(
                f"if the launcher is killed, remote workers will go on until `launch stop`: {error}",
                "warning",
            )

    def on_sighting(self, link: Link, sighting: Sighting) -> None:
        if self.listener:
            self.listener.on_sighting(link, sighting)

    def on_frame(self, link: Link, frame: p.Frame) -> None:
        if isinstance(frame.message, p.Note):
            self.say(f"{link.host.label}: {frame.message.text}", "warning")
        elif isinstance(frame.message, p.Shortage):
            self.say(text := f"{link.host.label}: {frame.message.text}", "warning")
            self.when_short(frame.message.resource, text)
        elif isinstance(frame.message, p.Signalled):
            self.when_signalled(frame.message.signum)
        elif isinstance(frame.message, p.Debug):
            debuglog.debug(f"{link.host.label}: {frame.message.text}")
        elif self.listener and not isinstance(frame.message, p.Ack):
            self.listener.on_frame(link, frame)

    def on_state(self, link: Link) -> None:
        self.wake()

    def on_superseded(self, launcher_host: str) -> None:
        self.when_superseded(launcher_host)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self.clock.now()
        self._every_link = [link for link in self._every_link if link.state is not HostState.CLOSED]
        for link in self._every_link:
            if link.state in ALIVE:
                link.check()
        self.wake()


def hosts_error(failures: Sequence[tuple[Host, HostError]], what: str = "cannot take part") -> LaunchError:
    """Hosts with the same trouble share an entry."""
    alike: dict[tuple[str, str], list[tuple[Host, HostError]]] = {}
    for host, error in failures:
        key = error.problem.replace(host.name, ""), error.remedy.replace(host.name, "")
        alike.setdefault(key, []).append((host, error))
    lines = [f"{wording.count(len(failures), 'host')} {what}"]
    for group in alike.values():
        names, error = wording.some([host.label for host, _ in group], 32), group[0][1]
        lines.append(f"  {names}: " + "\n      ".join(error.problem.splitlines()))
        lines.append(f"    {error.remedy}")
    kind = Refused if all(error.reached for _, error in failures) else Unreachable
    return kind("\n".join(lines))
