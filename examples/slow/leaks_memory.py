"""The last rank keeps a tensor from each step, on its GPU if it has one. Mended, it keeps only the latest fifty."""

import collections

import loop
import torch

parser = loop.make_parser(__doc__)
parser.add_argument("--megabytes", type=int, default=8, help="how large each is")
parser.set_defaults(steps=600)
args = parser.parse_args()
model, optimizer = loop.start(args.library)
outputs = collections.deque(maxlen=50 if args.mended else None)
for _ in range(args.steps):
    loop.take_step(model, optimizer)
    output = torch.ones(args.megabytes << 18, device=loop.DEVICE)
    if loop.RANK == loop.WORLD_SIZE - 1:
        outputs.append(output)
loop.finish()
