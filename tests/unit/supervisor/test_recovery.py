"""How a spare replaces a lost host."""

import pytest

from launcher.hosts.dialing import parse_hosts
from launcher.supervisor.recovery import with_slots


@pytest.mark.parametrize(
    ("line", "expected"),
    [("s", (2, [])), ("s slots=8", (2, [])), ("s:3,4,5", (None, [3, 4])), ("s slots=1", None), ("s:0", None)],
)
def test_a_spare_takes_exactly_the_lost_hosts_share(line, expected):
    sized = with_slots(parse_hosts(f"a\n{line} spare", "hosts")[1], 2)
    assert (sized and (sized.slots, [gpu for gpu, _ in sized.gpus])) == expected
