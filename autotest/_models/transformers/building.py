"""Make a tiny model and its batch, and see whether the plain model takes them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from autotest._recording.capture.internals import WatchingMode

ConfigArguments = dict[str, Any]  # the keyword arguments of a config, as JSON holds them

NOISE = 0.1  # on every weight, since zero biases and unit norms hide faults
LENGTH = 16  # of a sequence
MICRO_BATCHES = 2
_MOST_ELEMENTS = 20_000_000


class Rejected(Exception):
    """The plain model cannot be built or run. The message says why."""


@contextmanager
def rejecting(doing: str) -> Iterator[None]:
    """An error of the plain model says nothing about a parallel plan."""
    try:
        yield
    except Rejected:
        raise
    except Exception as error:
        raise Rejected(
            f"{doing} raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        ) from error


def make_config(model_type: str, settings: ConfigArguments) -> Any:
    with rejecting("its config"):
        return AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def skeleton(model_type: str, settings: ConfigArguments) -> Any:
    """The model without its weights."""
    config = make_config(model_type, settings)
    with rejecting("building the plain model"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def check_size(model: Any) -> None:
    sizes = {name: tensor.numel() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    if (total := sum(sizes.values())) > _MOST_ELEMENTS:
        raise Rejected(
            f"it still has {total:,} elements when shrunk, most of all in {max(sizes, key=sizes.__getitem__)}"
        )


def random_model(model_type: str, settings: ConfigArguments, seed: int) -> Any:
    """A finding's script makes the same weights in the same way."""
    config = make_config(model_type, settings)
    torch.manual_seed(seed)
    with rejecting("building the plain model"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    for tensor in model.state_dict(keep_vars=True).values():
        # A buffer that is not constant is a table, such as of decay rates, which has to agree with others.
        if tensor.is_floating_point() and (
            isinstance(tensor, torch.nn.Parameter) or len(tensor.unique()) == 1
        ):
            tensor.data += NOISE * torch.randn_like(tensor)
    return model


def random_ids(model: Any, rows: int, seed: int) -> torch.Tensor:
    return torch.randint(vocabulary(model), (rows, LENGTH), generator=torch.Generator().manual_seed(seed))


def vocabulary(model: Any) -> int:
    """How many tokens are valid both as inputs and as labels. A padded vocabulary has more rows."""
    sizes = [
        value
        for name, value in model.config.get_text_config().to_dict().items()
        if name.endswith("vocab_size")
    ]
    return min(filter(None, sizes), default=model.get_input_embeddings().num_embeddings)


def inputs_of(ids: torch.Tensor) -> dict[str, Any]:
    return {"input_ids": ids, "labels": ids, "use_cache": False}


class _AtenCalls(WatchingMode):
    """Lists the aten calls that run under it, with the shapes of their results."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, result.shape if isinstance(result, torch.Tensor) else None))
        return result


@dataclass(frozen=True)
class Trial:
    """What the plain model is made of and does. Two models that differ only in constants have equal ones."""

    modules: tuple[tuple[str, str], ...]
    weights: tuple[tuple[str, torch.Size], ...]
    calls: tuple[Any, ...]


def trial(model: Any) -> Trial:
    with rejecting("the plain model's forward pass"), torch.no_grad():
        inputs = inputs_of(random_ids(model, MICRO_BATCHES, 0))
        with _AtenCalls() as listing:
            loss = model(**inputs).loss
    if loss is None or not loss.isfinite():
        raise Rejected(f"the plain model's loss is {loss}")
    return Trial(
        tuple((name, type(module).__name__) for name, module in model.named_modules()),
        tuple((name, weight.shape) for name, weight in model.named_parameters()),
        tuple(listing.calls),
    )
