"""Warnings about a count of workers that the resource file overrules."""

import pytest

from launcher.hosts.dialing import parse_hosts
from launcher.planning.dialects import unused_count_warnings
from launcher.planning.model import PlanOptions


@pytest.mark.parametrize(
    ("lines", "count", "overruling"),
    [("a slots=4\nb\nc:0,1", 1, "a, c"), ("a slots=2\nb\nc:0,1", 2, None), ("a slots=4", None, None)],
)
def test_which_lines_overrule_the_count(lines, count, overruling):
    warnings = unused_count_warnings(parse_hosts(lines, "hosts"), PlanOptions(nproc_per_node=count))
    assert [each.split(" on ")[1].split(":")[0] for each in warnings] == ([overruling] if overruling else [])
