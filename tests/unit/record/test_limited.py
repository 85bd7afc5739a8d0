"""Calling a function under a limit on memory."""

import pytest

from launcher.record.limited import LimitExceeded, call_with_limits


def test_a_reader_is_stopped_at_its_limit_on_memory():
    assert call_with_limits(lambda: len(bytes(10 << 20)), 100 << 20, 60) == 10 << 20
    with pytest.raises(LimitExceeded):
        call_with_limits(lambda: len(bytes(1 << 30)), 100 << 20, 60)
