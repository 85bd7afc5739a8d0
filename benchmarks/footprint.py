"""What a running job costs: memory, idle CPU, a flood of output, and planning."""

import contextlib
import statistics
import time
from pathlib import Path

import psutil
from harness import BIN, compare, met, run_cases, world
from support import until

IDLE = "import time\nprint('up', flush=True)\ntime.sleep(600)"
FLOOD = "import os, sys\nfor n in range(int(sys.argv[1])):\n    print(os.environ['RANK'], n, 'x' * 60, 'end')"


def supervisors(launch, script):
    """The command's own process, and those below it that are not workers."""
    top = psutil.Process(launch.process.pid)
    return [top, *(p for p in top.children(recursive=True) if script not in p.cmdline())]


def memory():
    with world() as (box, _):
        box.write("idle.py", IDLE)
        figures = {}
        for name, options in {"launch": [], "torchrun": ["--standalone"]}.items():
            launch = box.spawn([BIN / name, *options, "--nproc-per-node", 2, "idle.py"])
            launch.wait_for("up", 2)
            time.sleep(3)  # until the agent has loaded all of itself
            figures[name] = sum(p.memory_info().rss for p in supervisors(launch, "idle.py")) / 2**20
            launch.process.terminate()
            launch.wait()
        compare(
            "resident memory: launcher, keeper and agent, or torchrun's agent",
            figures,
            {},
            "MiB",
        )


def idle():
    def cpu_seconds(processes):
        """Of all threads, to the nanosecond."""
        threads = [(p.pid, thread.id) for p in processes for thread in p.threads()]
        return (
            sum(int(Path(f"/proc/{pid}/task/{tid}/schedstat").read_text().split()[0]) for pid, tid in threads)
            / 1e9
        )

    with world(2) as (box, cluster):
        box.write("idle.py", IDLE)
        launch = box.start(*box.hosts("node[1-2] slots=2"), "idle.py")
        launch.wait_for("up", 4)
        groups = {
            "each host (sshd, keeper, agent, 2 probed workers)": list(cluster["node1"].processes().values())
        }
        groups["the launcher"] = [psutil.Process(launch.process.pid)]
        time.sleep(5)
        before = {name: cpu_seconds(group) for name, group in groups.items()}
        time.sleep(30)
        print("\nan idle job on 2 hosts, over 30 s")
        for name, group in groups.items():
            share = (cpu_seconds(group) - before[name]) / 30
            print(f"  {name}: {share:.2%} of a core   target 1%: {met(share < 0.01)}")


def flood():
    print("\nlines from 8 workers, into a file")
    for lines in (250_000, 1_000_000, 4_000_000):
        with world() as (box, _):
            box.write("flood.py", FLOOD)
            began, peak = time.monotonic(), 0
            launch = box.start("--nproc-per-node", 8, "flood.py", lines // 8)
            until(lambda launch=launch: launch.raw)
            # Chosen once, since a worker that is exiting has no command line to be known by.
            ours = supervisors(launch, "flood.py")[:3]
            while launch.code is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in ours))
                time.sleep(0.1)
            seconds, next_line = time.monotonic() - began, [0] * 8
            for line in launch.wait(0).raw.splitlines():
                rank = int(line[1:2])
                assert line == b"[%d] %d %d %s end" % (rank, rank, next_line[rank], b"x" * 60), line
                next_line[rank] += 1
            assert sum(next_line) == lines
            print(
                f"  {lines:>9,} lines in {seconds:5.1f} s, none lost or torn, peak memory {peak / 2**20:.0f} MiB"
            )


def many_tasks():
    print("\ntasks that each print a line, on 4 workers")
    for count in (500, 5000):
        with world() as (box, _):
            box.write("tasks", "x\n" * count)
            began = time.monotonic()
            launch = box.start("--nproc-per-node", 4, "--each", "tasks", "--no-python", "echo")
            until(lambda launch=launch: launch.raw)
            top, peak = psutil.Process(launch.process.pid), 0
            ours = [top, keeper := top.children()[0], *keeper.children()]
            while launch.code is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in ours))
                time.sleep(0.05)
            assert f"{count:,} tasks finished" in launch.wait(0).err
            print(
                f"  {count:>5,} tasks in {time.monotonic() - began:.0f} s, peak memory {peak / 2**20:.0f} MiB"
            )


def planning():
    print("\n--dry-run of 4,096 lines")
    for gpus in (2, 8):
        with world() as (box, _):
            hosts = box.hosts(*(f"me@node{n}:0-{gpus - 1} port=2222  # rack {n // 32}" for n in range(4096)))
            seconds = []
            for _ in range(5):
                began = time.monotonic()
                assert f"{4096 * gpus:,} workers" in box.run(*hosts, "--dry-run").out
                seconds.append(time.monotonic() - began)
        median = statistics.median(seconds)
        print(f"  {gpus} GPUs on each: {median:.2f} s   target 2 s: {met(median < 2)}")


if __name__ == "__main__":
    run_cases([memory, idle, flood, many_tasks, planning])
