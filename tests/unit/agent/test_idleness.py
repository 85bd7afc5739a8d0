"""What counts as work, and how idle time is measured."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.agent.workers.idleness import IdleClock, Interval, Sign, sign_of
from launcher.agent.workers.usage import Usage


def test_what_counts_as_work():
    spinning, woken = Usage(cpu=1.0, wakeups=900), Usage(wakeups=1)
    assert sign_of(Interval(1, thread=woken)) is Sign.CLEAR
    assert sign_of(Interval(1, "polling", thread=woken)) is Sign.NONE
    assert sign_of(Interval(1, "polling", children=spinning)) is Sign.CLEAR
    assert sign_of(Interval(1, "peers", other_threads=spinning)) is Sign.CLEAR
    assert sign_of(Interval(1, "peers-on-gpu", thread=spinning, other_threads=spinning)) is Sign.NONE
    assert sign_of(Interval(1, "peers-on-gpu", other_threads=Usage(bytes=1 << 30))) is Sign.CLEAR
    assert sign_of(Interval(1, "polling", arrivals=1)) is Sign.FAINT
    assert sign_of(Interval(1, "peers", arrivals=10)) is Sign.NONE
    assert sign_of(Interval(1, flushed=50 << 20)) is Sign.FAINT


@given(st.lists(st.sampled_from(Sign), max_size=40))
def test_only_time_without_any_sign_counts_as_idle(signs):
    clock, since_clear = IdleClock(), []
    for sign in signs:
        clock.add(sign, 1.0)
        since_clear = [] if sign is Sign.CLEAR else [*since_clear, sign]
        assert clock.seconds <= since_clear.count(Sign.NONE)
        if Sign.FAINT not in since_clear:
            assert clock.seconds == len(since_clear)
