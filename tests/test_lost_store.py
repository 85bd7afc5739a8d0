"""torch's backtraces about the store that rank 0 took with it. tests/torches/test_rank_0_first.py has real ones."""

import pytest

from launcher.output.lost_store import NOTICE, LostStoreFilter


def backtrace(caller):
    return (
        b"[rank1]:[W101 02:34:32.324844243 TCPStore.cpp:106] [c10d] sendBytes failed on SocketImpl(fd=4): Broken pipe\n"
        b"Exception raised from sendBytes at Utils.hpp:761 (most recent call first):\n"
        b"frame #0: c10d::TCPStore::check() + 0x35d (0x7f925cd3a24d in libtorch_cpu.so)\n"
        b"frame #1: %s + 0x43d (0x7f923cfc8e3d in libtorch_cuda.so)\n\n" % caller
    )


POLLED = backtrace(b"c10d::ProcessGroupNCCL::HeartbeatMonitor::runLoop()")
STAMP = b"[rank1]:[W101 02:34:32.328722543 ProcessGroupNCCL.cpp:1893] [PG ID 0 PG GUID 0(default_pg) Rank 1] "
NOISE = POLLED + STAMP + b'TCPStore check for dump key "exception_dump" failed (store unavailable)\n'
OLDER = POLLED + STAMP + b'Failed to check the "should dump" flag on TCPStore, with error: Broken pipe\n'


class Watched:
    def __init__(self, has_ended_well):
        self.has_ended_well, self.said = has_ended_well, []
        self.filter = LostStoreFilter(lambda: self.has_ended_well, self.said.append)


@pytest.mark.parametrize("noise", [NOISE, OLDER])
def test_the_scripts_lines_pass_wherever_they_fall(noise):
    watched = Watched(True)
    for line in noise.splitlines(keepends=True) * 2:
        assert watched.filter.take(1, line + b"loss 0.3\n") == b"loss 0.3\n"
    assert watched.filter.take(1, b"saving 40%" + noise + b"\n") == b"saving 40%\n\n"
    assert watched.filter.finish() == [(1, b"")] and watched.said == [NOTICE]


@pytest.mark.parametrize(
    "other", [backtrace(b"pybind11::cpp_function::dispatcher()"), POLLED.partition(b"\n")[2]]
)
def test_other_backtraces_are_shown(other):
    watched = Watched(True)
    assert watched.filter.take(1, other) == other and not watched.said


@pytest.mark.parametrize(("ending", "shown"), [(True, b""), (False, NOISE), (None, NOISE)])
def test_noise_that_comes_before_the_exit_waits_for_it_but_not_for_ever(ending, shown):
    watched = Watched(None)
    assert watched.filter.take(1, NOISE) == b"" and watched.filter.due(1.0) == [(1, b"")]
    watched.has_ended_well = ending
    assert watched.filter.due(2.0 if ending is not None else 60.0) == [(1, shown)]
    assert watched.filter.finish() == [] and watched.said == ([] if shown else [NOTICE])


SCRIPT = f"""
import os, sys, time
if os.environ["RANK"] == "1":
    os.write(2, {NOISE!r})
    open("printed", "w").close()
    sys.exit()
while not os.path.exists("printed"):
    time.sleep(0.02)
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize("code", [0, 3])
def test_only_a_clean_exit_of_rank_0_hides_them(box, code):
    launch = box.run("--cpu", "--nproc-per-node", "2", box.write("x.py", SCRIPT), code, expect=code)
    assert ("frame #1" in launch.err) == bool(code) and (NOTICE in launch.err) != bool(code)
    assert "frame #1" in (launch.folder / "logs" / "all.log").read_text()
