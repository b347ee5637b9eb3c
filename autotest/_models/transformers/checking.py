"""Check one case: load the tiny model plain and in parallel as users do, and take both through its task."""

import copy
import tempfile
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DistributedConfig

from autotest._core.findings import Finding
from autotest._core.world import world
from autotest._engine.transport import take_from_rank_0
from autotest._models.arguments import checked_mesh
from autotest._models.check import run_check
from autotest._models.lockstep import Lockstep
from autotest._models.losses import Loss, Reach
from autotest._models.training import Training
from autotest._models.transformers.batches import Generation, generate, generations, plain_batch, ragged_batch
from autotest._models.transformers.building import MICRO_BATCHES, Rejected, random_model, rejecting
from autotest._models.transformers.cases import ModelCase
from autotest._models.transformers.whole_text import Mismatch, NotCausal, whole_text_mismatch
from autotest._proxy.case import required_case
from autotest._ranks.link import Level, Link
from autotest._recording.batches import part_of
from autotest._recording.capture.values import tensors_in
from autotest._recording.mesh import micro_axis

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
        return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, **options)


def _accumulating(model: Any, batch: dict[str, Any]) -> None:
    for number in range(MICRO_BATCHES):
        (model(**part_of(batch, [(micro_axis(MICRO_BATCHES), number)])).loss / MICRO_BATCHES).backward()


class CaseCheck(ABC):
    """The models and batches of one case. Making it raises `Rejected` if the plain model does not take it."""

    def __init__(self, case: ModelCase, seed: int, link: Link) -> None:
        self.case, self.seed, self.link = case, seed, link
        self.dtype: torch.dtype = getattr(torch, case.dtype)
        self.parts = 1  # how many ranks share each batch
        self.left_out: list[str] = []  # what is not compared, and why
        model = random_model(case.model_type, case.settings, seed)
        with rejecting("saving and loading the plain model"):
            self.plain = _loaded(model, case, link, dtype=self.dtype).train(not case.generates)

    @abstractmethod
    def run(self) -> None:
        """The body of the case's test."""

    @abstractmethod
    def remark(self, step: int) -> str:
        """What a finding in this step has to say of its batch. Steps count from 1."""

    def _share_batches(self, needs_whole_batch: bool) -> None:
        """A balancing loss, or router logits without a batch dimension, cannot be put together from parts."""
        if self.case.splits_batch and needs_whole_batch:
            self.left_out.append(
                "other batches on other ranks, since the model's output depends on the whole batch"
            )
        elif self.case.splits_batch:
            self.parts = world.size

    def _compare(self, batches: list[Any], training: Training) -> None:
        def parallelize(model: Any, _: Any) -> Any:
            plan = DistributedConfig(**self.case.distributed(world.size))
            parallel = _loaded(model, self.case, self.link, dtype=self.dtype, distributed_config=plan)
            if self.parts > 1:  # as a training script does, so that each batch gets its own random numbers
                torch.manual_seed(self.seed + self.link.rank)
            return parallel.train(self.plain.training)

        axis = self.case.plan
        mesh = checked_mesh({axis: world.size}, axis if self.parts > 1 else None, None)
        # All weights have noise already, and a finding's script has to make the same batches.
        run_check(
            self.plain, parallelize, batches, mesh, replace(training, adds_inputs=False), reports_all=True
        )


class TrainingCheck(CaseCheck):
    """One step of the optimizer for each batch."""

    def __init__(self, case: ModelCase, seed: int, link: Link) -> None:
        super().__init__(case, seed, link)
        trial = copy.deepcopy(self.plain).float()
        with rejecting("the plain model's backward pass"):
            output = trial(**plain_batch(trial, 1, seed))
            output.loss.backward()
        self._needs_whole_batch = len(tensors_in(output)) > len(("loss", "logits"))
        self._share_batches(self._needs_whole_batch)
        self.batches = [plain_batch(trial, self.parts, seed)]
        if case.is_thorough:
            try:
                with rejecting("the plain model"):
                    trial(**(batch := ragged_batch(trial, self.parts, world.size, seed))).loss.backward()
                self.batches.append(batch)
            except Rejected as why:
                self.left_out.append(f"a ragged batch of an odd length, since {why}")

    def run(self) -> None:
        training = Training(
            Loss(reach=Reach.OWN_LOSS),  # as in a finding's script
            # An accelerator's default is `foreach`, which cannot take a plan's mix of tensors and DTensors.
            lambda parameters: torch.optim.SGD(parameters, LEARNING_RATE, foreach=False),
            micro_batches=1 if self._needs_whole_batch else MICRO_BATCHES,
            step=_accumulating if self._needs_whole_batch else None,
        )
        self._compare(self.batches, training)

    def remark(self, step: int) -> str:
        if step == 1:
            return ""
        return "that step has an odd length, padding, ignored labels, and tokens at the edges of the shards"


class GenerationCheck(CaseCheck):
    """One call of `generate` for each kind of cache and prompt that the plain model takes."""

    def __init__(self, case: ModelCase, seed: int, link: Link) -> None:
        super().__init__(case, seed, link)
        with rejecting("the plain model's forward pass"), torch.no_grad():
            ids = plain_batch(self.plain, 1, seed)["input_ids"]
            self._share_batches(len(tensors_in(self.plain(input_ids=ids, use_cache=False))) > 1)
        wanted = generations(self.plain, self.parts, world.size, seed)[: None if case.is_thorough else 1]
        trials = None if link.rank else [self._trial(generation) for generation in wanted]
        self.generations: list[Generation] = []
        self.shared_fault: tuple[Generation, Mismatch] | None = None  # the first
        for generation, trial in zip(wanted, link.exchange(Level.STEP, "the trials", trials)[0], strict=True):
            self.generations += [generation] if trial["runs"] else []
            self.left_out += [trial["left_out"]] if trial.get("left_out") else []
            if trial.get("mismatch") and self.shared_fault is None:
                self.shared_fault = generation, Mismatch(**trial["mismatch"])
        self.left_out = list(dict.fromkeys(self.left_out))
        if not self.generations:
            raise Rejected(f"it cannot generate: {self.left_out[-1].partition(', since ')[2]}")

    def _trial(self, generation: Generation) -> dict[str, Any]:
        """On copies, since a model remembers the size of its last static cache."""
        try:
            if self.dtype != torch.float32:
                with rejecting("the plain model"):
                    generate(copy.deepcopy(self.plain), generation.batch)
            mismatch = whole_text_mismatch(copy.deepcopy(self.plain).float(), generation)
        except Rejected as why:
            return {"runs": False, "left_out": f"generating with {generation}, since {why}"}
        except NotCausal:
            return {"runs": True, "left_out": "one pass over the whole text, since tokens see later ones"}
        return {"runs": True, "mismatch": mismatch and vars(mismatch)}

    def run(self) -> None:
        self._compare([generation.batch for generation in self.generations], Training(Loss(), step=generate))
        if self.shared_fault:
            generation, mismatch = self.shared_fault
            ranks = Lockstep(required_case("autotest models").recorder)
            message = f"{mismatch.message}\nthat was with {generation}"
            ranks.report(mismatch.op, "value", message, list(range(world.size)))

    def is_shared(self, finding: Finding) -> bool:
        return self.shared_fault is not None and finding.message.startswith(self.shared_fault[1].message)

    def remark(self, step: int) -> str:
        return f"that was with {self.generations[step - 1]}"
