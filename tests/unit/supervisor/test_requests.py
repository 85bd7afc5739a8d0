"""The control socket's JSON, which callers and launchers of different versions must agree on."""

import json

import pytest

from launcher.supervisor.services import answers, requests

PROFILE = requests.ProfileRequest("t", 3, [0], 5.0)
STATUS = answers.Status(phase="running", seconds=1.0, synced={}, restarts=0, ranks=[{"rank": 0}])


@pytest.mark.parametrize(
    ("asked", "sent"),
    [
        (requests.StatusRequest(with_trends=True), {"ask": "status", "with_trends": True}),
        (requests.StacksRequest(), {"ask": "stacks"}),
        (requests.StacksRequest(with_others=True, with_native=True), {"ask": "stacks all native"}),
        (requests.StopRequest(now=True), {"ask": "stop", "now": True}),
        (requests.StopTaskRequest(2), {"ask": "stop-task", "task": 2}),
        (PROFILE, {"ask": "profile", "token": "t", "steps": 3, "ranks": [0], "returns_within": 5.0}),
        (
            requests.CancelProfileRequest("t"),
            {"ask": "profile", "token": "t", "withdraw": True, "steps": 0, "ranks": []},
        ),
    ],
)
def test_each_request_has_its_json(asked, sent):
    assert asked.to_json() == sent
    assert requests.read_request(sent) == asked


@pytest.mark.parametrize(
    ("asked", "answer"),
    [
        (requests.StatusRequest(), STATUS),
        (requests.StacksRequest(), answers.Stacks([{"rank": 0}])),
        (requests.StopTaskRequest(2), answers.Accepted()),
        (requests.StopTaskRequest(2), answers.Refusal("no such task")),
        (PROFILE, answers.Refusal("no steps")),
        (PROFILE, answers.Profile("t", 9, [0, 1], 1.0, True, [answers.Trace(0, "a", 0.1)], [(1, "gone")])),
    ],
)
def test_an_answer_arrives_as_it_was_given(asked, answer):
    assert asked.read_answer(json.loads(json.dumps(answer.to_json()))) == answer


@pytest.mark.parametrize("asked", [requests.StacksRequest(), requests.StopTaskRequest(2), PROFILE])
def test_a_launcher_that_does_not_know_a_request_is_recognised_by_its_status(asked):
    assert requests.read_request({"ask": "something-new"}) == requests.StatusRequest()
    assert asked.read_answer(STATUS.to_json()) == answers.NotUnderstood()
