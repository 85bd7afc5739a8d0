"""Rank 0 keeps every checkpoint. Give it a folder with some 100 MiB free. Mended, it keeps the latest three."""

import os

import loop
import torch

parser = loop.make_parser(__doc__)
parser.add_argument("--folder", default=".")
parser.set_defaults(steps=600)
args = parser.parse_args()
model, optimizer = loop.start(args.library)
for step in range(args.steps):
    loop.take_step(model, optimizer)
    if loop.RANK == 0 and step % 5 == 0:
        name = f"checkpoint-{step % 15 if args.mended else step}.pt"
        torch.save(torch.ones(1 << 16), os.path.join(args.folder, name))
loop.finish()
