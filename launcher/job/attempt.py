"""One attempt: from starting the workers to knowing that they are gone."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from launcher import wording
from launcher.common import protocol as p
from launcher.common.timing import KILL_WAIT, hearing_window, silence_limit
from launcher.job import errands
from launcher.job.fleet import Fleet
from launcher.job.inspection import Inspector
from launcher.job.link import Link
from launcher.output.relay import Relay
from launcher.plan.model import Plan
from launcher.plan.network import Route
from launcher.record.recorder import Recorder
from launcher.transport.stream import HostError
from launcher.watch import hosts
from launcher.watch.events import Began, Event, Examined, HostLost, Interrupted, Stopping, Unchecked
from launcher.watch.failure import EVIDENCE_WAIT, failures, is_worth_waiting, missing_module
from launcher.watch.findings import announcement
from launcher.watch.ledger import Ledger
from launcher.watch.watchdog import Watchdog

_TICK = 0.25
_SHORTEST_STEP = 0.005


class Attempt:
    def __init__(self, number: int, fleet: Fleet, plan: Plan, relay: Relay, recorder: Recorder) -> None:
        self._fleet = fleet
        self._options = options = fleet.options
        self._relay = relay
        self._recorder = recorder
        began = Began(number, options.stall_warning, options.stall_timeout, options.independent)
        event = Event(fleet.clock.now(), None, began)
        recorder.event(event.to_json())
        self.ledger = Ledger(plan, event)
        self.lost: set[Link] = set()
        """Hosts that are not waited for."""
        self.watchdog = Watchdog(self.ledger)
        self._inspector = Inspector()
        self._wake = asyncio.Event()
        self._ending: set[Link] = set()
        self._drained: set[Link] = set()
        self._missed: set[Link] = set()
        self._sweeps_from_outside: dict[Link, asyncio.Task[None]] = {}
        self._hurried: float | None = None
        self._interrupts = 0

    async def run(self, orders: Sequence[p.Start], routes: Sequence[Route]) -> None:
        links = self._fleet.links
        self._fleet.listener = self._on_message
        token = os.urandom(16).hex()
        for link, order in zip(links, orders, strict=True):
            peers = [
                (n, routes[n].address, links[n].hello.port) for n in hosts.neighbours(link.index, len(links))
            ]
            link.peers = []
            link.send(p.JoinMesh(token, peers))
            link.send(order)
        try:
            while not self._is_decided():
                await self._step()
                await self._watch_workers()
            await self._gather_evidence()
            await self._tear_down()
        finally:
            for sweep in self._sweeps_from_outside.values():
                sweep.cancel()
            self._relay.finish()

    def interrupt(self, signum: int, hurry: bool) -> None:
        self._note(None, Interrupted(signum))
        self._interrupts += 1
        if hurry:
            self._hurried = self._fleet.clock.now()
            self._fleet.say("killing the workers now", "")
        elif self.ledger.stopping is None:
            again = f"Ctrl-C again skips the {self._options.grace:g} s of grace"
            self._fleet.say(f"{wording.signal_name(signum)}: stopping the workers ({again})", "")
        if self.ledger.stopping is not None:
            self._send_stop(finished=False)

    def forward(self, signum: int) -> None:
        for link in self._fleet.links:
            link.send(p.Forward(signum))

    async def look(self, activity: bool = True, module: str = "") -> Examined:
        return await self._inspector.look(self._fleet.links, activity, module)

    async def _watch_workers(self) -> None:
        if not self._is_decided():
            self._announce(self.watchdog.tick(self._fleet.clock.now()))
            if self.watchdog.wants_a_look(self._fleet.clock.now()):
                seen = await self.look()
                if not self._is_decided():
                    self._announce(self.watchdog.examine(self._fleet.clock.now(), seen))

    def _announce(self, findings: list[p.Message]) -> None:
        for finding in findings:
            self._note(None, finding)
            if said := announcement(finding, self.ledger.plan):
                self._fleet.say(*said)

    async def _gather_evidence(self) -> None:
        """Whatever the ranks can tell about a failure, they can tell only until they are stopped."""
        ledger = self.ledger
        if not ledger.causes:
            return self._announce(self.watchdog.end_episode(self._fleet.clock.now()))
        if not isinstance(ledger.causes[0].what, p.Exited | p.Raised):
            return
        found = failures(ledger)
        self._note(None, await self.look(found[0].is_consequence, missing_module(found)))
        told = False
        while not (self.lost or self._interrupts) and is_worth_waiting(
            ledger, self._fleet.clock.now(), self._options.grace
        ):
            if not told and self._fleet.clock.now() > ledger.causes[0].time + EVIDENCE_WAIT + 1:
                told = True
                self._fleet.say(
                    f"rank {found[0].rank} raised an exception, and has the grace to exit by itself", ""
                )
            await self._step()

    def _is_decided(self) -> bool:
        given_up = any(not self.ledger.has_finished(link.index) for link in self._ending & self._drained)
        return bool(self.ledger.causes) or self.ledger.all_exited or given_up

    async def _step(self) -> None:
        timer = asyncio.get_running_loop().call_later(_TICK, self._wake.set)
        await self._wake.wait()
        timer.cancel()
        await asyncio.sleep(
            _SHORTEST_STEP * (len(self._fleet.links) > 8)
        )  # a burst of events shares one step
        self._wake.clear()
        self._relay.tick(self._fleet.clock.now())
        self._watch_hosts()

    def _on_message(self, link: Link, message: p.Message, payload: bytes) -> None:
        if isinstance(message, p.Output):
            self._relay.feed(message.rank, message.stream, payload)
        elif isinstance(message, p.Drained):
            self._drained.add(link)
            self._wake.set()
        elif isinstance(message, p.Beat):
            self.ledger.hear(self._fleet.clock.now(), message.ranks)
        elif isinstance(message, p.Inspected):
            self._inspector.take(link, message)
        else:
            if isinstance(message, p.Ending):
                self._ending.add(link)
            self._note(link, message)

    def _note(self, link: Link | None, what: p.Message) -> None:
        event = Event(self._fleet.clock.now(), link.index if link else None, what)
        self._recorder.event(event.to_json())
        self.ledger.apply(event)
        self._wake.set()

    def _watch_hosts(self) -> None:
        links, timeout = self._fleet.links, self._options.peer_timeout
        awaited = [
            link for link in links if link not in self.lost and link not in self._ending & self._drained
        ]
        unheard = set(hosts.lost_hosts([hosts.Hearing(link.silence, link.peers) for link in links], timeout))
        for link in awaited:
            link.keep_connected()
            if link.gone:
                self._lose(link, "its agent was killed, crashed or froze")
                self._sweeps_from_outside[link] = asyncio.create_task(self._sweep_from_outside(link))
            elif link.index in unheard:
                self._lose(link, f"neither the launcher nor its peers have heard it for {timeout:g} s")
            elif link.silence > self._options.launcher_timeout + silence_limit(timeout):
                self._lose(link, "it has been silent for longer than --launcher-timeout")
        self._report_silence([link for link in awaited if link not in self.lost])

    def _lose(self, link: Link, reason: str) -> None:
        self.lost.add(link)
        self._note(link, HostLost(reason))

    def _report_silence(self, links: list[Link]) -> None:
        timeout = self._options.peer_timeout
        if back := [link for link in links if link in self._missed and link.silence < 1]:
            self._missed.difference_update(back)
            self._fleet.say(f"hearing {wording.some([link.host.label for link in back])} again", "")
        silent = [
            link for link in links if link.silence >= silence_limit(timeout) and link not in self._missed
        ]
        # Hosts fall silent up to a beat apart, and those that a peer will call lost need no warning first.
        if (
            any(link.silence >= silence_limit(timeout) + 0.75 for link in silent)
            and self.ledger.stopping is None
        ):
            self._missed.update(silent)
            if len(self._missed) == len(self._fleet.links):
                text = f"no host has been heard for {timeout:g} s. The fault may be this machine's connection"
            else:
                names = wording.some([link.host.label for link in silent])
                text = f"{names} has not been heard for {timeout:g} s, but no peer has lost it"
            self._fleet.say(f"{text}; the job is left running, and the launcher keeps trying", "warning")

    async def _sweep_from_outside(self, link: Link) -> None:
        """With its agent gone, a host is swept from outside, which also covers the death of its keeper."""
        with contextlib.suppress(HostError):
            request = p.Cleanup(
                self._fleet.run_id, False, 0 if self._hurried else self._options.grace, link.index
            )
            found = (await errands.clean(link.dialer, request, link.hello.python)).processes
            forced = [each for each in found if each["state"] == "ended" and each["reason"]]
            self._note(link, p.Swept(forced, [], [each for each in found if each["state"] == "survived"]))
        self._wake.set()

    def _send_stop(self, finished: bool) -> None:
        for link in self._fleet.links:
            link.send(p.Stop(0 if self._hurried else self._options.grace, finished))

    async def _tear_down(self) -> None:
        self._note(None, Stopping())
        self._send_stop(finished=not self.ledger.causes and self.ledger.all_exited)
        while any(map(self._is_awaited, self._fleet.links)):
            await self._step()
        for link in self._fleet.links:
            if link.index not in self.ledger.sweeps:
                self._note(link, Unchecked())

    def _is_awaited(self, link: Link) -> bool:
        assert self.ledger.stopping is not None
        now, timeout = self._fleet.clock.now(), self._options.peer_timeout
        if self._hurried and now > self._hurried + KILL_WAIT + 2:
            return False
        if link in self._sweeps_from_outside:
            return not self._sweeps_from_outside[link].done()
        if link in self.lost or link in self._drained:
            return False
        # A host that is out of earshot gets the usual time to come back, unless the user is waiting.
        patience = hearing_window(timeout) if self._interrupts else silence_limit(timeout)
        if min(link.silence, now - self.ledger.stopping) > patience:
            return False
        sweep_is_overdue = now > self.ledger.stopping + self._options.grace + 2 * KILL_WAIT + silence_limit(
            timeout
        )
        return link.index in self.ledger.sweeps or not sweep_is_overdue
