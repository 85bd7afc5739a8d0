"""Hiding torch's backtraces about a store that ended with rank 0."""

import pytest
from support.backtraces import NOISE, POLLED, STAMP, backtrace

from launcher.output.lost_store import NOTICE, LostStoreFilter

OLDER = POLLED + STAMP + b'Failed to check the "should dump" flag on TCPStore, with error: Broken pipe\n'


class Watched:
    def __init__(self, has_ended_well):
        self.has_ended_well, self.said = has_ended_well, []
        self.filter = LostStoreFilter(lambda: self.has_ended_well, self.said.append)


@pytest.mark.parametrize("noise", [NOISE, OLDER])
def test_the_scripts_lines_pass_wherever_they_fall(noise):
    watched = Watched(True)
    for line in noise.splitlines(keepends=True) * 2:
        assert watched.filter.take(1, line + b"loss 0.3\n") == b"loss 0.3\n"
    assert watched.filter.take(1, b"saving 40%" + noise + b"\n") == b"saving 40%\n\n"
    assert watched.filter.finish() == [(1, b"")] and watched.said == [NOTICE]


@pytest.mark.parametrize(
    "other", [backtrace(b"pybind11::cpp_function::dispatcher()"), POLLED.partition(b"\n")[2]]
)
def test_other_backtraces_are_shown(other):
    watched = Watched(True)
    assert watched.filter.take(1, other) == other and not watched.said


@pytest.mark.parametrize(("ending", "shown"), [(True, b""), (False, NOISE), (None, NOISE)])
def test_noise_that_comes_before_the_exit_waits_for_it_but_not_for_ever(ending, shown):
    watched = Watched(None)
    assert watched.filter.take(1, NOISE) == b"" and watched.filter.due(1.0) == [(1, b"")]
    watched.has_ended_well = ending
    assert watched.filter.due(2.0 if ending is not None else 60.0) == [(1, shown)]
    assert watched.filter.finish() == [] and watched.said == ([] if shown else [NOTICE])
