"""See the decisions of a forward pass: its random draws, its samples, and choices such as a router's top k.

Two right runs may decide differently. So the parallel side's decisions are recorded, and the plain side
follows them. They are read at the level of aten calls, so that functional dropout and the dropout inside
attention are seen too.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autotest._recording.capture import internals

_DRAWS = {  # the ops that fill a tensor with random numbers, by their distribution and its parameters
    "bernoulli": ("bernoulli", "p"),
    "uniform": ("uniform", "from", "to"),
    "rand": ("uniform",),
    "normal": ("normal", "mean", "std"),
    "randn": ("normal",),
    "exponential": ("exponential", "lambd"),
    "randint": ("integers", "low", "high"),
}
_CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min")


@dataclass
class Decision:
    """One random draw, or one choice of indices."""

    label: str  # the same for calls that correspond to each other, such as "bernoulli(0.9)"
    outcome: torch.Tensor  # the random numbers, or the indices
    # The tensor that is masked, or the scores. Its values tell how the outcome is split.
    guide: torch.Tensor | None = None
    dim: int | None = None  # along which a choice chooses
    settle: Callable[[], Any] = lambda: None  # brings the op's other results in line with a changed outcome
    choose: Callable[[torch.Tensor], torch.Tensor] | None = None  # makes the choice again, on other scores
    is_ordered: bool = True
    is_sample: bool = False  # the indices are drawn, with the guide as their probabilities


def mask_label(kept: float) -> str:
    return f"bernoulli({kept:.6g})"


def _draw(name: str, given: dict[str, Any], result: Any, guide: torch.Tensor | None) -> Decision | None:
    if name == "native_dropout" and given["train"] is not False and 0 < (p := given["p"]) < 1:
        (output, mask), x = result, given["input"]
        return Decision(mask_label(1 - p), mask, x, settle=lambda: output.copy_(x * mask / (1 - p)))
    if name == "multinomial":
        chances = given["self"]
        label = f"multinomial({given['num_samples']} of {chances.shape[-1]})"
        return Decision(label, result, chances, chances.ndim - 1, is_sample=True)
    if (row := _DRAWS.get(name.removesuffix("_like").rstrip("_"))) is None:
        return None
    if any(isinstance(given.get(key), torch.Tensor) for key in ("mean", "std")):
        return None
    numbers = [f"{given[key]:.6g}" for key in row[1:] if isinstance(given.get(key), int | float)]
    numbers = [] if numbers == ["0", "1"] else numbers
    return Decision(
        f"{row[0]}({', '.join(numbers)})", result, guide if name.endswith("_") else given.get("self")
    )


def _choice(op: Any, given: dict[str, Any], result: Any) -> Decision | None:
    scores, name = given["self"], op.overloadpacket.__name__
    if not isinstance(given.get("dim"), int) or not scores.is_floating_point() or not scores.ndim:
        return None
    dim = given["dim"] % scores.ndim

    def indices(of: Any) -> torch.Tensor:
        found = of if isinstance(of, torch.Tensor) else of[1]
        return found if found.ndim == scores.ndim else found.unsqueeze(dim)

    def settle() -> None:
        if not isinstance(result, torch.Tensor):
            result[0].copy_(scores.gather(dim, indices(result)).view_as(result[0]))

    options = {key: value for key, value in given.items() if key != "self"}
    details = [f"{given['k']} of " if name == "topk" else "", str(scores.shape[dim])]
    if given.get("largest") is False:
        details.append(", smallest")
    if given.get("descending"):
        details.append(", descending")
    label, is_ordered = f"{name}({''.join(details)})", given.get("sorted", True)
    return Decision(
        label, indices(result), scores, dim, settle, lambda others: indices(op(others, **options)), is_ordered
    )


@functools.cache
def _may_decide(op: Any) -> bool:
    name = getattr(op, "overloadpacket", op).__name__
    return _is_random(op) or name in _CHOICES or name == "empty_like"


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


class DecisionMode(internals.ModelOnlyMode):
    """While it is entered, `on_decision` hears of each decision, and may overwrite its outcome."""

    def __init__(
        self, on_decision: Callable[[Decision], None], on_other_draw: Callable[[str], None] | None = None
    ) -> None:
        """`on_other_draw` gets the name of an op that used the CPU's generator in a way that is not seen."""
        super().__init__()
        self._on_decision, self._on_other_draw = on_decision, on_other_draw
        self._empty: tuple[Any, Any] = None, None  # the last `empty_like`, which dropout fills, and its model

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _may_decide(op):
            return op(*args, **kwargs)
        name, is_random = getattr(op, "overloadpacket", op).__name__, _is_random(op)
        state = torch.get_rng_state() if is_random and self._on_other_draw else None
        result = op(*args, **kwargs)
        if name == "empty_like":
            self._empty = result, args[0]
        if not is_random and (
            name not in _CHOICES or op.namespace != "aten" or kwargs.keys() & {"out", "values"}
        ):
            return result
        given, (empty, model) = internals.named_arguments(op, args, kwargs), self._empty
        guide = model if empty is result else None
        if decision := _draw(name, given, result, guide) if is_random else _choice(op, given, result):
            if not internals.is_fake(decision.outcome):
                self._on_decision(decision)
        elif self._on_other_draw and state is not None and not torch.equal(state, torch.get_rng_state()):
            self._on_other_draw(name)
        return result
