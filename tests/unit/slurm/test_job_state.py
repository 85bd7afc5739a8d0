"""What each of Slurm's job states means."""

import pytest

from launcher.slurm.job_state import FORGOTTEN, Ending, JobState, read_job_state


@pytest.mark.parametrize(
    ("fields", "ending", "has_left"),
    [
        ("JobState=RUNNING Reason=None Restarts=1 PreemptTime=None", None, False),
        ("JobState=SUSPENDED Reason=None Restarts=1", None, False),
        ("JobState=RUNNING Reason=None Restarts=1 PreemptTime=2026-01-01T00:00:00", Ending.PREEMPTED, False),
        ("JobState=COMPLETING Reason=TimeLimit Restarts=1", Ending.TIME_LIMIT, False),
        ("JobState=COMPLETING Reason=None Restarts=1", Ending.CANCELLED, False),
        ("JobState=COMPLETING Reason=None Restarts=2", Ending.REQUEUED, False),
        ("JobState=PENDING Reason=BeginTime Restarts=2", Ending.REQUEUED, True),
        ("JobState=RUNNING Reason=None Restarts=2", Ending.REQUEUED, True),
        ("JobState=TIMEOUT Reason=TimeLimit Restarts=1", Ending.TIME_LIMIT, True),
        ("JobState=NODE_FAIL Reason=NodeDown Restarts=1", Ending.NODE_FAILURE, True),
        ("JobState=EXPEDITING Reason=None Restarts=2", Ending.REQUEUED, True),
        ("JobState=STAGE_OUT Reason=None Restarts=1", Ending.UNKNOWN, True),
        ("JobState=BOOT_FAIL Reason=None Restarts=1", Ending.UNKNOWN, True),
        ("JobState=NEVER_SEEN Reason=None Restarts=1", None, False),
        ("JobState=NEVER_SEEN Reason=None Restarts=2", Ending.REQUEUED, False),
        ("JobState=FAILED Reason=NonZeroExitCode Restarts=1", Ending.UNKNOWN, True),
    ],
)
def test_what_a_jobs_state_means(fields, ending, has_left):
    other = "JobId=70 ArrayJobId=7 JobName=a\n   JobState=CANCELLED\n\n"
    state = read_job_state(
        f"{other}JobId=7 JobName=JobState=TIMEOUT\n   {fields}\n   Command=a JobState=X\n", "7"
    )
    assert (state.ending(restarts=1), state.has_left(restarts=1)) == (ending, has_left)
    assert FORGOTTEN.is_over and not JobState("REQUEUE_HOLD").is_over
