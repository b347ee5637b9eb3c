"""A small network and its rows, for the trainers that take any module."""

import torch
from settings import DROPOUT, ROWS, setting
from torch import nn
from torch.utils.checkpoint import checkpoint

RECOMPUTE = setting("RECOMPUTE", "no", "yes", "reentrant")
# `shared` calls one block twice. `branch` has a layer that only the first step uses.
NETWORK = setting("NETWORK", "plain", "shared", "branch")


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(6, 15)
        self.block = nn.Sequential(nn.Linear(15, 15), nn.Tanh(), nn.Dropout(DROPOUT))
        self.branch = nn.Linear(15, 15) if NETWORK == "branch" else None
        self.last = nn.Linear(15, 1)

    def forward(self, features: torch.Tensor, is_first_step: bool = True) -> torch.Tensor:
        hidden = self.first(features)
        for _ in range(2 if NETWORK == "shared" else 1):
            if RECOMPUTE == "no":
                hidden = self.block(hidden)
            else:
                hidden = checkpoint(self.block, hidden, use_reentrant=RECOMPUTE == "reentrant")
        if self.branch is not None and is_first_step:
            hidden = hidden + self.branch(hidden)
        return self.last(hidden)


def rows() -> list[tuple[torch.Tensor, torch.Tensor]]:
    features = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(0))
    return list(zip(features, 3 * features.sum(1, keepdim=True).sin(), strict=True))
