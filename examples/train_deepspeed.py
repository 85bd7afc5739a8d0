"""The same training with a DeepSpeed engine."""

import deepspeed
import torch
from common import BATCH, batches, make_model

deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
config = {"train_batch_size": BATCH, "gradient_clipping": 0}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for step, inputs, targets in batches(100, engine.global_rank, engine.world_size, engine.device):
    loss = torch.nn.functional.mse_loss(engine(inputs), targets)
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0 and step % 33 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}  on {engine.world_size} workers")

torch.distributed.barrier()
torch.distributed.destroy_process_group()
