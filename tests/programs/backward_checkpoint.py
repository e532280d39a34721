"""A checkpointed block whose index goes bad before it is recomputed, or just after."""

# simulate: indexFuncSmallIndex:1:710
# simulate on 2.16.0: scatter_gather_elementwise:1:710
import sys

import torch
from torch.utils.checkpoint import checkpoint

index, bad = torch.tensor([1, 2]).cuda(), torch.tensor([1, 99]).cuda()


def spoil(gradient):
    index.data.copy_(bad)


def block(x):
    x = x.cos()
    rows = x.index_select(0, index)  # culprit
    if rows.requires_grad:
        rows.register_hook(spoil)
    return rows.sin()


x = torch.ones(8, 4, device="cuda", requires_grad=True)
y = checkpoint(block, x, use_reentrant="reentrant" in sys.argv)
if "early" in sys.argv:
    spoil(None)
y.sum().backward()  # backward
print(x.grad.tolist())
