"""Waiting on the event loop."""

import asyncio

import pytest

from launcher.common.waiting import Wakeup, within


def test_a_cancellation_that_comes_as_the_work_finishes_is_not_lost():
    async def main():
        work = asyncio.get_running_loop().create_future()
        waiting = asyncio.ensure_future(within(60, work))
        await asyncio.sleep(0)
        work.set_result("done")
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(main())


def test_work_that_takes_too_long_is_cancelled_and_other_work_gives_its_result():
    async def main():
        work = asyncio.get_running_loop().create_future()
        with pytest.raises(asyncio.TimeoutError):
            await within(0, work)
        return work.cancelled(), await within(60, asyncio.sleep(0, "done"))

    assert asyncio.run(main()) == (True, "done")


def test_work_has_unwound_by_the_time_that_its_timeout_is_raised():
    unwound = []

    async def work():
        try:
            await within(60, asyncio.Event().wait())
        finally:
            unwound.append(True)

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await within(0, work())
        return list(unwound)

    assert asyncio.run(main()) == [True]


def test_a_wakeup_counts_only_for_those_who_wait_already():
    async def main():
        wakeup = Wakeup()
        earlier = wakeup.next()
        wakeup.wake()
        wakeup.wake()
        return earlier.done(), wakeup.next().done()

    assert asyncio.run(main()) == (True, False)
