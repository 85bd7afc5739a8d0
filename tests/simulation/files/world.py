"""One working folder with its hosts and runs, and the promises that must hold after every step."""

import asyncio
import contextlib
import itertools
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from launcher import protocol as p
from launcher.common import runtime
from launcher.errors import Refused
from launcher.transfer.destination import Destination
from launcher.transfer.fetched import FetchedFiles
from launcher.transfer.fetching import STORE, Fetch, knows_the_newest, plan_fetch
from launcher.transfer.host.pruning import prune
from launcher.transfer.host.save_tracker import Exit
from launcher.transfer.mover import Files, LocalConnection, local_files
from launcher.transfer.selection import select
from launcher.transfer.share.sharing import Sharing
from launcher.transfer.share.store import Store
from launcher.transfer.share.succession import Launch, Relative, synced_among
from launcher.transfer.snapshot import Snapshot

from .hosts import Agent, Machine, tree_of

TALLY = Counter()
"""How often each kind of outcome was met, so that a test can tell that the sequences reach them."""


class Run:
    def __init__(self, number, store):
        self.id, self.started, self.store = f"{number:010x}", float(number), store
        self.agents = []
        self.folders = {}
        self.attempt = -1
        self.sets = []
        """The complete sets of its series, as paths and texts, the newest last."""
        self.lineage = set()
        """The saves, edits and choices that its newest set descends from."""
        self.is_live = self.has_launcher = True
        self.has_unheard_save = self.is_in_doubt = self.has_unseen_end = False
        self.snapshot = self.sharing = None


class World:
    def __init__(self, layout, syncs, shares_a_disk, skews):
        self.layout, self.syncs = layout, syncs
        self.top = "ckpt" if layout == "one file" else "out"
        self.root = Path(tempfile.mkdtemp(prefix="files-", dir="/dev/shm"))
        self.work = self.root / "work"
        self.machines = [
            Machine(
                f"node{n}",
                self.root / ("disk" if shares_a_disk else f"disk{n}"),
                0 if shares_a_disk else skew,
            )
            for n, skew in enumerate(skews)
        ]
        for folder in (self.work, self.root / "rt", *(each.disk / "job" for each in self.machines)):
            folder.mkdir(parents=True, exist_ok=True)
        (self.work / "code").write_text("code 0")
        self.runs = []
        self.now = 0.0
        self.replaced = set()
        """The texts that a job has overwritten or deleted in a complete save."""
        self.edits = {}
        """What the user has put into the working folder since the last launch."""
        self._numbers = itertools.count(1)
        self._loop = asyncio.new_event_loop()
        self._patch = mock.patch.object(runtime, "runtime_dir", lambda: str(self.root / "rt"))
        self._patch.start()

    def close(self):
        for run in self.runs:
            self._close(run)
        self._patch.stop()
        self._loop.close()
        shutil.rmtree(self.root)

    @property
    def live(self):
        return [run for run in self.runs if run.is_live]

    @property
    def heads(self):
        heads = []
        for run in reversed(self.runs):
            if not any(run.lineage <= head.lineage for head in heads):
                heads = [head for head in heads if not head.lineage < run.lineage] + [run]
        return heads

    # What the user does.

    def launch(self, machines, pick):
        """If the launch is refused, it is repeated with the offered choice that has this number."""
        heads, edits = self.heads, self.edits
        newest = (heads[0].sets[-1] if heads else {}) | edits
        try:
            run = self._start(machines, None)
        except Refused as refusal:
            is_justified = (
                len(heads) > 1 or heads[0].is_in_doubt or not self._can_be_had(newest, machines, None)
            )
            assert is_justified or any(each.has_unseen_end for each in self.runs), refusal
            offers = re.findall(r"--share-from (\S+)", str(refusal))
            TALLY["refused"] += 1
            return self._launch_with(machines, offers[pick % len(offers)])
        assert len(heads) <= 1, "runs have overlapped, and nobody was asked"
        assert not (heads and heads[0].is_in_doubt), "a complete set may have been passed over"
        assert self._shared_state(run) == newest, (self._shared_state(run), newest)
        run.sets = [newest] if edits or not heads else heads[0].sets[-2:]
        run.lineage = set(heads[0].lineage) if heads else set()
        if edits or not heads:
            run.lineage.add(next(self._numbers))
        TALLY["went on" if newest else "started afresh"] += 1

    def edit_code(self):
        (self.work / "code").write_text(f"code {next(self._numbers)}")

    def edit_checkpoint(self):
        name = {"one file": "ckpt", "shards": "out/shard0", "steps": "out/notes"}[self.layout]
        self.edits[name] = f"edit {next(self._numbers):04}"
        (self.work / name).parent.mkdir(exist_ok=True)
        (self.work / name).write_text(self.edits[name])

    def fetch(self, run, into_work):
        """What arrives must be the run's own, and its shared files one complete set."""
        target = self.work if into_work else Path(tempfile.mkdtemp(dir=self.root))
        fetch = Fetch(Destination(str(target), overwrite=False), lambda *_: None)
        with self._harming_nothing():
            self._wait(self._fetch(run, fetch))
        FetchedFiles(str(self.root)).add(
            [str(target / name) for name in fetch.fetched], run.started + (0 if run.is_live else 0.001)
        )
        got = {name: text for name, text in tree_of(target).items() if name in fetch.fetched}
        assert "code" not in got
        shared = {name: text for name, text in got.items() if name.startswith(self.top)}
        assert all(text.startswith(run.id) for name, text in got.items() if name not in shared), got
        if run.has_launcher:
            assert any(shared.items() <= complete_set.items() for complete_set in run.sets), (
                shared,
                run.sets,
            )
        TALLY["fetched"] += bool(shared)
        if not into_work:
            shutil.rmtree(target)

    def prune(self, machine):
        request = p.PruneCopies(str(machine.disk / "copies"), 0, False, False, [run.id for run in self.live])
        with self._harming_nothing():
            TALLY["pruned"] += len(prune(request).removed)

    # What a job does.

    def save(self, run, by_rename, is_copied):
        self._write_save(run, by_rename)
        self._pass_time(run, 2.5)
        run.has_unheard_save = not run.has_launcher
        if run.has_launcher and is_copied:
            with self._harming_nothing():
                assert self._wait(run.sharing.keep())
            files = {text for text in run.sets[-1].values() if not text.startswith("->")}
            assert files <= set(tree_of(run.store.path).values())

    def crash(self, run, written, is_half_written, by_rename):
        """A kill in the middle of a save, after this many of its files."""
        files = self._next_save(run)[0]
        for agent, name, text in files[: written % len(files)]:
            agent.write(name, text, by_rename)
            self._pass_time(run, 0.1)
        victim, name, text = files[written % len(files)]
        if is_half_written and not by_rename:
            victim.write(name, text[:6] + f"!{next(self._numbers)}", False)
            with (victim.path / name).open("a"):
                self._pass_time(run, 3)
        victim.look(Exit.KILLED)
        is_cut = written % len(files) or (is_half_written and not by_rename)
        run.is_in_doubt = bool(is_cut and run.has_unheard_save and self.layout != "one file")
        if is_cut and run.has_unheard_save and self.layout == "one file":
            del run.sets[run.heard :]  # the job has overwritten what no launcher could copy
        self._end_attempt(run, [victim])
        TALLY["cut off"] += bool(is_cut)

    def stop(self, run, saves_in_grace):
        for agent in run.agents:
            agent.ask_to_stop()
        if saves_in_grace:
            self._write_save(run, by_rename=False)
        for agent in run.agents:
            agent.look(Exit.ORDERLY if saves_in_grace else Exit.KILLED)
        self._judge(run, was_stopped=True)
        self.end(run)

    def finish(self, run):
        self._write_save(run, by_rename=False)
        for agent in run.agents:
            agent.write("result", f"{run.id} result on {agent.label}", False)
            agent.look(Exit.ORDERLY)
        self._judge(run, was_stopped=False)
        self.end(run)

    def lose_launcher(self, run):
        self._close(run)
        run.has_launcher, run.has_unseen_end, run.heard = False, True, len(run.sets)

    def lose_host(self, run, agent):
        agent.machine.is_up = False
        run.has_unseen_end |= len(run.agents) == 1
        self._end_attempt(run, [])

    def restart(self, run, machines):
        """The job gets the newest complete set that the hosts which are left, or the launcher, still have."""
        agents = {agent.machine: agent for agent in run.agents}
        with self._harming_nothing(run):
            run.agents = [agents.get(each) or self._open(run, each, is_late=True) for each in machines]
            available = [
                complete_set for complete_set in run.sets if self._can_be_had(complete_set, machines, run)
            ]
            run.attempt += 1
            try:
                self._wait(run.sharing.prepare(run.agents, run.attempt))
            except Refused:
                assert not available
                return self.end(run)
        state = self._shared_state(run)
        if state != run.sets[-1]:
            assert run.sets[-1] not in available and state in available, (state, run.sets)
            del run.sets[len(run.sets) - run.sets[::-1].index(state) :]
            run.lineage.add(next(self._numbers))
            TALLY["fell back"] += 1
        TALLY["restarted"] += 1

    def end(self, run):
        self._close(run)
        run.is_live = False
        for agent in run.agents:
            agent.has_left = True

    # The rest.

    def _start(self, machines, choice):
        number = next(self._numbers)
        run = Run(number, Store(str(self.root / "runs" / str(number))))
        relatives = []
        for each in self.runs:
            store = Store(each.store.path)
            series = store.load()
            relatives.append(
                Relative(
                    each.id,
                    None,
                    "",
                    store.path,
                    store.blobs,
                    series,
                    each.is_live,
                    each.is_live and each.has_launcher,
                    False,
                )
            )
        if self.syncs:
            run.snapshot = Snapshot(select(str(self.work), [], []), FetchedFiles(str(self.root)))
        synced = synced_among(run.snapshot.entries, [self.top]) if self.syncs else None
        launch = Launch(run.id, "work", [self.top], choice, relatives, synced)
        run.sharing, run.attempt = Sharing(launch, run.store, None, lambda *_: None), 0
        with self._harming_nothing():
            try:
                run.agents = [self._open(run, each, is_late=False) for each in machines]
                self._wait(run.sharing.prepare(run.agents, 0))
            except Refused:
                self._close(run)
                raise
        for each in self.runs:  # the new run has settled what they left, or was told to pass it over
            each.has_unseen_end &= each.is_live
        self.runs.append(run)
        self.edits = {}
        return run

    def _launch_with(self, machines, choice):
        earlier = list(self.runs)
        run = self._start(machines, choice)
        state = self._shared_state(run)
        if choice == "none":
            assert not state
        elif ":" in choice:
            assert any(state in each.sets for each in earlier), (choice, state)
        run.sets, run.lineage = [state], {next(self._numbers)}.union(*(each.lineage for each in earlier))

    def _open(self, run, machine, is_late):
        folder = self._wait(self._sync(run, machine, is_late)) if self.syncs else str(machine.disk / "job")
        assert run.folders.setdefault(machine.disk, folder) == folder, "the run has changed its folder"
        assert all(folder not in other.folders.values() for other in self.live if other is not run)
        return Agent(machine, folder, lambda: self.now)

    async def _sync(self, run, machine, is_late):
        connection, snapshot = LocalConnection(), run.snapshot
        files, live = Files(connection), [each.id for each in self.live]
        request = p.Sync(
            str(machine.disk / "copies"),
            snapshot.name,
            snapshot.entries,
            run.id,
            run.started,
            snapshot.id,
            [self.top],
            live,
            is_late,
        )
        try:
            await snapshot.send(files, (await files.ask(request, p.Wanted)).entries)
            return (await files.ask(p.Commit(), p.Synced)).folder
        finally:
            await connection.close()

    async def _fetch(self, run, fetch):
        agents = {agent.label: agent for agent in run.agents if agent.machine.is_up and agent.path.exists()}
        results = {}
        for label, agent in agents.items():
            async with agent.open_files() as files:
                results[label] = await files.ask(p.ListResults([], run.id, 0, None), p.Results)
        store, is_complete = Store(run.store.path), len(agents) == len(run.agents)
        series = store.load()
        if is_complete and not knows_the_newest(series, has_launcher=run.is_live and run.has_launcher):
            series = None
        for source, wanted in plan_fetch(run.id, [], results, series, store, is_complete).sources.items():
            async with local_files(store.path) if source == STORE else agents[source].open_files() as files:
                assert await fetch.take(source, wanted, files), fetch.problems

    def _next_save(self, run):
        """Each file with its writer and its text, the links, and the folders that rank 0 then removes."""
        step = next(self._numbers)
        folder = {"one file": "", "shards": "out/", "steps": f"out/step-{step}/"}[self.layout]
        names = (
            ["ckpt"]
            if self.layout == "one file"
            else [f"{folder}shard{rank}" for rank in range(len(run.agents))]
        )
        files = [
            (agent, name, f"saved {step:04} by rank {rank}")
            for rank, (agent, name) in enumerate(zip(run.agents, names, strict=False))
        ]
        if self.layout != "steps":
            return files, {}, []
        older = sorted(
            {name.split("/")[1] for name in run.sets[-1] if "step-" in name}, key=lambda each: int(each[5:])
        )
        return files, {"out/latest": f"step-{step}"}, [f"out/{name}" for name in older[:-1]]

    def _write_save(self, run, by_rename):
        files, links, removed = self._next_save(run)
        complete_set = {
            name: text for name, text in run.sets[-1].items() if name.rpartition("/")[0] not in removed
        }
        for agent, name, text in files:
            agent.write(name, text, by_rename)
            complete_set[name] = text
        for name, target in links.items():
            run.agents[0].link(name, target)
            complete_set[name] = f"-> {target}"
        for name in removed:
            # A folder that comes and goes while no launcher listens would leave the other hosts' shards in the set.
            for agent in run.agents[:1] if run.has_launcher else run.agents:
                agent.remove(name)
        self.replaced |= set(run.sets[-1].values()) - set(complete_set.values())
        run.sets.append(complete_set)
        run.lineage.add(next(self._numbers))

    def _pass_time(self, run, seconds):
        for elapsed in (0, seconds):
            self.now += elapsed
            for agent in run.agents:
                agent.look()
            if run.has_launcher:
                with self._harming_nothing():
                    self._wait(run.sharing.look())

    def _end_attempt(self, run, dead):
        if run.has_launcher:
            self._wait(run.sharing.note_failure())
        for agent in run.agents:
            agent.ask_to_stop()
        self.now += 3  # a worker that hangs uses up its grace
        for agent in run.agents:
            agent.look() if agent in dead else agent.look(Exit.KILLED)
        self._judge(run, was_stopped=False)

    def _judge(self, run, was_stopped):
        for agent in run.agents:
            agent.finish()
        if run.has_launcher:
            with self._harming_nothing():
                self._wait(run.sharing.end_attempt(was_stopped, was_watched=True))
                self._wait(run.sharing.keep())

    def _shared_state(self, run):
        states = [tree_of(agent.folder, self.top) for agent in run.agents]
        assert all(state == states[0] for state in states), states
        return states[0]

    def _can_be_had(self, complete_set, machines, run):
        """By a run that is under way, or by a new launch."""
        folders = [each.store.path for each in ([run] if run else self.runs)]
        for disk in {machine.disk for machine in machines}:
            if not self.syncs:
                folders.append(disk / "job" / self.top)
            elif run:
                folders.append(Path(run.folders[disk], self.top))
            elif copies := list(disk.glob("copies/*/[0-9]*/")):
                # A file that was never read cannot be recognised in another copy than its writer's.
                newest = max(copies, key=lambda each: int(each.name))
                if any(each.folders.get(disk) == str(newest) for each in self.heads):
                    folders.append(newest / self.top)
        present = {text for folder in folders for text in tree_of(folder).values()}
        return all(text in present or text.startswith("->") for text in complete_set.values())

    @contextlib.contextmanager
    def _harming_nothing(self, acting=None):
        """Fails if bytes vanish that must stay, or if the folder of another live run changes."""

        def texts():
            return {text for text in tree_of(self.root).values() if not text.startswith(("{", "code", "->"))}

        folders = [folder for run in self.live if run is not acting for folder in run.folders.values()]
        before, trees = texts(), list(map(tree_of, folders))
        try:
            yield
        finally:
            last_two = {
                text for run in self.heads for complete_set in run.sets[-2:] for text in complete_set.values()
            }
            lost = before - texts() - (self.replaced - last_two) - {""}
            assert not lost, f"lost: {lost}"
            assert list(map(tree_of, folders)) == trees, "a live run's folder has changed"

    def _close(self, run):
        self._wait(run.sharing.close())
        if run.snapshot:
            run.snapshot.close()

    def _wait(self, work):
        return self._loop.run_until_complete(work)
