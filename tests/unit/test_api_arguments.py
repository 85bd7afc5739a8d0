"""How the Python API reads its arguments, and which it refuses."""

import pytest

import launcher
from launcher.testing import distributed_test


def test_lists_none_and_switches_that_are_off():
    plan = launcher.plan(hosts=["a:0", "b:0,1"], cpu=False, detach=False, name=None, show_ranks=range(2))
    assert [(worker.host, worker.gpu) for worker in plan.workers] == [("a", 0), ("b", 0), ("b", 1)]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"probe": False}, "set no_probe"),
        ({"cpus": False}, "Did you mean --cpu"),
        ({"cpus": None}, "Did you mean --cpu"),
        ({"envs": {}}, "Did you mean --env"),
        ({"stall_timeout": False}, "takes a value"),
        ({"name": True, "cpu": True}, "takes a value"),
        ({"cpu": "no"}, "true or false"),
        ({"setup": ["a", "b"]}, "not a list"),
        ({"env": {"A": None}}, "where one value belongs"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"detach": True}, "cannot be used from Python"),
        ({"module": True}, "this is a function"),
        ({"resources": ["localhost"], "hosts": "localhost"}, "both name the hosts"),
        ({"resources": ["localhost"], "standalone": True}, "this machine only"),
        ({"resources": {"localhost": 2}}, "a path or a list of lines"),
    ],
    ids=str,
)
def test_a_keyword_that_cannot_be_obeyed_is_refused(keywords, words):
    with pytest.raises(launcher.Refused, match=words):
        launcher.run(print, **keywords, python="/nonexistent")  # lest a regression start anything


def test_a_distributed_test_that_yields_is_refused():
    with pytest.raises(ValueError, match="never run"):
        distributed_test()(lambda: (yield))
