"""An op's sample inputs, taken apart so that they can be varied."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autotest._catalog.error_inputs import error_inputs
from autotest._catalog.names import torch_path
from autotest._catalog.opinfo import Subject, is_module
from autotest._core.objects.tree import leaves, with_leaves
from autotest._draw.choices import Kind
from autotest._draw.seeds import rewinding, seed_everything
from autotest._draw.values import DTYPES
from autotest._explore.parameters import parameter_at
from autotest._oracle.evidence.trace import raw_bytes
from autotest._program.replay import is_inexact
from autotest._proxy.case import running_case
from autotest._proxy.custom import dual
from autotest._proxy.modules import make_dual
from autotest._proxy.tensors.running import running

MOST_ELEMENTS = 100_000  # in one tensor of a sample
_LOW_LEVEL = re.compile(r"^(_[^_]|native_|torch\.)|_backward$")
Range = tuple[float, float]
SORTED: Range = (0, 0)  # in place of a range, for a tensor that came out of a sort


@dataclass(eq=False)
class Sample:
    """One call from an `OpInfo`, with what may be changed about its tensors."""

    info: Any
    function: Callable[..., Any]
    in_place: Callable[..., Any] | None
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    # By position among the leaves, for tensors that are just random. Any other may have a structure that the
    # op relies on, such as being sorted or positive definite, and so keeps its elements.
    ranges: dict[int, Range] = field(default_factory=dict)
    sorted: set[int] = field(default_factory=set)  # the positions of tensors that have to stay so
    must_raise: tuple[Any, str | None] | None = None  # the error's type, and a pattern in its message
    # By parameter, the numbers that any sample of the op gives it. They are known to be in its domain.
    numbers: dict[str, set[float]] = field(default_factory=dict)

    @cached_property
    def paths(self) -> list[str]:
        return [path for path, _ in leaves(self.arguments)]

    @cached_property
    def leaves(self) -> list[Any]:
        return [leaf for _, leaf in leaves(self.arguments)]

    @cached_property
    def tensors(self) -> dict[int, torch.Tensor]:
        return {at: leaf for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)}

    @cached_property
    def parameters(self) -> dict[int, str]:
        """For each leaf that is a plain number or a flag, the parameter that it is given for."""
        return {
            at: parameter_at(self.info, path, leaf)
            for at, (path, leaf) in enumerate(zip(self.paths, self.leaves, strict=True))
            if type(leaf) in (bool, int, float)
        }

    @cached_property
    def is_trusted(self) -> bool:
        """Whether the op may take its caller's word that the arguments fit, and write out of bounds if not.

        Low-level ops do, and those that are given a factorisation with its pivots.
        """
        structured = {
            is_inexact(tensor.dtype) for at, tensor in self.tensors.items() if at not in self.ranges
        }
        return len(structured) == 2 or bool(_LOW_LEVEL.search(self.info.name))

    @property
    def origins(self) -> dict[bytes, Range]:
        """The ranges of its tensors by their elements, which copies share."""
        found = self.ranges | dict.fromkeys(self.sorted, SORTED)
        return {raw_bytes(self.tensors[at]): bounds for at, bounds in found.items()}

    def note_origins(self, origins: dict[bytes, Range]) -> None:
        found = {at: origins.get(raw_bytes(tensor)) for at, tensor in self.tensors.items()}
        self.ranges = {at: bounds for at, bounds in found.items() if bounds and bounds != SORTED}
        self.sorted = {at for at, bounds in found.items() if bounds == SORTED}

    def holding(self, others: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with other leaves."""
        return with_leaves(self.arguments, iter(others))


class _RandomTensors(TorchFunctionMode):
    """Notes the range of each tensor that is drawn, by its elements, which copies share."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges: dict[bytes, Range] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("uniform_", "randint", "rand", "randn") and result.numel() <= MOST_ELEMENTS:
            numbers = [argument for argument in args if isinstance(argument, int | float)]
            numbers += [kwargs[key] for key in ("low", "high") if key in (kwargs or {})]
            fixed = {"rand": [0, 1], "randn": [-3, 3]}.get(name)
            low, high = fixed or [0, *(numbers or [1])][-2:]
            if low < high and math.isfinite(high - low):
                self.ranges[raw_bytes(result)] = low, high
        elif name in ("sort", "msort"):
            self.ranges[raw_bytes(result if name == "msort" else result[0])] = SORTED
        return result


@dataclass
class _ModuleOp:
    """Calls a new copy of the module. In a case, its parameters may get drawn layouts."""

    module: torch.nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, case = copy.deepcopy(self.module), running_case()
        if case is None:
            return module(*args, **kwargs)
        make_dual(module)
        if case.choices.pick("parameters.on", Kind.OPTIONAL, 2):
            module.to_global()  # type: ignore[operator]
        return module(*args, **kwargs)


def _module_samples(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        for example in info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=True, training=training
        ):
            if example.forward_input is not None:
                made, given = example.constructor_input, example.forward_input
                module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
                yield Sample(info, _ModuleOp(module), None, (tuple(given.args), dict(given.kwargs)))


def _callable(function: Any, users_own: bool) -> Any:
    """The user's own code is one step, and sees the target's tensors."""
    return dual(function) if users_own and function and not torch_path(function) else function


def _error_samples(info: Any, users_own: bool) -> Iterator[Sample]:
    for args, kwargs, error, pattern in error_inputs(info):
        yield Sample(
            info, _callable(info.op, users_own), None, (args, kwargs), must_raise=(error, pattern or None)
        )


def _op_samples(info: Any, dtype: torch.dtype, users_own: bool) -> Iterator[Sample]:
    function, in_place = _callable(info.op, users_own), _callable(info.inplace_variant, users_own)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    for given in info.sample_inputs_func(info, "cpu", dtype, differentiable and is_inexact(dtype)):
        fits = None if given.broadcasts_input else in_place
        yield Sample(info, function, fits, ((given.input, *given.args), dict(given.kwargs)))


def _try_out(sample: Sample) -> None:
    """Raises if a user's op does not take its own sample. Its cases would only be rejected, one by one."""
    for function in filter(None, [sample.function, sample.in_place]):
        copies = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in sample.leaves]
        args, kwargs = sample.holding(copies)
        try:
            with running(None), rewinding():
                function(*args, **kwargs)
        except Exception as error:
            # Not every sample fits in place, as when the result has another dtype.
            if function is sample.function or not isinstance(error, RuntimeError):
                raise


def is_usable(sample: Sample, gets_more: bool = False) -> bool:
    """`gets_more` says that its call will have tensors besides the sample's."""
    tensors = sample.tensors.values()
    return (bool(tensors) or gets_more) and all(
        tensor.layout is torch.strided
        and tensor.is_cpu
        and tensor.dtype in DTYPES
        and tensor.numel() <= MOST_ELEMENTS
        for tensor in tensors
    )


def supports(subject: Subject, dtype: torch.dtype) -> bool:
    return any(dtype in info.supported_dtypes("cpu") for info in subject.infos)


class Samples:
    """Makes each subject's samples on first use, the same in every process."""

    def __init__(self, subjects: list[Subject], seed: int, kept: int, errors: bool = False) -> None:
        """With `errors`, the samples are the calls that must raise."""
        self.subjects, self._seed, self.errors = subjects, seed, errors
        self.of = lru_cache(kept)(self._make)

    def _make(self, number: int, dtype: torch.dtype) -> list[Sample]:
        """The samples that have a dense tensor to distribute, simplest first."""
        subject, samples = self.subjects[number], list[Sample]()
        with running(None), rewinding(), _RandomTensors() as drawn:
            seed_everything(f"{self._seed}/{subject.name}")
            for info in subject.infos:
                own = subject.home is not None
                if self.errors:
                    samples += _error_samples(info, own)
                elif dtype in info.supported_dtypes("cpu"):
                    samples += (
                        _module_samples(info, dtype) if is_module(info) else _op_samples(info, dtype, own)
                    )
        samples = list(filter(is_usable, samples))
        for sample in () if self.errors else samples:
            sample.note_origins(drawn.ranges)
            if subject.home:
                _try_out(sample)
        return finished(samples)


def finished(samples: list[Sample]) -> list[Sample]:
    """The samples, simplest first, each knowing the numbers that the others give its parameters."""
    numbers: dict[int, dict[str, set[float]]] = {}
    for sample in (sample for sample in samples if not sample.must_raise):
        sample.numbers = numbers.setdefault(id(sample.info), {})
        for at, name in sample.parameters.items():
            sample.numbers.setdefault(name, set()).add(sample.leaves[at])
    return sorted(
        samples, key=lambda sample: (sum(t.ndim for t in sample.tensors.values()), len(sample.leaves))
    )
