"""Lightning starts the second rank itself. That one, or the first, goes wrong in the way that the arguments name."""

import os
import signal
import sys
import time

import lightning
import torch

fault, culprit = sys.argv[1], int(sys.argv[2])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, step):
        if step == 5 and self.global_rank == culprit:
            FAULTS[fault]()
        return self.layer(batch).sum()

    def on_train_batch_end(self, *_):
        if fault == "slow":
            print(f"step on rank {self.global_rank}\n", end="")
            time.sleep(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


FAULTS = {
    "none": lambda: None,
    "slow": lambda: None,
    "asleep": lambda: time.sleep(3600),
    "raises": lambda: int("a bad batch"),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
}
loader = torch.utils.data.DataLoader(torch.ones(80, 4), batch_size=2, num_workers=1)
saves = lightning.pytorch.callbacks.OnExceptionCheckpoint(".")
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=1,
    callbacks=[saves] if fault == "slow" else [],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), loader)
