"""When the command of --on-event is run."""

import asyncio
import random

import pytest

from launcher.supervisor.services.notifier import Notifier, RepeatLimit


@pytest.mark.parametrize("seed", range(5))
def test_repeats_are_limited_and_counted(seed):
    rng, limit = random.Random(seed), RepeatLimit()
    times = sorted(rng.uniform(0, 36_000) for _ in range(rng.choice([20, 5000])))
    admitted = [(now, skipped) for now in times if (skipped := limit.admit("stall", now)) is not None]
    assert [now for now, _ in admitted[:3]] == times[:3] and len(admitted) <= 3 + 36_000 / 900
    assert sum(1 + skipped for _, skipped in admitted) == times.index(admitted[-1][0]) + 1
    assert limit.admit("end", times[-1]) == 0


@pytest.mark.parametrize(
    ("kills", "then", "runs", "warning"),
    [
        (1, "", 1, ""),
        (9, "", 0, "was killed before it began"),
        (0, "; kill -KILL $$", 1, "ended with status -9"),
    ],
)
def test_a_command_is_started_again_only_if_slurms_sigterm_came_before_it_began(
    tmp_path, monkeypatch, kills, then, runs, warning
):
    start, prefixes, warnings = asyncio.create_subprocess_exec, ["kill -TERM $$; "] * kills, []

    def start_and_signal(shell, flag, script, *args, **options):
        return start(shell, flag, (prefixes.pop() if prefixes else "") + script, *args, **options)

    async def tell():
        notifier = Notifier(f"cat >>{tmp_path}/events{then}", "run", warnings.append)
        notifier.tell("restart", "requeued")
        await notifier.close()

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start_and_signal)
    (tmp_path / "events").touch()
    asyncio.run(tell())
    assert (tmp_path / "events").read_text().count("requeued") == runs
    assert warnings == [f"the --on-event command for 'restart' {warning}"] * bool(warning)
