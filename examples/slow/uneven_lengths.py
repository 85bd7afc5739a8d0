"""Each rank draws sequences of its own length, so all wait for the longest. The remedy is to batch by length."""

import random

import loop

args = loop.make_parser(__doc__).parse_args()
model, optimizer = loop.start(args.library)
for step in range(args.steps):
    lengths = random.Random(step).sample([256, 2048] * loop.WORLD_SIZE, 2 * loop.WORLD_SIZE)
    length = lengths[0 if args.mended else loop.RANK]
    loop.take_step(model, optimizer, seconds=length / 10_000)
loop.finish()
