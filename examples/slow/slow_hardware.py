"""A script without a fault, which shows a slow GPU or a slow link.

To make one: run another job on one of the GPUs, set SIMGPU_SLOW=1:1.15 on the simulator, or limit a link with tc.
"""

import loop

parser = loop.make_parser(__doc__, mendable=False)
parser.add_argument("--width", type=int, default=8, help="the gradients have about 136 bytes for each")
parser.add_argument("--seconds", type=float, default=0.1, help="how long a step computes")
args = parser.parse_args()
model, optimizer = loop.start(args.library, args.width)
for _ in range(args.steps):
    loop.take_step(model, optimizer, args.seconds)
loop.finish()
