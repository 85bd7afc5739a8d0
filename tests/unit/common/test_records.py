"""The hosts' quick `NamedTuple` behaves as the standard one does."""

from __future__ import annotations

import pickle
import typing

from hypothesis import given
from hypothesis import strategies as st

from launcher.common import records


class Quick(records.NamedTuple):
    a: int
    b: int
    c: int = 3


class Standard(typing.NamedTuple):
    a: int
    b: int
    c: int = 3


def outcome(kind, values, named, changes):
    try:
        made = kind(*values, **named)
        changed = made._replace(**changes)
    except (TypeError, ValueError):
        return None
    assert pickle.loads(pickle.dumps(made)) == made and type(changed) is kind
    return made, made.c, made._asdict(), changed, repr(made).removeprefix(kind.__name__)


FIELDS = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 9), max_size=3)


@given(st.lists(st.integers(0, 9), max_size=4), FIELDS, FIELDS)
def test_it_takes_and_refuses_the_same_arguments(values, named, changes):
    assert outcome(Quick, values, named, changes) == outcome(Standard, values, named, changes)
