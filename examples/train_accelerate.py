"""The same training with accelerate, which picks NCCL where there are GPUs."""

import torch
from accelerate import Accelerator
from common import batches, make_model

accelerator = Accelerator()
model = make_model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))

for step, inputs, targets in batches(
    100, accelerator.process_index, accelerator.num_processes, accelerator.device
):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    if accelerator.is_main_process and step % 33 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}  on {accelerator.num_processes} workers")

accelerator.wait_for_everyone()
accelerator.end_training()
