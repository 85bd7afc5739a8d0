"""The same training with Lightning, which wants as many workers on every host."""

import os

import lightning
import torch
from common import batches, make_model


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def train_dataloader(self):
        return batches(100, self.global_rank, self.trainer.world_size)

    def training_step(self, batch):
        step, inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.model(inputs), targets)
        if self.global_rank == 0 and step % 33 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}  on {self.trainer.world_size} workers")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


# As under torchrun, Lightning must be told the shape of the job. It picks NCCL where there are GPUs.
trainer = lightning.Trainer(
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=1,
    barebones=True,
)
trainer.fit(Regression())
