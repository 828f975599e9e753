"""A small net for sequences of any length, and the input that it is exported with."""

import torch
from torch import nn


class Pool(nn.Module):
    """The mean over time, damped for sequences of under 16 steps."""

    def forward(self, x):
        return x.sum(1) / max(x.shape[1], 16)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.head = nn.Linear(8, 32), Pool(), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.pool(self.embed(x).relu()))


torch.manual_seed(0)
model, example = Net().eval(), (torch.randn(2, 12, 8),)
