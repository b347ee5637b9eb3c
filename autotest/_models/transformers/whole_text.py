"""Compare the plain model's decoding with one pass over each whole text, without a cache or padding.

That shows a fault which the parallel model shares, and which their comparison therefore cannot.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotest._models.transformers.batches import NEW_TOKENS, Generation, generate
from autotest._models.transformers.building import Rejected, rejecting

# The two ways to compute differ in their algorithms, so no rounding of one tells how far off the other is.
TOLERANCE = 1e-4  # of a token's logits in float32, relative to their norm

Outputs = dict[tuple[str, int], torch.Tensor]  # of one call of the model: by module, and its own call


@dataclass(frozen=True)
class Mismatch:
    """Where decoding first differs from the pass over the whole text."""

    op: str
    message: str
    way: str  # what it takes, such as "the static cache"
    has_ties_settled: bool = False  # the model calls `topk`


class NotCausal(Exception):
    """The model says that its tokens see later ones, so decoding cannot give what one pass gives."""


class _FirstOfEquals(TorchFunctionMode):
    """Makes `topk` take the first of equal scores. It may take any, and takes others in a longer row.

    Sparse attention has many such ties, since it chooses its keys by scores that have passed a ReLU.
    """

    was_called = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._topk if function in (torch.topk, torch.Tensor.topk) else function)(
            *args, **kwargs or {}
        )

    def _topk(
        self, input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Any:
        self.was_called, ordered = True, input.sort(dim=dim, descending=largest, stable=True)
        return torch.return_types.topk((ordered.values.narrow(dim, 0, k), ordered.indices.narrow(dim, 0, k)))


@contextmanager
def _watching(model: Any) -> Iterator[list[Outputs]]:
    calls: list[Outputs] = []
    counts: Counter[tuple[int, str]] = Counter()  # by the model's call and the module

    def keep(name: str, _: Any, __: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if calls and isinstance(first, torch.Tensor) and first.is_floating_point() and first.ndim > 2:
            calls[-1][name, counts[len(calls), name]] = first.clone()
            counts[len(calls), name] += 1

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: calls.append({})))
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield calls


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """That of the worst token. Both have their tokens on dimension 0."""
    gaps, sizes = ((tensor.flatten(1).norm(dim=1)) for tensor in (actual - expected, expected))
    return float((gaps / sizes.clamp(min=1e-30)).nan_to_num(torch.inf).max())


def _first_module(calls: list[Outputs], ends: list[int], whole: Outputs, row: int, length: int) -> str | None:
    """`ends` has the row's number of tokens after each call, and `length` that in the whole pass."""
    for outputs, end in zip(calls, ends, strict=False):
        for key, actual in outputs.items():
            expected, count = whole.get(key), min(actual.shape[1], end)
            if expected is None or expected.shape != (1, length, *actual.shape[2:]) or count < 1:
                continue
            if _error(actual[min(row, len(actual) - 1), -count:], expected[0, end - count : end]) > TOLERANCE:
                return key[0]
    return None


def _one_pass(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, Outputs]:
    with rejecting("the plain model's forward pass"), _watching(model) as calls:
        logits = model(input_ids=ids[None], attention_mask=torch.ones_like(ids[None]), use_cache=False).logits
    return logits[0], calls[0]


def _sees_later_tokens(model: Any, ids: torch.Tensor, logits: torch.Tensor) -> bool:
    return _error(_one_pass(model, ids[:-1])[0], logits[:-1]) > TOLERANCE


def _is_declared_bidirectional(model: Any) -> bool:
    owners = model.config.get_text_config(), *model.modules()
    return any(vars(owner).get("is_causal") is False for owner in owners)


@torch.no_grad()
def whole_text_mismatch(model: Any, generation: Generation) -> Mismatch | None:
    """`model` is in float32. Raises `Rejected` if it cannot generate so, or `NotCausal`."""
    if _mismatch(model, generation) is None:
        return None
    with _FirstOfEquals() as ties:
        mismatch = _mismatch(model, generation)
    return mismatch and replace(mismatch, has_ties_settled=ties.was_called)


def _mismatch(model: Any, generation: Generation) -> Mismatch | None:
    with rejecting("the plain model"), _watching(model) as calls:
        generated = generate(model, generation.batch, return_dict_in_generate=True, output_logits=True)
    if not torch.equal(generated.sequences, generation.text):
        raise Rejected("the plain model's generate does not take the tokens that it is given")
    decoded, prompt = torch.stack(generated.logits, 1), generation.mask.shape[1]
    chunk = generation.options.get("prefill_chunk_size", prompt)
    prefill = [*range(chunk, prompt, chunk), prompt]
    for row, mask in enumerate(generation.mask):
        padding = prompt - int(mask.sum())
        ids = generation.text[row, padding:-1]
        logits, whole = _one_pass(model, ids)
        errors = [
            _error(one[None], other[None])
            for one, other in zip(decoded[row], logits[-NEW_TOKENS:], strict=True)
        ]
        if (step := next((step for step, error in enumerate(errors) if error > TOLERANCE), None)) is None:
            continue
        way = "padding on the left" if padding else generation.cache
        if _sees_later_tokens(model, ids, logits):
            if _is_declared_bidirectional(model):
                raise NotCausal
            way = "a pass in which tokens see later ones"
        ends = [end - padding for end in (*prefill, *range(prompt + 1, prompt + step + 1))]
        op = _first_module(calls, ends, whole, row, len(ids)) or type(model).__name__
        when = f"in decoding step {step}" if step else "in the prefill"
        message = (
            f"{when}, the logits of row {row} differ from those of one pass over that row's whole text: "
            f"error {errors[step]:.2g}, allowed {TOLERANCE}\nthe output of {op} is the first to diverge\n"
            "the plain model does that too, so the plan is not to blame"
        )
        return Mismatch(op, message, way)
    return None
