"""Check one case: load the tiny model plain and in parallel as users do, and take both through a step."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DistributedConfig

from autotest._core.world import world
from autotest._engine.transport import take_from_rank_0
from autotest._models.arguments import checked_mesh
from autotest._models.check import run_check
from autotest._models.losses import Loss, Reach
from autotest._models.training import Training
from autotest._models.transformers.building import (
    MICRO_BATCHES,
    inputs_of,
    random_ids,
    random_model,
    rejecting,
)
from autotest._models.transformers.cases import ModelCase
from autotest._ranks.link import Level, Link
from autotest._recording.capture.values import tensors_in

LEARNING_RATE = 0.1


def _loaded(model: Any, case: ModelCase, link: Link, **options: Any) -> Any:
    """The model after a trip through a checkpoint. Only rank 0 saves, and the ranks may share no disk."""
    with tempfile.TemporaryDirectory(prefix="autotest-model-") as folder:
        model.save_pretrained(folder, save_original_format=case.original_format)
        sizes = {file.name: file.stat().st_size for file in Path(folder).iterdir()}
        for name, size in link.exchange(Level.STEP, "the checkpoint", sizes)[0].items():
            path = Path(folder, name)
            content = np.empty(size, np.uint8) if link.rank else np.fromfile(path, np.uint8)
            take_from_rank_0(link, torch.from_numpy(content))
            content.tofile(path)
        return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, **options).train()


def _accumulating(model: Any, batch: dict[str, Any]) -> None:
    for ids in batch["input_ids"].chunk(MICRO_BATCHES):
        (model(**inputs_of(ids)).loss / MICRO_BATCHES).backward()


@dataclass
class CaseModels:
    """The models of one case. Making it raises `Rejected` if the plain model does not take it."""

    case: ModelCase
    seed: int
    link: Link
    plain: Any = field(init=False)

    def __post_init__(self) -> None:
        self.dtype: torch.dtype = getattr(torch, self.case.dtype)
        model = random_model(self.case.model_type, self.case.settings, self.seed)
        with rejecting("saving and loading the plain model"):
            self.plain = _loaded(model, self.case, self.link, dtype=self.dtype)
        with rejecting("the plain model's backward pass"):
            output = model.train()(**inputs_of(random_ids(model, MICRO_BATCHES, self.seed)))
            output.loss.backward()
        # A balancing loss, or router logits without a batch dimension, cannot be put together from parts.
        self.needs_whole_batch = len(tensors_in(output)) > len(("loss", "logits"))
        self.parts = world.size if self.case.splits_batch and not self.needs_whole_batch else 1

    @property
    def rows(self) -> int:
        return MICRO_BATCHES * self.parts

    def run(self) -> None:
        def parallelize(model: Any, _: Any) -> Any:
            plan = DistributedConfig(**self.case.distributed(world.size))
            parallel = _loaded(model, self.case, self.link, dtype=self.dtype, distributed_config=plan)
            if self.parts > 1:  # as a training script does, so that each batch gets its own random numbers
                torch.manual_seed(self.seed + self.link.rank)
            return parallel

        training = Training(
            Loss(reach=Reach.OWN_LOSS),  # as in a finding's script
            # An accelerator's default is `foreach`, which cannot take a plan's mix of tensors and DTensors.
            lambda parameters: torch.optim.SGD(parameters, LEARNING_RATE, foreach=False),
            micro_batches=1 if self.needs_whole_batch else MICRO_BATCHES,
            step=_accumulating if self.needs_whole_batch else None,
        )
        axis = self.case.plan
        mesh = checked_mesh({axis: world.size}, axis if self.parts > 1 else None, None)
        batch = inputs_of(random_ids(self.plain, self.rows, self.seed))
        # All weights have noise already, and a finding's script has to make the same batch.
        run_check(self.plain, parallelize, [batch], mesh, training, adds_inputs=False, reports_all=True)
