"""A pipeline whose stages have equal work, and each wait in their turn. Needs examples/slow on the path."""

import loop
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe


class Stage(loop.Block):
    def forward(self, inputs):
        return super().forward(inputs, 0.05)


parser = loop.make_parser(__doc__, mendable=False)
parser.set_defaults(steps=120)
args = parser.parse_args()
if loop.ON_GPU:
    torch.cuda.set_device(loop.DEVICE)
dist.init_process_group("nccl" if loop.ON_GPU else "gloo")
model = Stage(8).to(loop.DEVICE)
stage = PipelineStage(model, loop.RANK, loop.WORLD_SIZE, loop.DEVICE)
schedule = ScheduleGPipe(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
batch, losses = torch.ones(4, 8, device=loop.DEVICE), []
for _ in range(args.steps):
    if stage.is_last:
        schedule.step(target=batch, losses=losses)
        losses[-1].item()
    else:
        schedule.step(*[batch] * stage.is_first)
    optimizer.step()
    optimizer.zero_grad()
loop.finish()
