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


model, optimizer = loop.start(args.library)
loop.take_step(model, optimizer, 0)
gc.freeze()
gc.disable()
own = (0.6 if loop.RANK == 0 else 0.3) * args.scale
for _ in torch.utils.data.DataLoader(Samples()):
    with timed("checkpoint"):
        torch.save(SlowToSave(), io.BytesIO())
    SlowToCollect()
    with timed("gc"):
        gc.collect()
    with timed("step"):
        loop.take_step(model, optimizer, own)
truth["compute"] = own * args.steps
truth["peers"] = truth.pop("step") - truth["compute"]
print(json.dumps({"rank": dist.get_rank(), **{key: value / truth.total() for key, value in truth.items()}}))
loop.finish()
