"""Reading the stacks of running threads."""

import gc
import re
import sys
import threading
import weakref
from pathlib import Path

import pytest

from launcher.probe import live


def test_the_probe_reads_other_threads_in_no_other_way():
    readers = [
        path.name
        for path in Path(live.__file__).parent.rglob("*.py")
        if re.search(r"_current_frames|_current_exceptions|\.f_locals\b", path.read_text())
    ]
    assert sorted(readers) == ["interrupts.py", "live.py", "paths.py"]  # the others read finished frames


@pytest.mark.parametrize("is_collecting", [True, False])
def test_a_reading_that_fails_leaves_the_collector_as_it_was(is_collecting):
    (gc.enable if is_collecting else gc.disable)()
    try:
        with pytest.raises(AttributeError):
            live._read(map(getattr, ["no frame"], ["f_back"]))
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()


def test_a_reading_keeps_no_threads_variables_alive():
    has_begun, may_end, made = threading.Event(), threading.Event(), []

    def work():
        batch = {1}
        made.append(weakref.ref(batch))
        has_begun.set()
        may_end.wait()

    def look():
        threads = live.other_threads()
        return live.with_callers(threads[worker.ident])

    gc.disable()
    try:
        (worker := threading.Thread(target=work, daemon=True)).start()
        assert has_begun.wait(60)
        (frame,) = [each for each in look() if each.f_code is work.__code__]
        assert live.variables(frame, "may_end", "other") == {"may_end": may_end, "other": None}
        may_end.set()
        worker.join(60)
        assert made[0]() is None and live.variables(frame, "may_end") == {}
    finally:
        gc.enable()


def test_a_stack_is_read_from_the_inside_out():
    def inner():
        return [frame.f_code for frame in live.with_callers(live.own_frame())]

    codes = inner()
    assert codes[codes.index(inner.__code__) + 1] is sys._getframe().f_code and live.with_callers(None) == []
