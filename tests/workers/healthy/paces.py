"""Healthy jobs whose pace is not even. Needs examples/slow on the path."""

import io
import random
import time

import loop
import torch
import torch.distributed as dist

KINDS = ["evaluation", "warm-up", "cache", "checkpoints", "accumulation", "jitter", "epochs"]
parser = loop.make_parser(__doc__, mendable=False)
parser.add_argument("kinds", nargs="+", choices=KINDS)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
shared, own = random.Random(args.seed), random.Random(args.seed * 100 + loop.RANK + 1)
period = shared.randrange(50, 110)


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def evaluate():
    """Mostly input, with a collective for each batch."""
    for _ in torch.utils.data.DataLoader(Samples(shared.randrange(30, 120), 0.04)):
        loop.work(0.01)
        dist.all_reduce(score)
        score.item()


def save_checkpoint():
    if loop.RANK == 0:
        torch.save(torch.ones(1), io.BytesIO())
        time.sleep(3)
    dist.barrier()


model, optimizer = loop.start(args.library)
cache, score = [], torch.zeros(1, device=loop.DEVICE)
for step in range(args.steps):
    seconds, is_pause = 0.1, step % period == period - 1
    if "warm-up" in args.kinds and step < 8:
        time.sleep(own.uniform(0.2, 1.2))
    if "cache" in args.kinds and step < 80:
        list(torch.utils.data.DataLoader(Samples(1, 0.06 * (1 - step / 80))))
        cache.append(torch.ones(1 << 19, device=loop.DEVICE))
    if "jitter" in args.kinds:
        seconds *= shared.uniform(0.6, 1.4) * own.uniform(0.93, 1.07)
    if "epochs" in args.kinds and is_pause:
        list(torch.utils.data.DataLoader(Samples(1, own.uniform(0.5, 1.5))))
    if "accumulation" in args.kinds and args.library == "ddp":
        seconds /= 2
        with model.no_sync():
            model(torch.ones(1, 8, device=loop.DEVICE), seconds).backward()
    loop.take_step(model, optimizer, seconds)
    if "evaluation" in args.kinds and is_pause:
        evaluate()
    if "checkpoints" in args.kinds and is_pause:
        save_checkpoint()
loop.finish()
