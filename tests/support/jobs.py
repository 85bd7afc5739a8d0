"""A running job whose every process is known by pid, so that faults hit nothing else."""

import contextlib
import json

import psutil

from support import WORKERS, until
from support.sandbox import is_alive

FAMILY = WORKERS / "family.py"


class Family:
    """A launch of workers/family.py."""

    def __init__(self, launch, workers, cluster=None):
        self.launch = launch
        self.cluster = cluster
        launch.wait_for('"children"', workers)
        records = sorted(launch.records(), key=lambda record: record["rank"])
        self.workers, self.children, self.agents, self.keepers = [], [], {}, {}
        for record in records:
            find = self._finder(record["host"])
            self.workers.append(find(record["pid"]))
            self.children += map(find, record["children"])
        for record in self._host_records():
            find = self._finder(record["machine"])
            self.keepers[record["host"]], self.agents[record["host"]] = (
                find(pid) for pid, _ in record["supervisors"]
            )

    @property
    def everyone(self):
        return [*self.workers, *self.children, *self.agents.values(), *self.keepers.values()]

    def survivors(self, among=None):
        return [process for process in (self.everyone if among is None else among) if is_alive(process)]

    def await_no_survivor(self, among=None):
        until(lambda: not self.survivors(among), what=lambda: f"{self.survivors(among)}\n{self.launch}")

    def await_census(self):
        """Until the agents have written down every descendant."""
        expected = len(self.workers + self.children)
        until(lambda: sum(len(record["processes"]) for record in self._host_records()) >= expected)

    def kill_supervisors(self):
        """All are stopped first, so that none can sweep for another."""
        victims = [psutil.Process(self.launch.process.pid), *self.keepers.values(), *self.agents.values()]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for victim in victims:
                act(victim)
        self.await_no_survivor(victims)

    def destroy(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _finder(self, host):
        return (
            self.cluster[host].processes().__getitem__ if self.cluster and host != "head" else psutil.Process
        )

    def _host_records(self):
        paths = (self.launch.sandbox.root / "rt").glob(f"*/{self.launch.run_id}.*.run")
        return [{**json.loads(path.read_text()), "machine": path.parent.name} for path in paths]
