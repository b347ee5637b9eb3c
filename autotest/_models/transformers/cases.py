"""The cases of one architecture: its tiny model as it is, and with each option changed that matters."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from autotest._core.findings import GENERATE, TRAIN
from autotest._models.transformers.building import (
    ConfigArguments,
    Rejected,
    Trial,
    check_size,
    make_config,
    random_model,
    skeleton,
    trial,
)
from autotest._models.transformers.options import other_values, unset_values
from autotest._models.transformers.widths import values_of


@dataclass(frozen=True)
class ModelCase:
    """One tiny model under one plan. It is one test of the report."""

    model_type: str
    settings: ConfigArguments
    option: str = ""  # what sets it apart from the architecture's first case, as `name=value`
    plan: str = ""
    task: str = TRAIN
    dtype: str = "float32"
    loading: dict[str, Any] = field(default_factory=dict)  # further arguments of `DistributedConfig`
    original_format: bool = True  # the checkpoint is laid out as on the hub, and is converted while it loads
    varied: str = ""  # the name of the config's option that it changes

    @property
    def generates(self) -> bool:
        return self.task == GENERATE

    @property
    def is_thorough(self) -> bool:
        """Whether it gets every kind of batch, and not only the first.

        The size of the vocabulary needs tokens at the edges of its shards. A generation's first has those.
        """
        return not self.varied or (self.varied == "vocab_size" and not self.generates)

    @property
    def subject(self) -> str:
        return f"{self.plan},{GENERATE}" if self.generates else self.plan

    @property
    def id(self) -> str:
        return f"{self.model_type}[{','.join(filter(None, [self.subject, self.option]))}]"

    def labelled(self, option: str) -> "ModelCase":
        return replace(self, option=",".join(filter(None, [self.option, option])))

    def converted(self) -> "ModelCase":
        """The case with a checkpoint that needs no conversion."""
        return replace(self, original_format=False).labelled("save_original_format=False")

    def distributed(self, ranks: int) -> dict[str, Any]:
        """The arguments of `DistributedConfig`. The ranks of a tensor-parallel group share one batch."""
        if self.plan != "ep":
            return {f"{self.plan}_size": ranks}
        if "fsdp_size" in self.loading:
            return {"ep_size": ranks, **self.loading}
        return {"tp_size": ranks, "ep_size": ranks, "tp_plan": {}, **self.loading}

    @property
    def splits_batch(self) -> bool:
        return "fsdp_size" in self.distributed(1)


def other_loadings(case: ModelCase, ranks: int, has_tp_plan: bool) -> Iterator[ModelCase]:
    """Expert parallelism is used with the dense layers whole, split or under FSDP, and in two ways."""
    if case.plan == "ep":
        others: list[tuple[str, Any]] = [("tp_plan", "auto")] if has_tp_plan else []
        others += [("fsdp_size", ranks), ("ep_implementation", "all_reduce")]
        for name, value in others:
            yield replace(case, loading={name: value}).labelled(f"{name}={value}")


def _changed(case: ModelCase, config: Any, change: ConfigArguments) -> ModelCase:
    """The case with other settings for its text model."""
    inner = next((name for name, value in vars(config).items() if value is config.get_text_config()), None)
    own = {inner: case.settings.get(inner, {}) | change} if inner else change
    return replace(case, settings=case.settings | own)


def candidates(base: ModelCase, ranks: int) -> list[ModelCase]:
    """One for each other value of an option, and one with a vocabulary that does not divide."""
    config = make_config(base.model_type, base.settings)
    text = config.get_text_config()
    changes = [(name, value, {name: value}) for name, value in other_values(text, ranks)]
    if size := getattr(text, "vocab_size", None):
        equal = [name for name, value in values_of(text).items() if "vocab_size" in name and value == size]
        changes.append(("vocab_size", size + 1, dict.fromkeys(["vocab_size", *equal], size + 1)))
    return [
        replace(_changed(base, config, change), varied=name).labelled(f"{name}={value}")
        for name, value, change in changes
    ]


def trial_of(case: ModelCase) -> Trial:
    """Raises `Rejected` if the plain model does not take the case."""
    check_size(skeleton(case.model_type, case.settings))
    return trial(random_model(case.model_type, case.settings, 0))


def tried_out(case: ModelCase, base: Trial, ranks: int) -> ModelCase | str | None:
    """The case if its option changes the modules or the forward pass; or why the plain model rejects it.

    A switch may turn on a part whose sizes are unset, so a rejected one is tried again with those.
    """
    try:
        return case if trial_of(case) != base else None
    except Rejected as why:
        with suppress(Rejected):
            config = make_config(case.model_type, case.settings)
            if case.option.endswith("=True") and (sizes := unset_values(config.get_text_config(), ranks)):
                trial_of(filled := _changed(case, config, sizes))
                return filled
        return str(why)
