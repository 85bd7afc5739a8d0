"""Showing the same traceback only once."""

import pytest

from launcher.output.tracebacks import TracebackFilter

HEADER = "Traceback (most recent call last)"


@pytest.mark.parametrize(("second", "is_shown"), [("KeyError", False), ("OSError", True)])
def test_a_chain_that_overtakes_the_one_being_shown_is_shown_only_if_it_differs(second, is_shown):
    def traceback(error):
        return f'{HEADER}:\n  File "x.py", line 1, in f\n{error}: bad\n'.encode()

    tracebacks = TracebackFilter(lambda: True, lambda _: False)
    assert tracebacks.take(2, traceback("ValueError")) == traceback("ValueError")
    chain = traceback("ValueError") + traceback(second)
    assert tracebacks.take(0, chain) == b""
    assert tracebacks.take(2, traceback("KeyError")) == traceback("KeyError")
    assert dict(tracebacks.finish()) == {2: b"", 0: chain * is_shown}
