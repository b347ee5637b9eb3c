"""Steps of several kernels, in which a pending sum stays pending for a while.

The target scales a pending sum, or adds to it, term by term, and each term rounds on its own. So a sum that
was zero is no longer quite zero, and `x - logsumexp(x)` no longer cancels. Perturbation shows neither.
"""

from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._oracle.rounding.discontinuities import has_few_digits
from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import differing, distance, epsilon
from autotest._oracle.tensors.difference import Difference, Run, attempt, still_open
from autotest._program.edges import Key

_TRIALS = 24


def accept_rounded_terms(run: Run, inputs: Mapping[Hashable, Whole], diffs: dict[Key, Difference]) -> None:
    """Clear the elements that lie among the reference's results, when its kernels round as terms would."""
    values = {key: whole.value for key, whole in inputs.items()}
    mode = _TermByTerm([whole for whole in inputs.values() if whole.terms])
    ends = {key: (diff.expected, diff.expected) for key, diff in diffs.items()}
    for _ in range(_TRIALS):
        with mode:
            results = attempt(run, values)
        if not mode.has_rounded:
            return
        for key, diff in still_open(diffs).items():
            answer, actual = results.get(key), diff.actual.value
            if answer is None or answer.shape != actual.shape:
                continue
            if _is_real(answer) and _is_real(actual):
                answer = answer.where(answer.isfinite() & diff.expected.isfinite(), diff.expected)
                ends[key] = ends[key][0].minimum(answer), ends[key][1].maximum(answer)
                diff.spread = max(diff.spread, distance(answer, diff.expected).max().item())
                answer = actual.clamp(*ends[key])
            diff.wrong &= differing(actual, answer, diff.precision, diff.strictness) | ~actual.isfinite()
        if not still_open(diffs):
            return


def _is_real(tensor: Any) -> bool:
    is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    return is_float and tensor.itemsize > 1 and tensor.layout is torch.strided


def _as_in(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _TermByTerm(TorchDispatchMode):
    """Follows the size of the terms through linear kernels, and moves each result by a rounding of those."""

    def __init__(self, pending: list[Whole]) -> None:
        super().__init__()
        self.has_rounded = False
        self._generator = torch.Generator().manual_seed(0)
        self._sizes: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        for whole in pending:
            if _is_real(whole.value):
                self._note(whole.value, whole.size_of_terms)

    def _note(self, tensor: torch.Tensor, size: torch.Tensor | None) -> None:
        storage = tensor.untyped_storage()
        if size is None:
            self._sizes.pop(storage, None)
        else:
            zeros = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=torch.float64)
            _as_in(self._sizes.setdefault(storage, zeros), tensor).copy_(size)

    def _size(self, operand: Any) -> torch.Tensor | None:
        memory = self._sizes.get(operand.untyped_storage()) if _is_real(operand) else None
        return None if memory is None else _as_in(memory, operand)

    def _size_of_result(self, name: str, args: Any, kwargs: Any) -> tuple[torch.Tensor | None, Any]:
        """The size of its terms, or None if it is not pending; and which of its elements round."""
        if name in ("clone", "_to_copy", "neg", "copy"):
            return self._size(args[name == "copy"]), False
        if name not in ("add", "sub", "mul", "div") or kwargs.get("rounding_mode"):
            return None, False
        first, second = sizes = [self._size(operand) for operand in args[:2]]
        if first is None and (second is None or name == "div"):
            return None, False
        one, two = (abs(arg) if size is None else size for arg, size in zip(args, sizes, strict=False))
        if name in ("add", "sub"):  # an operand that is not pending is first shared out, which rounds
            total = one + two * abs(kwargs.get("alpha", 1))
            return total, first is None or second is None or ~has_few_digits(total)
        if first is not None and second is not None:
            return None, False
        scaled = one * two if name == "mul" else one / two
        return scaled, ~has_few_digits(scaled)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        size, rounds = self._size_of_result(func.overloadpacket.__name__.rstrip("_"), args, kwargs)
        result = func(*args, **kwargs)
        if func.is_view or not _is_real(result):
            return result
        self._note(result, size)
        if size is not None and rounds is not False:
            self.has_rounded = True
            steps = torch.randint(-2, 3, result.shape, generator=self._generator) * rounds
            result.add_((size * steps * (epsilon(result.dtype) / 2)).nan_to_num(0, 0, 0))
        return result
