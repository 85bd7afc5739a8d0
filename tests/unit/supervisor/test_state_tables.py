"""The state tables of the run, a host and an agent, and their diagrams in docs/architecture.md."""

import re

import pytest
from support import ROOT

from launcher.agent import lifecycle
from launcher.hosts import host_state
from launcher.supervisor import phases

TABLES = (phases, host_state, lifecycle)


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
