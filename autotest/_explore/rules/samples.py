"""The samples of an op overload: calls that torch's samples make, fitted ones, or invented ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from autotest._catalog.opinfo import Subject
from autotest._catalog.overloads import family_of, parameters_of
from autotest._core.objects.tree import leaves
from autotest._draw.meshes import placements
from autotest._draw.seeds import rewinding, seed_everything
from autotest._explore.rules.fitting import fitted, runs, those_that_run, without_outs
from autotest._explore.rules.harvest import Harvest, ValidCall, stem_of
from autotest._explore.rules.inventing import invented
from autotest._explore.rules.subjects import Overload
from autotest._explore.samples import Sample, Samples, finished, is_usable
from autotest._proxy.tensors.running import running
from autotest.targets._rules import ShardingRules

_ENOUGH, _MOST = 4, 120  # calls


def why_no_call(info: Overload) -> str:
    """Why an op has no samples in any dtype."""
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    if not has_kernel(info.op.name(), "CPU"):
        return "no CPU kernel"
    return "no valid call was found; an OpInfo in --ops-from can give some"


def _distinct(calls: Iterable[ValidCall]) -> list[ValidCall]:
    def key(call: ValidCall) -> str:
        found = leaves((call.args, call.kwargs))
        return repr([(at, (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x) for at, x in found])

    return list({key(call): call for call in calls}.values())


class RuleSamples(Samples):
    """The samples of an `out=` form have no `out`. Their function is the form that returns its results."""

    def __init__(
        self, subjects: list[Subject], seed: int, rules: ShardingRules, ops_from: Sequence[str]
    ) -> None:
        super().__init__(subjects, seed, 8)
        self.rules, self._harvest = rules, Harvest(seed, ops_from)

    def _make(self, number: int, dtype: torch.dtype) -> list[Sample]:
        subject = self.subjects[number]
        info: Overload = subject.infos[0]
        with running(None), rewinding():
            seed_everything(f"{self._seed}/{subject.name}")
            calls = (
                self._calls(info, dtype) if subject.name not in self.rules.factories else _likes(info, dtype)
            )
        samples = [Sample(info, call.op, None, (call.args, call.kwargs)) for call in calls]
        has_outs = bool(calls) and calls[0].op is not info.op
        usable = [
            (sample, call) for sample, call in zip(samples, calls, strict=True) if is_usable(sample, has_outs)
        ]
        for sample, call in usable:
            sample.note_origins(call.ranges)
        return finished([sample for sample, _ in usable])

    def _calls(self, info: Overload, dtype: torch.dtype) -> list[ValidCall]:
        if (op := without_outs(info.op)) is None:
            return []
        related = self._harvest.related(op, dtype)
        found: list[ValidCall] = []
        for is_near in _kinships(op):
            kin = _distinct(filter(is_near, related))
            spread = kin[:: len(kin) // _MOST + 1]
            new = [fit for fit in (fitted(op, call) for call in spread) if fit]
            is_harvested = all(call.op is op for call in kin)
            found = _distinct([*found, *(new if is_harvested else those_that_run(new))])
            if len(found) >= _ENOUGH:
                return found
        # Most unary ops have only vectors and scalars for samples.
        is_elementwise = op.namespace in ("aten", "prims") and len(parameters_of(op)) == 1
        if not info.is_registered or (found and not is_elementwise):
            return found
        return _distinct([*found, *invented(op, dtype, self._offered)])

    def _offered(self, call: ValidCall) -> Any:
        return self.rules.offered(call.op, call.args, call.kwargs, placements()[0])


def _kinships(op: Any) -> list[Any]:
    """Tests for the calls to start from, nearest first. A backward op needs what only its own calls have."""
    name = str(op)
    nearest = [lambda call: call.op is op, lambda call: family_of(str(call.op)) == family_of(name)]
    if "backward" in name:
        return nearest
    return [
        *nearest,
        lambda call: call.op is not None and "backward" not in str(call.op) and _are_kin(str(call.op), name),
        lambda call: call.op is None,
    ]


def _are_kin(one: str, other: str) -> bool:
    return stem_of(one) in stem_of(other)


def _likes(info: Overload, dtype: torch.dtype) -> list[ValidCall]:
    calls = (ValidCall(info.op, (torch.ones((4,) * ndim, dtype=dtype),), {}) for ndim in range(4))
    return list(filter(runs, calls))
