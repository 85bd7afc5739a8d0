"""A few of the sequences of tests/filemodel. `make soak` runs 2,000."""

import pytest
from filemodel.machine import run_sequences
from filemodel.world import TALLY


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.repeat_after(1)
def test_no_sequence_loses_a_file_or_serves_the_wrong_set(seed):
    TALLY.clear()
    run_sequences(40, seed)
    assert all(TALLY[outcome] for outcome in ("went on", "restarted", "cut off", "refused")), TALLY
