"""4,096 ranks on 512 hosts, played by one process that speaks the agents' protocol to the real supervisor."""

import asyncio
import multiprocessing
import os
import socket
import tempfile
import time
from collections import defaultdict
from unittest import mock

from harness import met

from launcher import protocol as p
from launcher.agent.workers.statuses import StatusFeed, abridged
from launcher.cli.main import collect_rarely
from launcher.common.pipe import Pipe
from launcher.common.timing import BEAT_INTERVAL, real_time
from launcher.hosts.dialing import parse_hosts
from launcher.options.record import Command, Options
from launcher.output.console import Console
from launcher.protocol.channel import Channel
from launcher.supervisor.job import Job
from launcher.transport.dialer import Dialer
from launcher.transport.stream import Stream

HOSTS, SLOTS, CULPRIT = 512, 8, 2345
HEALTHY_SECONDS, STALL_TIMEOUT = 30, 5
STACK = [(f"/lib/site-packages/torch/m{n}.py", n, f"f{n}", False) for n in range(12)] + [
    ("/me/train.py", 41, "train", True)
]


class Agent:
    def __init__(self, connection, fault_at, fault):
        self.fault_at, self.fault = fault_at, fault
        self.channel, self.beats, self.ranks, self.peers, self.attempt = Channel(), 0, [], [], -1
        fd = connection.detach()
        self.pipe = Pipe(fd, fd, self.on_data)

    def on_data(self, data):
        for frame in self.channel.feed(data):
            if not isinstance(frame.message, p.Ack):
                for answer in self.answer(frame.message):
                    self.send(answer, frame.request)
                self.pipe.write(p.encode(p.Ack(self.channel.received), at=real_time()))
            if isinstance(frame.message, p.Exit):
                self.pipe.close()

    def send(self, message, request=0):
        self.channel.send(p.Frame(message, b"", request, real_time()))
        self.pipe.write(self.channel.take_outgoing())

    def answer(self, message):
        if isinstance(message, p.Open):
            address = (
                f"10.0.{message.agent // 250}.{message.agent % 250 + 1}"  # only ever compared, never dialled
            )
            card = p.Interface(
                name="eth0", address=address, prefix=16, first=True, speed=1, infiniband=False, physical=True
            )
            asyncio.get_running_loop().call_later(BEAT_INTERVAL * message.agent / HOSTS, self.beat)
            return [
                p.Hello(
                    "",
                    str(message.agent),
                    "python",
                    "/",
                    [],
                    [card],
                    None,
                    1,
                    True,
                    "0",
                    [],
                    identity={"pid": 1},
                )
            ]
        if isinstance(message, p.Reach):
            return [
                p.Reached(
                    [(host, dict.fromkeys(addresses, "")) for host, _, addresses in message.targets], []
                )
            ]
        if isinstance(message, p.Begin):
            self.attempt = message.attempt
            self.feeds = defaultdict(lambda: StatusFeed(message.status_every))
            self.peers = [(host, 0.2) for host, _, _ in message.peers]
        if isinstance(message, p.Start):
            self.ranks = [worker["rank"] for worker in message.workers]
            return [p.Started([(rank, 1000 + rank)]) for rank in self.ranks]
        if isinstance(message, p.Inspect):
            return [p.Inspected([self.snapshot(rank) for rank in self.ranks], [])]
        if isinstance(message, p.Stop):
            return [
                *(p.Exited(rank, -15, True, "", 0, {}) for rank in self.ranks),
                p.TornDown([], [], []),
                p.Drained(),
            ]
        return [p.Reserved(1, 2, "")] if isinstance(message, p.Reserve) else []

    def status(self, rank):
        worked = min(time.monotonic(), self.fault_at.value or 1e18)
        figures = {
            "progress_count": int(worked * 9),
            "steps": int(worked * 2),
            "sampled": worked,
            "waited": worked / 10,
        }
        lines = [("train.py", line, "train", 0.1) for line in range(8)]
        rest = {"step_seconds": 0.5, "waiting": rank != CULPRIT, "at": STACK[-1], "lines": lines}
        rest |= {"torch_version": "2.14.1", "backends": ["nccl"], "timeout": 600, "on_gpu": True, "blind": []}
        spent, step = [worked / 20, worked * 0.95, 0, 0, 0], figures["steps"]
        rest |= {"spent": spent, "spent_lately": spent, "stepped_for": step / 2, "step_seconds_lately": 0.5}
        rest |= {
            "places": [("train.py", line, "train", 1, worked / 5, 4) for line in range(5)],
            "memory": 1 << 30,
        }
        rest |= {
            "timings": [(1, step, 0.3, 0.01, 0.5, 0.1, 1 << 28)] * (step % 100 < 2),
            "device_waits": 0.02,
        }
        return {"rank": rank, "idle_seconds": time.monotonic() - worked, **figures, **rest}

    def snapshot(self, rank):
        reduce = {
            "kind": "collective",
            "op": "all_reduce",
            "group": "nccl:0",
            "seq": 9,
            "ranks": None,
            "label": "",
            "timeout": 600,
        }
        position = {"operations": [reduce] * (rank != CULPRIT), "reached": {"nccl:0": 9 - (rank == CULPRIT)}}
        return (
            abridged(self.status(rank))
            | position
            | {"stack": STACK, "source": "probe", "activity": "asleep", "pid": 1}
        )

    def beat(self):
        asyncio.get_running_loop().call_later(BEAT_INTERVAL, self.beat)
        self.beats += 1
        statuses = [self.feeds[rank].take(self.status(rank)) for rank in self.ranks] if self.beats % 2 else []
        beat = p.Beat(0, self.attempt, self.peers, list(filter(None, statuses)))
        self.pipe.write(p.encode(beat, at=real_time()))
        if self.fault == "crash" and self.fault_at.value and CULPRIT in self.ranks:
            self.ranks.remove(CULPRIT)
            self.fault_at.value = time.monotonic()
            self.send(p.Exited(CULPRIT, -11, False, "", 0, {}))


def play_agents(listener, fault_at, fault):
    async def serve():
        listener.setblocking(False)
        while True:
            Agent((await asyncio.get_running_loop().sock_accept(listener))[0], fault_at, fault)

    asyncio.run(serve())


class SocketStream(Stream):
    async def ended(self):
        pass

    def abort(self, agent_started=True):
        self.pipe.close()


async def coordinate(path, fault_at, fault):
    async def dial(*_):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        fd = connection.detach()
        return SocketStream(fd, fd)

    options = Options(command=Command("script", "train.py"), cpu=True, stall_timeout=STALL_TIMEOUT)
    job = Job.new(
        options, lambda: parse_hosts(f"sim[1-{HOSTS}] slots={SLOTS}", "hosts"), Console(lambda *_: None)
    )
    with mock.patch.object(Dialer, "dial", dial):
        running = asyncio.create_task(job.run())
        while not (job.attempt and len(job.attempt.state.statuses) == HOSTS * SLOTS):
            assert not running.done(), running.result()
            await asyncio.sleep(0.1)
        cpu = time.process_time()
        await asyncio.sleep(HEALTHY_SECONDS)
        load = (time.process_time() - cpu) / HEALTHY_SECONDS
        fault_at.value, state = time.monotonic(), job.attempt.state
        while state.stopping is None:
            await asyncio.sleep(0.005)
        delay = time.monotonic() - fault_at.value - STALL_TIMEOUT * (fault == "stall")
        assert (await running)["culprits"] == [CULPRIT]
    print(f"  {fault}: {load:.2f} of a core while healthy: {met(load < 0.5)}")
    print(f"  {fault}: verdict after {delay:.2f} s: {met(delay < 1)}")


def main():
    collect_rarely()  # as the command does
    print(f"\n{HOSTS * SLOTS:,} simulated ranks; targets: half a core, and a verdict within 1 s")
    for fault in ("stall", "crash"):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            os.environ |= {"XDG_STATE_HOME": folder, "LAUNCH_RUNTIME_DIR": folder}
            listener.bind(f"{folder}/agents")
            listener.listen(HOSTS)
            fault_at = multiprocessing.Value("d", 0, lock=False)
            agents = multiprocessing.get_context("fork").Process(
                target=play_agents, args=(listener, fault_at, fault)
            )
            agents.start()
            try:
                asyncio.run(coordinate(f"{folder}/agents", fault_at, fault))
            finally:
                agents.kill()


if __name__ == "__main__":
    main()
