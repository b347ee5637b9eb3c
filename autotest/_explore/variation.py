"""From a sample to a call: other sizes, other elements and other arguments, all drawn as named choices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from autotest._core.objects.tree import leaves as leaves_of
from autotest._draw.aims import ORDINARY
from autotest._draw.choices import Kind
from autotest._draw.generators import draw_size
from autotest._draw.magnitudes import draw_scale
from autotest._draw.values import draw_values, sometimes_conjugated, whole_range
from autotest._explore.edits import OMITTED, Edit, edits_of, labels_to_ignore, telling_numbers
from autotest._explore.samples import MOST_ELEMENTS, Sample
from autotest._explore.sizes import TiedSizes, find_groups, largest_size, with_most_sizes
from autotest._program.replay import is_inexact
from autotest._proxy.case import Case
from autotest._proxy.tensors.running import running

_EDITED = 0.3  # the share of calls with a changed argument
_NO_RANGE = (-9, 9)  # what torch's `make_tensor` draws from if a sample names none
_MOST_EDITS = 8  # arguments of one call that may change
_groups: WeakKeyDictionary[Sample, list[TiedSizes]] = WeakKeyDictionary()
_edits: WeakKeyDictionary[Sample, list[Edit]] = WeakKeyDictionary()


@dataclass
class Variation:
    """A call in the making, on plain tensors. A change is kept only if the reference accepts it."""

    case: Case
    sample: Sample
    function: Callable[..., Any]
    prefix: str = ""  # of its choices' names
    given: dict[int, Any] = field(default_factory=dict)  # dual tensors in place of the sample's, by position
    keywords: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.leaves = self.sample.leaves

    def _arguments(self, leaves: list[Any], keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        args, kwargs = self.sample.holding(leaves)
        return args, {name: value for name, value in (kwargs | keywords).items() if value is not OMITTED}

    def _result(self, function: Callable[..., Any], leaves: list[Any], keywords: dict[str, Any]) -> Any:
        status = self.case.recorder.link.status
        # Odd arguments can crash plain torch, which is not the target's fault.
        status.update(phase="reference")
        copies = [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        args, kwargs = self._arguments(copies, keywords)
        state = torch.get_rng_state()
        try:
            with running(None):
                return function(*args, **kwargs)
        finally:
            torch.set_rng_state(state)
            status.update(phase="body")

    def _runs(self, function: Callable[..., Any], leaves: list[Any], keywords: dict[str, Any]) -> bool:
        try:
            result = self._result(function, leaves, keywords)
        except Exception:
            return False
        tensors = (leaf for _, leaf in leaves_of(result) if isinstance(leaf, torch.Tensor))
        return all(tensor.numel() <= MOST_ELEMENTS for tensor in tensors)

    def plain_result(self) -> Any:
        """What the call gives with the sample's elements. An error rejects the case."""
        with self.case.rejecting():
            return self._result(self.function, self.leaves, self.keywords)

    def accepts(self, leaves: list[Any], keywords: dict[str, Any] | None = None) -> bool:
        whole = [self.given[at].reference if at in self.given else leaf for at, leaf in enumerate(leaves)]
        return self._runs(self.function, whole, self.keywords | (keywords or {}))

    def draw_sizes(self) -> None:
        """Sizes that go with those of a given tensor follow it."""
        sample, sizes = self.sample, {}
        if sample not in _groups:
            _groups[sample] = find_groups(sample, lambda leaves: self._runs(sample.function, leaves, {}))
        for number, group in enumerate(_groups[sample]):
            bound = [
                self.given[at].shape[dim]
                for at, dim in group.slots
                if at in self.given and dim is not None and self.given[at].ndim == sample.tensors[at].ndim
            ]
            name, most = f"{self.prefix}size{number}", largest_size(sample, group)
            may_grow = most > group.size and number == self.case.choices.attempt % len(_groups[sample])
            drawn = partial(draw_size, self.case.choices, most, name, may_grow=may_grow)
            sizes[group] = bound[0] if bound and bound[0] else drawn()
        self.leaves = with_most_sizes(self.leaves, sizes, self.accepts)

    def draw_arguments(self) -> None:
        choices = self.case.choices
        if self.sample not in _edits:
            _edits[self.sample] = edits_of(self.sample)
        edits = _edits[self.sample]
        edits = edits[: _MOST_EDITS // 2] + edits[_MOST_EDITS // 2 :][-_MOST_EDITS // 2 :]
        edited = choices.rng.choice(edits) if edits and choices.rng.random() < _EDITED else None
        for number, edit in enumerate(edits):
            drawn = choices.rng.randint(1, len(edit.options)) if edit is edited else 0
            name, count = f"{self.prefix}arg{number}", len(edit.options) + 1
            if choice := choices.pick(name, Kind.ARGUMENT, count, partial(int, drawn)):
                self.change(edit.where, edit.options[choice - 1])

    def change(self, where: int | str, value: Any) -> None:
        """Give a leaf or a keyword another value, if the reference accepts that."""
        if isinstance(where, str):
            if self.accepts(self.leaves, {where: value}):
                self.keywords[where] = value
        elif self.accepts(changed := [*self.leaves[:where], value, *self.leaves[where + 1 :]]):
            self.leaves = changed

    def _with_a_number(self, at: int, name: str, values: torch.Tensor) -> torch.Tensor:
        """In some cases the first element, and every third after it, is one of the call's numbers."""
        choices, (low, high) = self.case.choices, self.sample.ranges[at]
        numbers = telling_numbers(self.sample, self.leaves)
        if is_inexact(values.dtype):
            numbers = [number for number in numbers if low <= number < high]
        else:  # integers that are never negative may be indices, which not every op checks
            labels = labels_to_ignore(self.sample, self.leaves)
            numbers = [number for number in numbers if type(number) is int and values.dtype.is_signed]
            numbers = [
                number for number in numbers if low < 0 or number in labels or low <= number <= values.max()
            ]
        if not numbers or self.sample.is_trusted:
            return values
        drawn = choices.rng.randint(1, len(numbers)) if choices.rng.random() < _EDITED else 0
        if not (choice := choices.pick(f"{name}.arg0", Kind.SPECIAL, len(numbers) + 1, lambda: drawn)):
            return values
        marked = values.clone(memory_format=torch.contiguous_format).resolve_conj()
        marked.view(-1)[::3] = torch.tensor(numbers[choice - 1]).to(values.dtype)
        return marked if self.accepts([*self.leaves[:at], marked, *self.leaves[at + 1 :]]) else values

    def _tensor(self, at: int, nonfinite: bool) -> Any:
        name, values, original = f"{self.prefix}tensor{at}", self.leaves[at], self.sample.tensors[at]
        if at in self.sample.ranges and values.numel():
            low, high = self.sample.ranges[at]
            if not is_inexact(values.dtype) and values.max() < original.max():  # they may be indices
                low, high = int(values.min()), int(values.max()) + 1
            special = nonfinite and is_inexact(values.dtype)
            choices, scale = self.case.choices, 1.0
            if (low, high) == _NO_RANGE and is_inexact(values.dtype):
                scale = draw_scale(choices, name, values.dtype, ORDINARY)  # the plan asks for the others
                self.case.recorder.trace.is_scaled |= scale != 1
            if scale != 1:
                low, high = whole_range(None, None)
            values = draw_values(choices, name, values.shape, values.dtype, low, high, special, scale)
            values = self._with_a_number(at, name, values)
        else:
            values = values.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
        values = sometimes_conjugated(self.case.choices, name, values)
        return self.case.new_tensor(values.requires_grad_(original.requires_grad), name)

    def arguments(self, nonfinite: bool) -> tuple[Any, dict[str, Any]]:
        """Draw the elements, which gives the arguments of the dual call."""
        drawn = (at for at in self.sample.tensors if at not in self.given and self.leaves[at] is not None)
        duals = {at: self._tensor(at, nonfinite) for at in drawn} | self.given
        return self._arguments([duals.get(at, leaf) for at, leaf in enumerate(self.leaves)], self.keywords)

    def call(self, nonfinite: bool = False) -> Any:
        args, kwargs = self.arguments(nonfinite)
        with self.case.rejecting():
            return self.function(*args, **kwargs)
