"""Reading the output of squeue and sacct."""

import pytest

from launcher.slurm.controller import SlurmError
from launcher.slurm.listing import ListedJob, read_accounts, read_queue


def test_reading_the_queue_of_a_newer_slurm():
    queue = "7_0  FAILED  3:0  1  1000 \n7_1  FAILED  0:9  1  1000 \n7_2  CANCELLED      1  1000 \n"
    assert [job.exit_code for job in read_queue(queue, user=1000)] == [3, 137, 143]
    with pytest.raises(SlurmError, match="cannot read this line"):
        read_queue("7  RUNNING  none  1  1000\n", user=1000)


def test_slurms_lists_give_this_users_jobs_with_their_codes():
    queue = (
        "7_0  FAILED  768  1  1000 \n7_1  FAILED  9  1  1000 \n8  RUNNING  0  0  1000\n9  RUNNING  0  1  5\n"
    )
    assert read_queue(queue, user=1000) == [
        ListedJob("7_0", "FAILED", 3),
        ListedJob("7_1", "FAILED", 137),
        ListedJob("8", "RUNNING", is_batch=False),
    ]
    accounts = (
        "7_0|COMPLETED|0:0|1000\n7_1|FAILED|3:0|1000\n7_[2-5]|CANCELLED by 0|0:0|1000\n8|FAILED|1:0|5\n"
    )
    codes = {job.name: job.exit_code for job in read_accounts(accounts, user=1000)}
    assert codes == {"7_0": 0, "7_1": 3, "7_[2-5]": 143}
