"""Asking every host at once what its workers are doing."""

import asyncio
from collections.abc import Mapping, Sequence

from launcher import protocol as p
from launcher.diagnosis.events import Examined
from launcher.hosts.link import Link
from launcher.hosts.pyspy import SpySender

FULL_LOOK = p.Inspect(activity=True, operations=True, module="")
_TRAVEL_TIME = 0.3
_DEADLINE_PER_HOST = 0.005
_SILENT = 3.0
# The watchdog's looks hold up the launcher's other decisions, and those of `launch stacks` do not.
_WATCHDOG_WAITS_FOR_SPY = 3.0
_USER_WAITS_FOR_SPY = 6.0


class Inspector:
    """Sends one `Inspect` to all hosts, and gathers the answers that come in time."""

    def __init__(self) -> None:
        self._spy = SpySender()

    async def look(self, links: Sequence[Link], request: p.Inspect) -> Examined:
        """Hosts that do not answer in time are left out. If some need py-spy, they get it, and all are asked again."""
        answers = await self._ask(links, request)
        # A look without `activity` is for a failure whose cause is known, and the teardown waits for it.
        wanting = [link for link, each in answers.items() if each.wants_spy and request.activity]
        if request.detail:
            patience = _USER_WAITS_FOR_SPY
        else:
            patience = _WATCHDOG_WAITS_FOR_SPY
        if wanting and await self._spy.send(wanting, patience):
            answers |= await self._ask(links, request)
        return combined({link.index: each for link, each in answers.items()})

    async def _ask(self, links: Sequence[Link], request: p.Inspect) -> dict[Link, p.Inspected]:
        if request.activity:  # finding it takes 50 ms, for which a restart would wait
            await self._spy.prepare()
        heard = [link for link in links if link.connected and link.silence < _SILENT]
        timeout = request.seconds + _TRAVEL_TIME + _DEADLINE_PER_HOST * len(heard)
        asked = {
            link: link.submit(request._replace(spy=self._spy.name_for(link)), timeout=timeout)
            for link in heard
        }
        if asked:
            await asyncio.wait(asked.values(), timeout=timeout)
        answers = {link: each.result() for link, each in asked.items() if each.done()}
        return {link: each for link, each in answers.items() if isinstance(each, p.Inspected)}


def combined(answers: Mapping[int, p.Inspected]) -> Examined:
    """One look, from each host's answer."""
    return Examined(
        snapshots=[snapshot for each in answers.values() for snapshot in each.snapshots],
        gpus=[gpu for each in answers.values() for gpu in each.gpus],
        have_module=[host for host, each in answers.items() if each.has_module],
        clues=[(host, each.clues) for host, each in answers.items() if each.clues],
    )
