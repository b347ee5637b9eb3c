"""Collect valid calls of aten ops, by watching torch's own samples run forward and backward."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotest._catalog.opinfo import Subject, optim_db, select, users_infos
from autotest._catalog.overloads import by_name, family_of
from autotest._core.objects.tree import leaves_of_type, map_leaves
from autotest._draw.seeds import rewinding, seed_everything
from autotest._explore.samples import Range, Sample, Samples
from autotest._oracle.evidence.trace import raw_bytes

_MOST_SAMPLES = 60  # of one `OpInfo` name
GRADIENTS: Range = (-2, 2)
# Families of aten ops that torch's samples reach under quite another name.
_REACHED_BY = {
    r"upsample_.*": "interpolate upsample_bilinear2d_aa",
    r"convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d",
    r"fft_c2c": "fft_fft fft_fftn",
    r"fft_r2c": "fft_rfft fft_rfftn",
    r"fft_c2r": "fft_irfft fft_irfftn",
    r"nll_loss(2d)?": "nll_loss cross_entropy",
    r"embedding_dense": "embedding",
    r"index": "getitem",
    r"index_put_impl": "index_put",
    r"local_scalar_dense": "item",
    r"linalg_check_errors": "linalg_inv",
    r"linalg_matrix_exp": "matrix_exp",
    r"(unsafe_)?view": "view unflatten flatten",
    r"to_copy|convert_element_type": "to double long bool",
    r"batch_norm.*": "batch_norm batch_norm_legit batch_norm_with_update",
    r"i?lshift": "bitwise_left_shift",
    r"i?rshift": "bitwise_right_shift",
    r"i?xor": "bitwise_xor",
    r"bessel_i[01]e?|erfcx|ndtri|zeta|(spherical_)?bessel_j[01]": r"special_\g<0>",
    r"slice|select": r"\g<0> narrow",
    r"(reflection|replication)_pad.d": "pad",
    r"rrelu_with_noise": "rrelu",
    r"fused_rms_norm": "rms_norm",
    r"linalg__powsum|powsum": "linalg_vector_norm",
}


@dataclass
class ValidCall:
    """Arguments that an op accepts. Without `op`, they are a sample's own, and have no names."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    ranges: dict[bytes, Range] = field(
        default_factory=dict
    )  # of tensors that are just random, by their bytes

    @property
    def named(self) -> dict[str, Any]:
        return by_name(self.op, self.args, self.kwargs)


def stem_of(name: str) -> str:
    """What the names of a function, of its kernels and of their backward ops have in common."""
    family = family_of(name).strip("_")
    return re.sub(r"^native_|(_with_indices)?(_forward|_backward(_data)?)?$", "", family)


def plain_copy(nest: Any) -> Any:
    return map_leaves(lambda x: x.detach().clone() if isinstance(x, torch.Tensor) else x, nest)


class _Listener(TorchDispatchMode):
    """Keeps each call that returns, with its arguments as they were before."""

    def __init__(self, ranges: dict[bytes, Range]) -> None:
        super().__init__()
        self.calls: list[ValidCall] = []
        self._ranges = ranges

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, named = plain_copy((tuple(args), kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self.calls.append(ValidCall(func, given, named, self._ranges))
        return result


@cache
def _by_stem() -> dict[str, list[Subject]]:
    found: dict[str, list[Subject]] = {}
    for subject in select(()):
        aliases = (alias.name for info in subject.infos for alias in info.aliases)
        for name in (subject.name, *aliases):
            short = re.sub(r"^(nn\.functional|torch\.ops\.aten)\.", "", name).replace(".", "_")
            own = found.setdefault(stem_of(short), [])
            if not any(other is subject for other in own):
                own.append(subject)
    return found


class Harvest:
    """Finds the calls that may tell how to call an op. They depend on the op and the seed alone."""

    def __init__(self, seed: int, ops_from: Sequence[str]) -> None:
        self._seed = seed
        self._own = [subject for given in ops_from for subject in users_infos(given)]
        self._calls: dict[tuple[str, str | None, torch.dtype], list[ValidCall]] = {}

    def related(self, op: Any, dtype: torch.dtype) -> list[ValidCall]:
        stem = stem_of(str(op))
        if stem.startswith("fused_") and (
            calls := list(_optimizer_calls(stem.removeprefix("fused_"), dtype))
        ):
            return calls
        stems = [stem, stem.removesuffix("_copy")]
        for pattern, others in _REACHED_BY.items():
            stems += match.expand(others).split() if (match := re.fullmatch(pattern, stem)) else ()
        subjects = [subject for name in dict.fromkeys(stems) for subject in _by_stem().get(name, ())]
        is_torchs = op.namespace in ("aten", "prims")
        own = [call for subject in self._own for call in self._of_subject(subject, dtype) if call.op is op]
        if not is_torchs:
            return own
        return own + [call for subject in subjects for call in self._of_subject(subject, dtype)]

    def _of_subject(self, subject: Subject, dtype: torch.dtype) -> list[ValidCall]:
        if (key := (subject.name, subject.home, dtype)) not in self._calls:
            samples = Samples([subject], self._seed, 0).of(0, dtype)
            with rewinding():
                seed_everything(f"{self._seed}/{subject.name}/calls")
                kept = torch.randperm(len(samples))[:_MOST_SAMPLES].sort().values.tolist()
                self._calls[key] = [call for at in kept for call in _calls_of(samples[at])]
        return self._calls[key]


def _calls_of(sample: Sample) -> list[ValidCall]:
    ranges = sample.origins
    copies = [
        x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
        for x in sample.leaves
    ]
    (args, kwargs), forward, drawn = sample.holding(copies), _Listener(ranges), dict[bytes, Range]()
    # What a backward op gets besides the gradient belongs together, and so keeps its elements.
    backward, own = _Listener(drawn), ValidCall(None, plain_copy(args), plain_copy(kwargs), ranges)
    with suppress(Exception):  # a few samples are meant to fail, and some ops have no derivative
        with forward:
            result = getattr(sample.function, "reference", sample.function)(*args, **kwargs)
        roots = [tensor for tensor in leaves_of_type(torch.Tensor, result) if tensor.requires_grad]
        seeds = [torch.empty(root.shape, dtype=root.dtype).uniform_(*GRADIENTS) for root in roots]
        drawn |= dict.fromkeys(map(raw_bytes, seeds), GRADIENTS)
        with backward:
            torch.autograd.backward(roots, seeds)
    return [*forward.calls, *(call for call in backward.calls if "backward" in str(call.op)), own]


def _optimizer_calls(name: str, dtype: torch.dtype) -> Iterator[ValidCall]:
    """The second step of each of the fused optimizer's sample settings, so that its state is not zero."""
    infos = [
        info for info in optim_db() if info.optim_cls.__name__.lower() == name and dtype.is_floating_point
    ]
    for given in (given for info in infos for given in info.optim_inputs_func(device="cpu")):
        for shapes in ([(2, 3)], [(4, 2), (2, 6)]):
            parameters = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]
            optimizer, listener = infos[0].optim_cls(parameters, **given.kwargs, fused=True), _Listener({})
            for _ in range(2):
                for parameter in parameters:
                    parameter.grad = torch.randn_like(parameter)
                with listener:
                    optimizer.step()
            yield from [call for call in listener.calls if "_fused_" in str(call.op)][-1:]
