"""Steps whose phases the script times by itself. Each rank prints the true shares. Needs examples/slow on the path.

Rank 0 computes longer than the others, who wait for it. On a GPU, the CPU waits for its device as computing.
"""

import collections
import contextlib
import gc
import io
import json
import time

import loop
import torch
import torch.distributed as dist

parser = loop.make_parser(__doc__, mendable=False)
parser.add_argument("--scale", type=float, default=1.0, help="a step takes about so many seconds")
args = parser.parse_args()
truth = collections.Counter()


@contextlib.contextmanager
def timed(phase):
    began = time.perf_counter()
    yield
    truth[phase] += time.perf_counter() - began


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return args.steps

    def __getitem__(self, index):
        with timed("input"):
            time.sleep(0.15 * args.scale)
        return index


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.15 * args.scale)
        return int, ()


class SlowToCollect:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.1 * args.scale)


def seconds_at_work():
    """For which this thread has been running, or ready to."""
    with open("/proc/thread-self/schedstat") as file:
        return sum(map(int, file.read().split()[:2])) / 1e9


model, optimizer = loop.start(args.library)
loop.take_step(model, optimizer, 0)
gc.freeze()
gc.disable()
loop.work = loop.work if loop.ON_GPU else timed("compute")(loop.work)
lag = 0.3 * args.scale * (loop.RANK != 0)
for _ in torch.utils.data.DataLoader(Samples()):
    with timed("checkpoint"):
        torch.save(SlowToSave(), io.BytesIO())
    SlowToCollect()
    with timed("gc"):
        gc.collect()
    truth["compute"] -= seconds_at_work()
    with timed("step"):
        loop.take_step(model, optimizer, 0.6 * args.scale - lag)
    truth["compute"] += seconds_at_work()
# A simulated device waits for the lag alone. A CPU waits whenever it neither works nor stands in for work.
steps = truth.pop("step")
truth["peers"] = lag * args.steps if loop.ON_GPU else steps - truth["compute"]
truth["compute"] = steps - truth["peers"]
print(json.dumps({"rank": dist.get_rank(), **{key: value / truth.total() for key, value in truth.items()}}))
loop.finish()
