"""Every rank reads its batches itself, and computes nothing meanwhile. The remedy is a DataLoader with workers."""

import time

import loop
import torch


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return args.steps

    def __getitem__(self, index):
        time.sleep(0.08)  # culprit
        return index


args = loop.make_parser(__doc__).parse_args()
model, optimizer = loop.start(args.library)
workers = {"num_workers": 1, "multiprocessing_context": "fork"} if args.mended else {}
for _ in torch.utils.data.DataLoader(Pictures(), **workers):
    loop.take_step(model, optimizer)
loop.finish()
