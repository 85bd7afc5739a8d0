"""The channel, the state tables, and the simulation that drives them together."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation.world import simulate
from support import ROOT

from launcher import protocol as p
from launcher.agent import lifecycle
from launcher.agent.network.mesh import Mesh
from launcher.common.spool import Spool
from launcher.hosts import host_state
from launcher.hosts.presence import Presence
from launcher.protocol.channel import PIECE_BYTES, WINDOW_BYTES, Channel, Lane
from launcher.supervisor import phases
from launcher.supervisor.recovery import Recovery

TABLES = (phases, host_state, lifecycle)
STEPS = st.one_of(
    st.tuples(st.just("send"), st.sampled_from(Lane), st.sampled_from([0, 10, PIECE_BYTES])),
    st.tuples(st.just("carry"), st.integers(1, 3 * PIECE_BYTES)),
    st.tuples(st.sampled_from(["acknowledge", "break"])),
)


@given(st.lists(STEPS, max_size=60))
def test_each_lane_arrives_once_and_in_order_however_the_streams_break(steps):
    sender, receiver = Channel(Spool(64 << 20)), Channel()
    wire, sent, received = b"", [], []
    for kind, *details in [*steps, *[("carry", 1 << 30), ("acknowledge",)] * 30]:
        if kind == "send":
            sent.append((details[0].name, len(sent)))
            sender.send(
                p.Frame(p.Note(details[0].name), bytes(details[1]), request=len(sent) - 1), details[0]
            )
        elif kind == "carry":
            frames, wire = receiver.feed(wire[: details[0]]), wire[details[0] :]
            received += [(frame.message.text, frame.request) for frame in frames]
        elif kind == "acknowledge":
            sender.feed(p.encode(p.Ack(receiver.received)))
        else:
            wire = b""
            receiver.resume(0)
            sender.resume(max(0, receiver.received - 2))  # more may have come since it said so
        wire += sender.take_outgoing()
    assert sorted(received, key=lambda each: each[0]) == sorted(sent) and sender.is_delivered


def test_no_more_than_a_window_of_bulk_stands_before_a_heartbeat():
    channel = Channel()
    for start in range(100):
        channel.send(p.Frame(p.Chunk(start), bytes(PIECE_BYTES)), Lane.BULK)
    channel.send(p.Frame(p.Ping()))
    written = channel.take_outgoing()
    assert len(written) < WINDOW_BYTES + PIECE_BYTES and p.Decoder().feed(written)[-1].message == p.Ping()


@pytest.mark.parametrize("table", TABLES)
def test_every_state_can_be_reached_and_can_reach_the_end(table):
    states = list(type(next(iter(table.TRANSITIONS))[0]))
    edges = {(state, after) for (state, _), (after, _) in table.TRANSITIONS.items()}

    def reachable(start):
        found = {start}
        for _ in states:
            found |= {after for before, after in edges if before in found}
        return found

    assert reachable(states[0]) == set(states) and all(states[-1] in reachable(state) for state in states)


@pytest.mark.parametrize("table", TABLES)
def test_the_diagrams_are_the_tables(table):
    source = table.__name__.removeprefix("launcher.").replace(".", "/")
    section = (ROOT / "docs/architecture.md").read_text().partition(f"`{source}.py`\n")[2].partition("\n#")[0]
    drawn = set(re.findall(r"(\w+) --> (\w+)", section))
    edges = {
        (state.name, after.name) for (state, _), (after, _) in table.TRANSITIONS.items() if after != state
    }
    from_anywhere = re.findall(r"to ([A-Z]+) from (?:any|every)", " ".join(section.split()))
    assert drawn <= edges and {after for _, after in edges - drawn} <= set(from_anywhere)


@pytest.mark.parametrize("first", [0, 100, 200])
@pytest.mark.repeat_after(1)
def test_the_promises_hold_under_seeded_faults(first):
    worlds = [simulate(seed) for seed in range(first, first + 100)]
    assert {"succeeded", "host-lost", "launcher-lost"} <= {world.outcome for world in worlds}


def test_a_launcher_that_is_killed_while_it_dismisses_the_agents_has_left_its_verdict():
    world = simulate(5347)
    assert world.outcome == "succeeded" and ("launcher_killed", "OVER") in world.faults


def test_a_returned_host_that_min_workers_needs_is_tried_again():
    assert any("waiting for a host to return" in line for line in simulate(9990).lines)


async def sweep_nothing(presence, link, grace):
    presence._note(link, p.Swept([], [], []))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "promise"),
    [
        (Mesh, "finish", lambda mesh: None, "no healthy job is ended"),
        (
            Presence,
            "sweep_from_outside",
            sweep_nothing,
            "(no rank runs twice|no attempt runs beside|clean is true)",
        ),
        (Recovery, "may_try_again", lambda _: False, "the restart budget is used"),
        (Channel, "take_over", lambda *_: None, "every run ends"),
    ],
)
@pytest.mark.repeat_after(2)
def test_the_simulation_notices_a_broken_rule(monkeypatch, owner, name, fault, promise):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=f"broken promise: {promise}"):
        for seed in range(600):
            simulate(seed)
