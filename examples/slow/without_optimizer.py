"""In a loop that has no torch optimizer, the last rank takes three times as long as the others, for 20 s."""

import time

import loop
import torch
import torch.distributed as dist

parser = loop.make_parser(__doc__)
parser.set_defaults(steps=130)
args = parser.parse_args()
dist.init_process_group("gloo")
total = torch.ones(1)
for _ in range(args.steps):
    time.sleep(0.05)
    if loop.RANK == loop.WORLD_SIZE - 1 or args.mended:
        time.sleep(0.1)  # culprit
    dist.all_reduce(total.zero_())
loop.finish()
