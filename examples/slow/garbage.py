"""Each rank walks a large heap at moments of its own, while the others wait. The remedy is gc.freeze()."""

import gc
import random

import loop

args = loop.make_parser(__doc__).parse_args()
model, optimizer = loop.start(args.library)
samples = [[number] for number in range(500_000)]
if args.mended:
    gc.freeze()
moments = random.Random(loop.RANK)
for _ in range(args.steps):
    loop.take_step(model, optimizer)
    if moments.random() < 0.2:  # as often as a script that makes many objects sets it off
        gc.collect()  # culprit
loop.finish()
