"""Following one attempt: noting each complete set that it saves, and judging what it leaves at its end."""

import hashlib
from collections.abc import Mapping, Sequence

from launcher import protocol as p
from launcher import wording
from launcher.transfer.share import completeness, writes
from launcher.transfer.share.completeness import Ending
from launcher.transfer.share.copying import Copier
from launcher.transfer.share.hosts import Say, ShareHost, on_each
from launcher.transfer.share.series import (
    FolderState,
    HostListing,
    OpenAttempt,
    SeriesRecord,
    Version,
    folder_key_of,
)


class Follower:
    """Changes the series' record, and leaves it to its caller to save that. It may raise HostFailures."""

    def __init__(self, series: SeriesRecord, copier: Copier, say: Say) -> None:
        self.busy: list[str] = []
        """The files that have kept a set from ever being complete."""
        self.has_heard_all = False
        """At the last look."""
        self._is_one_file = False
        self._series = series
        self._copier = copier
        self._say = say
        self._compared: dict[str, str] = {}
        """For each folder, the signature of the listing that was last compared with the record."""

    @property
    def _hosts(self) -> dict[str, ShareHost]:
        return {folder_key_of(host.label, host.folder): host for host in self._copier.hosts}

    async def begin(self, run: str, number: int) -> None:
        """Has the agents watch. The hosts' files must be as the copier has last listed them."""
        series = self._series
        listings = self._copier.listings

        async def watch(host: ShareHost) -> p.Activity:
            return await host.ask_agent(p.WatchShared(series.patterns, series.logs, number, _key(run, host)))

        await on_each([*self._hosts.values()], watch)
        self.busy = []
        for key, host in self._hosts.items():
            series.account_for(listings[host])
            self._compared[key] = listings[host].listed.signature
        series.attempt = OpenAttempt(run, number, {key: host.label for key, host in self._hosts.items()})

    async def adopt(self, run: str, number: int) -> None:
        """Follows an attempt that another launcher has begun. Without its record, the agents say what was there."""
        series = self._series
        hosts = [*self._hosts.values()]
        if (
            series.attempt
            and series.attempt.number == number
            and list(series.attempt.host_by_folder) == list(self._hosts)
        ):
            return
        answers = await on_each(hosts, lambda host: host.ask_agent(p.LookAtShared(wants_baseline=True)))
        unchanged: dict[str, Version] = {}
        deleted: set[str] = set()
        series.leave_attempt()
        await self._copier.look_at(series, hosts)
        for host, listing in zip(hosts, self._copier.listings_by_rank, strict=True):
            baseline = answers[host].baseline or {}
            series.folders[listing.folder_key] = FolderState(listing.listed.folder_id, baseline)
            deleted |= baseline.keys() - listing.entries.keys()
            for path, entry in listing.entries.items():
                if baseline.get(path) == entry["stamp"]:
                    unchanged.setdefault(path, Version.of(entry, run, None, listing.host))
        series.add_set(run, writes.apply(unchanged, {}, deleted), [])
        series.attempt = OpenAttempt(run, number, {key: host.label for key, host in self._hosts.items()})

    async def look(self) -> bool:
        """Asks the agents of a live attempt. Returns whether there is a new complete set."""
        series = self._series
        attempt = self._series.attempt
        assert attempt
        activities = await self._ask_agents(p.LookAtShared())
        self.has_heard_all = len(activities) == len(attempt.host_by_folder)
        restless = [each for each in activities.values() if each.is_restless and not self._is_one_file]
        if restless or self.has_heard_all:  # a silent host may be the one that never rests
            self.busy = sorted({path for each in restless for path in each.busy})
        for key, each in activities.items():
            if each.is_rested and each.rests == attempt.rests.get(key, 0) + 1 and self.has_heard_all:
                attempt.rests[key] = each.rests
        changed = [key for key, each in activities.items() if each.signature != self._compared.get(key)]
        is_at_rest = completeness.is_at_rest(attempt, activities)
        if not (
            changed and (is_at_rest or completeness.may_be_one_complete_file(series, attempt, activities))
        ):
            return False
        hosts = self._hosts
        await self._copier.look_at(series, [hosts[key] for key in changed])
        listings = [self._copier.listings[hosts[key]] for key in activities]
        if any(listing.listed.signature != activities[listing.folder_key].signature for listing in listings):
            return False  # the job has written again meanwhile
        written = writes.compare(series, attempt, listings)
        self._is_one_file = completeness.is_one_file(series, attempt, written, activities.values())
        if not (is_at_rest or self._is_one_file):
            return False
        self.busy = []
        self._compared |= {key: each.signature for key, each in activities.items()}
        attempt.rests |= {key: each.rests for key, each in activities.items()}
        return self._record(attempt, written, listings)

    async def note_failure(self) -> None:
        """Tells the agents that files which lie still from now on are not at rest."""
        await self._ask_agents(p.LookAtShared(is_ending=True))

    async def collect_endings(self) -> None:
        """Asks the agents, whose workers have been torn down, what they have seen."""
        assert self._series.attempt
        activities = await self._ask_agents(p.LookAtShared())
        self._series.attempt.endings |= {key: each for key, each in activities.items() if each.is_over}

    async def settle(self, was_watched: bool, awaits_other_hosts: bool = False) -> list[str]:
        """Judges what the open attempt has left in the copier's listings, and closes it unless that is in doubt.

        Returns the reasons for doubt. `was_watched` says that a launcher of that run has seen the attempt end.
        """
        series = self._series
        attempt = self._series.attempt
        if attempt is None:
            return []
        await self._read_left_endings(attempt)
        by_key = {
            listing.folder_key: listing
            for listing in self._copier.listings_by_rank
            if series.state_of(listing)
        }
        listings = [
            series.as_the_attempt_left(by_key[key]) for key in attempt.host_by_folder if key in by_key
        ]
        written = writes.compare(series, attempt, listings)
        ending = Ending.COMPLETE
        if not written.is_empty:
            ending = completeness.judge_ending(series, attempt, listings, written, was_watched)
        paths = wording.some([*written.saved, *written.removed], 3)
        if ending is Ending.IN_DOUBT:
            busy = sorted(
                {path for each in attempt.endings.values() if each.is_restless for path in each.busy}
            )
            why = ""
            if busy:
                why = f"; {wording.some(busy)} never stopped changing"
            return [f"run {attempt.run} has changed {paths} since its last complete set{why}"]
        if ending is Ending.COMPLETE:
            self._record(attempt, written, listings)
        if awaits_other_hosts and len(listings) < len(attempt.host_by_folder):
            return []
        if ending is Ending.CUT_OFF:
            sequel = "The next attempt or launch gets the complete set before it."
            if not any(each.is_file for each in series.newest.values()):
                sequel = (
                    "There is no complete set before it, so the next attempt or launch starts without one."
                )
            self._say(
                f"a save of run {attempt.run} was cut off, or was less than 2 s old: {paths}\n  {sequel}",
                "warning",
            )
        series.leave_attempt()
        for listing in listings:
            series.account_for(listing)
        if series.logs:  # one host's are now left out on all
            await self._copier.look_at(series, list(self._copier.listings))
        return []

    async def _read_left_endings(self, attempt: OpenAttempt) -> None:
        """Asks the hosts for the last word of agents that are gone."""

        async def read(host: ShareHost) -> None:
            async with self._copier.connections.to(host) as files:
                answer = await files.ask_anything(p.ReadActivity(_key(attempt.run, host)))
            if isinstance(answer, p.Activity) and answer.attempt == attempt.number:
                key = self._copier.listings[host].folder_key
                attempt.endings[key] = answer
                attempt.logs[key] = answer.logs
                if answer.logs:
                    await self._copier.look_at(self._series, [host])

        unknown = attempt.host_by_folder.keys() - attempt.endings.keys()
        await on_each(
            [host for host, listing in self._copier.listings.items() if listing.folder_key in unknown], read
        )

    def _record(self, attempt: OpenAttempt, written: writes.Writes, listings: Sequence[HostListing]) -> bool:
        if written.is_empty:
            return False
        self._series.add_set(attempt.run, written.versions, written.saved, len(attempt.host_by_folder))
        self._series.replaced.update(written.replaced)
        for listing in listings:
            self._series.account_for(listing)
        return True

    async def _ask_agents(self, request: p.LookAtShared) -> Mapping[str, p.Activity]:
        assert self._series.attempt
        number = self._series.attempt.number
        heard = [host for host in self._hosts.values() if host.is_heard]
        answers = await on_each(heard, lambda host: host.ask_agent(request), may_fail=True)
        activities = {
            folder_key_of(host.label, host.folder): each
            for host, each in answers.items()
            if each.attempt == number
        }
        self._series.attempt.logs |= {key: each.logs for key, each in activities.items()}
        return activities


def _key(run: str, host: ShareHost) -> str:
    """One machine may take part under two names."""
    return f"{run}.{hashlib.sha256(host.label.encode()).hexdigest()[:8]}"
