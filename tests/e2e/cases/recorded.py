"""Saves the recordings of a right plan and of a faulty one, under `right` and `faulty`.

`tests/fixtures/recording-1` is the faulty one's folder, as format 1 has it.
"""

from pathlib import Path

import pytest
import torch
from torch import nn
from training_plans.nets import split_by_hand, summed

from autotest import globaltest
from autotest._models.arguments import checked_mesh
from autotest._models.check import run_check
from autotest._models.losses import Loss
from autotest._models.training import Training


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(2, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.drop = nn.Dropout(0.25)

    def forward(self, x):
        y = self.down(self.up(self.drop(self.first(x))).tanh())
        return y, torch.view_as_complex(y.detach()), len(x)


@pytest.mark.parametrize("name", ["right", "faulty"])
@globaltest
def test_plan(name):
    def plan(model, mesh):
        split_by_hand(model, going_back=summed if name == "right" else torch.clone)

    mesh, training = checked_mesh(None, None, None), Training(Loss(), torch.optim.AdamW)
    run_check(Tiny(), plan, [torch.randn(4, 2)], mesh, training, steps=2, record_in=Path(name))
