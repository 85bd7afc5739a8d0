"""The launcher's dealings with Slurm while its job ends: why it ends, the time that is left, and `--requeue`."""

import asyncio
import signal
from collections.abc import Awaitable, Callable

from launcher.common.threads import in_thread
from launcher.diagnosis.events import Interrupted
from launcher.errors import EXIT_TIME_LIMIT
from launcher.hosts.env import RunEnv
from launcher.hosts.pool import HostPool
from launcher.render.conclusion import Conclusion
from launcher.render.endings import describe_slurm_ending
from launcher.slurm import controller, verdicts
from launcher.slurm.job_state import Ending
from launcher.spec.slurm import SlurmJob

EARLY_SIGNAL = Interrupted(signal.SIGUSR1, "Slurm's early signal")
LIGHTNING_WARNING = (
    "Lightning takes this launcher for torchrun, so it will not save and requeue itself as it does under srun\n"
    "  If it should, pass --requeue."
)
_MARGIN = 2.5  # before KillWait runs out, in which the verdict is written
_PREEMPTION = b"DUE TO PREEMPTION"


class SlurmWatch:
    """Asks Slurm why it is ending the job, and requeues the job under `--requeue`."""

    def __init__(self, job: SlurmJob, requeues: bool, env: RunEnv, pool: HostPool) -> None:
        self._job = job
        self._name = job.array_id or job.id
        self._requeues = requeues
        self._env = env
        self._pool = pool
        self._is_warned = False
        self._is_called_off = False
        self._deadline: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._requeued: Conclusion | None = None

    def note_stop(self, cause: Interrupted, when_time_runs_out: Callable[[], Awaitable[None]]) -> None:
        """Takes each request to stop. After Slurm's SIGTERM, the callback comes just before its SIGKILL."""
        if cause == EARLY_SIGNAL:
            self._is_warned = True
        elif cause.by or cause.signum != signal.SIGTERM:
            self._is_called_off = True  # by the user, who wants no requeue
        elif self._deadline is None:
            self._deadline = asyncio.create_task(self._await_the_deadline(when_time_runs_out))

    async def settle(self, conclusion: Conclusion) -> Conclusion:
        """The verdict with Slurm's reason. Requeues the job if that is due."""
        verdict = conclusion.verdict
        is_warned = self._is_warned and verdict.outcome != "succeeded"
        if verdict.exit_code == EXIT_TIME_LIMIT or self._is_called_off:
            return conclusion
        if not (is_warned or verdicts.may_be_slurms_doing(verdict)):
            return conclusion
        async with self._turn:
            return self._requeued or await self._ask_and_requeue(conclusion, is_warned)

    def close(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    async def _ask_and_requeue(self, conclusion: Conclusion, is_warned: bool) -> Conclusion:
        ending = await self._ending()
        # Once Slurm has requeued a job, only what it told the steps shows that it was preempted.
        is_preempted = ending is Ending.PREEMPTED or any(
            _PREEMPTION in link.stderr for link in self._pool.links
        )
        should_go_on = is_preempted or is_warned
        if ending is Ending.REQUEUED and should_go_on:
            return self._describe_requeue(is_preempted)
        if ending and ending is not Ending.UNKNOWN:
            verdict = verdicts.ended_by_slurm(ending, conclusion.verdict)
            conclusion = describe_slurm_ending(verdict, self._name, ending.value, conclusion.stall)
        if not (self._requeues and should_go_on) or ending is Ending.CANCELLED:
            return conclusion
        try:
            await in_thread(lambda: controller.run("scontrol", "requeue", self._name))
        except controller.SlurmError as error:
            if await self._ending() is not Ending.REQUEUED:  # as by the script itself, a moment ago
                return conclusion.with_lines(f"not requeued: {error}")
        self._requeued = self._describe_requeue(is_preempted)
        return self._requeued

    def _describe_requeue(self, is_preempted: bool) -> Conclusion:
        if is_preempted:
            why = Ending.PREEMPTED.value
        else:
            why = "got its early signal"
        return describe_slurm_ending(verdicts.REQUEUED, self._name, f"{why}, and is requeued")

    async def _ending(self) -> Ending | None:
        state = await in_thread(lambda: controller.state_of(self._job.id))
        if not state:
            return None
        return state.ending(self._job.restarts)

    async def _await_the_deadline(self, when_time_runs_out: Callable[[], Awaitable[None]]) -> None:
        began = self._env.clock.real()
        kill_wait, ending = await asyncio.gather(in_thread(controller.kill_wait), self._ending())
        if ending:
            self._env.say(
                f"Slurm job {self._name} {ending.value}; Slurm kills what is left after {kill_wait:g} s", ""
            )
            await asyncio.sleep(began + kill_wait - _MARGIN - self._env.clock.real())
            await when_time_runs_out()
