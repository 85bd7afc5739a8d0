"""Warnings about low memory and disk space."""

from launcher.agent.devices.shortage import ShortageWatch, Supply


def test_a_shortage_is_told_once_and_a_large_disk_is_not_short():
    watch = ShortageWatch()
    told = [len(watch.news([Supply("disk", "a", free, 1000)])) for free in (500, 49, 10, 60, 40, 100, 40)]
    assert told == [0, 1, 0, 0, 0, 0, 1]
    assert not watch.news([Supply("disk", "b", 6 << 30, 1 << 50), Supply("memory", "unknown", 0, 0)])
