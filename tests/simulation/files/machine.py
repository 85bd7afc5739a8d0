"""The steps that Hypothesis chooses from."""

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from .world import World

NUMBER = st.integers(0, 11)
SKEW = st.sampled_from([0, -86400, 3600, 10**7])
WITH_A_JOB = precondition(lambda self: self.world.live)


class Files(RuleBasedStateMachine):
    world = None

    @initialize(
        layout=st.sampled_from(["one file", "shards", "steps"]),
        syncs=st.booleans(),
        shares_a_disk=st.sampled_from([False, False, False, True]),
        skews=st.tuples(SKEW, SKEW, SKEW),
    )
    def make_world(self, layout, syncs, shares_a_disk, skews):
        self.world = World(layout, syncs, shares_a_disk, skews)

    def teardown(self):
        if self.world:
            self.world.close()

    @precondition(lambda self: len(self.world.live) < 1 + self.world.syncs and self._up())
    @rule(order=st.permutations(range(3)), size=st.integers(1, 3), pick=NUMBER)
    def launch(self, order, size, pick):
        self.world.launch(self._up(order)[:size], pick)

    @WITH_A_JOB
    @rule(run=NUMBER, times=st.integers(1, 3), by_rename=st.booleans(), is_copied=st.booleans())
    def save(self, run, times, by_rename, is_copied):
        for _ in range(times):
            self.world.save(self._live(run), by_rename, is_copied)

    @WITH_A_JOB
    @rule(run=NUMBER, written=NUMBER, is_half=st.booleans(), by_rename=st.booleans(), restarts=st.booleans())
    def crash(self, run, written, is_half, by_rename, restarts):
        run = self._live(run)
        self.world.crash(run, written, is_half, by_rename)
        self._go_on(run, [agent.machine for agent in run.agents] if restarts else [])

    @precondition(lambda self: len(self.world.live) == 1)
    @rule(place=NUMBER, uses_spare=st.booleans(), restarts=st.booleans())
    def lose_host(self, place, uses_spare, restarts):
        run = self._live(0)
        machines, place = [agent.machine for agent in run.agents], place % len(run.agents)
        self.world.lose_host(run, run.agents[place])
        spares = [each for each in self._up() if each not in machines]
        machines[place : place + 1] = spares[:1] if uses_spare else []
        self._go_on(run, machines if restarts else [])

    @precondition(lambda self: len(self._up()) < 3)
    @rule()
    def hosts_return(self):
        for machine in self.world.machines:
            machine.is_up = True

    @WITH_A_JOB
    @rule(run=NUMBER, how=st.sampled_from(["finishes", "is stopped", "saves in its grace"]))
    def end(self, run, how):
        if how == "finishes":
            self.world.finish(self._live(run))
        else:
            self.world.stop(self._live(run), how == "saves in its grace")

    @precondition(lambda self: len(self.world.live) == 1 and self.world.live[0].has_launcher)
    @rule()
    def lose_launcher(self):
        self.world.lose_launcher(self._live(0))

    @precondition(lambda self: self.world.syncs)
    @rule(is_checkpoint=st.sampled_from([False, False, True]))
    def edit(self, is_checkpoint):
        self.world.edit_checkpoint() if is_checkpoint else self.world.edit_code()

    @precondition(lambda self: self.world.syncs and self.world.runs)
    @rule(run=NUMBER, into_work=st.booleans())
    def fetch(self, run, into_work):
        self.world.fetch(self.world.runs[-1 - run % len(self.world.runs)], into_work)

    @precondition(lambda self: self.world.syncs and self.world.runs)
    @rule()
    def prune(self):
        for machine in self._up():
            self.world.prune(machine)

    def _up(self, order=range(3)):
        return [self.world.machines[n] for n in order if self.world.machines[n].is_up]

    def _live(self, number):
        return self.world.live[number % len(self.world.live)]

    def _go_on(self, run, machines):
        self.world.restart(run, machines) if machines and run.has_launcher else self.world.end(run)


def run_sequences(count, number, shrinks=True):
    """Runs so many sequences from the seed of this number. A failure prints its steps."""
    how = settings(
        max_examples=count,
        stateful_step_count=25,
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        phases=[Phase.generate, Phase.shrink] if shrinks else [Phase.generate],
    )
    run_state_machine_as_test(seed(number)(type("Files", (Files,), {})), settings=how)
