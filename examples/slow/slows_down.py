"""From step 120 on, the last rank's logging takes four times as long as the rest of a step."""

import time

import loop


def log(step):
    if step >= 120 and loop.RANK == loop.WORLD_SIZE - 1 and not args.mended:
        time.sleep(0.4)  # culprit


args = loop.make_parser(__doc__).parse_args()
model, optimizer = loop.start(args.library)
for step in range(args.steps):
    loop.take_step(model, optimizer)
    log(step)
loop.finish()
