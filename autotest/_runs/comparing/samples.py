"""Take a step's samples out of its calls, and look one run's samples up among the other's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from autotest._recording.script.events import Call, Layer, Seen
from autotest._recording.script.store import Store, memory_of
from autotest._runs.steps import RankStep, Step, data_in

_MOST_PAIRS, _FEATURES = 1 << 24, 256
_ROUNDING = {"float64": 1e-6, "float32": 1e-4}  # of inputs that a frozen model has made; else `_HALF`
_HALF, _NEAR = 0.03, 0.3  # the second is a share of the distance to the next other sample


@dataclass(eq=False)
class Sample:
    """One row of a call's data."""

    rank: int
    call: int
    row: int
    rows: int
    fields: dict[str, torch.Tensor]  # by path


_Index = dict[tuple[bytes, ...], list[Sample]]


def calls_with_data(step: Step, own: RankStep, with_skipped: bool = False) -> list[Call]:
    """Later stages of a pipeline have none."""
    if not step.has_stepped:
        return [call for call in own.calls if any(seen.file for _, seen in data_in(call))]
    is_pipeline = any(other.is_early_stage for other in step.ranks.values())
    if is_pipeline and any(value.needs_gradient for call in own.fed_calls() for value, _ in data_in(call)):
        return []
    return own.data_calls(with_skipped)


def data_positions(step: Step) -> dict[int, int]:
    """For each rank with data, which of the distinct parts it has. Tensor-parallel ranks share one."""
    parts: dict[tuple[str, ...], int] = {}
    digests = {
        rank: tuple(seen.digest for call in calls_with_data(step, own) for _, seen in data_in(call))
        for rank, own in step.ranks.items()
    }
    return {rank: parts.setdefault(own, len(parts)) for rank, own in digests.items() if own}


def data_ranks(step: Step) -> list[int]:
    """The first rank of each part."""
    return sorted({position: rank for rank, position in reversed(data_positions(step).items())}.values())


def batched(layer: Layer) -> dict[str, Seen]:
    """The data that has a row for each sample. Positions that all rows share have only one."""
    data = {
        value.path: seen
        for value in layer.inputs
        if (seen := value.seen) and seen.file and seen.shape and all(seen.shape)
    }
    lengths = Counter(seen.shape[0] for seen in data.values() if len(seen.shape) > 1) or Counter(
        seen.shape[0] for seen in data.values()
    )
    rows = max(lengths, key=lambda length: (length > 1, lengths[length]), default=0)
    return {path: seen for path, seen in data.items() if seen.shape[0] == rows}


def layer_with_data(call: Call, names: set[str] | None = None) -> Layer | None:
    """The outermost that has data, among those with these names. A trainer may call another on one rank."""
    layers = sorted((layer for layer in call.layers if batched(layer)), key=lambda layer: layer.depth)
    return next(
        (layer for layer in layers if names is None or layer.name in names), layers[0] if layers else None
    )


def samples_in(layer: Layer | None, rank: int, call: int, store: Store) -> list[Sample]:
    tensors = {path: store.get(seen.file or "") for path, seen in batched(layer).items()} if layer else {}
    return rows_of(tensors, rank, call)


def rows_of(tensors: dict[str, torch.Tensor], rank: int, call: int) -> list[Sample]:
    rows = len(next(iter(tensors.values()), ()))
    return [
        Sample(rank, call, row, rows, {path: own[row] for path, own in tensors.items()})
        for row in range(rows)
    ]


def samples_of(step: Step, store: Store, names: set[str], ranks: Iterable[int] | None = None) -> list[Sample]:
    """With `ranks`, also those of passes that a scaler has skipped."""
    return [
        sample
        for rank in (data_ranks(step) if ranks is None else ranks)
        for call in calls_with_data(step, step.ranks[rank], with_skipped=ranks is not None)
        for sample in samples_in(layer_with_data(call, names), rank, call.number, store)
    ]


def names_with_data(step: Step) -> set[str]:
    calls = (call for own in step.ranks.values() for call in calls_with_data(step, own))
    return {layer.name for call in calls for layer in call.layers if batched(layer)}


def _stripped(row: torch.Tensor, padding: float) -> torch.Tensor:
    if not row.ndim:
        return row
    kept = (row != padding).reshape(len(row), -1).any(1).nonzero().flatten()
    return row[int(kept[0]) : int(kept[-1]) + 1] if len(kept) else row[:0]


def _is_full(row: torch.Tensor, padding: float) -> bool:
    return len(_stripped(row, padding)) == len(row)


def _bytes(row: torch.Tensor) -> bytes:
    row = (row.float() if row.is_floating_point() else row).contiguous()
    return bytes(memory_of(row))


class Pool:
    """The leader's samples, in which to look the follower's up."""

    def __init__(self, samples: Sequence[Sample], precision: str) -> None:
        self.samples, self._tolerance = samples, _ROUNDING.get(precision, _HALF)
        self.was_padded = False  # some sample was found with another padding
        self._indices: dict[tuple[tuple[str, ...], float | None, int | None], _Index] = {}

    def _paths(self, sample: Sample) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """Pairs of the sample's paths and the leader's: those that both have, or else the first of each."""
        pairs = []
        for theirs in dict.fromkeys(tuple(other.fields) for other in self.samples):
            common = tuple(path for path in sample.fields if path in theirs)
            pairs.append((common, common) if common else (tuple(sample.fields)[:1], theirs[:1]))
        return pairs

    def _index(self, paths: tuple[str, ...], padding: float | None, end: int | None = None) -> _Index:
        if (paths, padding, end) not in self._indices:
            index = self._indices[paths, padding, end] = defaultdict(list)
            for sample in self.samples:
                if all(path in sample.fields for path in paths):
                    index[_key(sample, paths, padding, end)].append(sample)
        return self._indices[paths, padding, end]

    def _with_other_padding(self, sample: Sample, own: str, theirs: str, padding: float) -> list[Sample]:
        """A script that cuts the last token off after padding takes one from the longest rows alone."""
        index, key = self._index((theirs,), padding), _key(sample, (own,), padding)
        if found := index.get(key):
            return found
        shorter = index.get(_key(sample, (own,), padding, -1), [])
        longer = self._index((theirs,), padding, -1).get(key, [])
        return [
            *(one for one in shorter if _is_full(one.fields[theirs], padding)),
            *(longer if _is_full(sample.fields[own], padding) else ()),
        ]

    def equal_to(self, sample: Sample) -> list[Sample]:
        for own, theirs in self._paths(sample):
            if found := self._index(theirs, None).get(_key(sample, own, None)):
                return found
            for path, other in zip(own, theirs, strict=True):
                row = sample.fields[path]
                lengths = {one.fields[other].shape[:1] for one in self.samples if other in one.fields}
                if not row.ndim or not (lengths - {row.shape[:1]}) or "mask" in path or "position" in path:
                    continue
                ends = [
                    one.fields[other].flatten()[at]
                    for one in self.samples[:64]
                    if other in one.fields
                    for at in (-1, 0)
                ]
                usual = [value for value, _ in Counter(float(end) for end in ends).most_common(2)]
                for padding in dict.fromkeys([float(row.flatten()[-1]), float(row.flatten()[0]), *usual]):
                    if found := self._with_other_padding(sample, path, other, padding):
                        self.was_padded = True
                        return found
                break
        return self.near(sample, self._tolerance)

    def near(self, sample: Sample, tolerance: float | None = None) -> list[Sample]:
        """The nearest, if it is within the tolerance, or without one if it is much nearer than all others."""
        for own, theirs in self._paths(sample):
            rows = [sample.fields[path] for path in own]
            fitting = [
                one
                for one in self.samples
                if all(
                    path in one.fields and one.fields[path].shape == row.shape
                    for path, row in zip(theirs, rows, strict=True)
                )
            ]
            if (
                not fitting
                or not any(row.is_floating_point() for row in rows)
                or len(fitting) * len(self.samples) > _MOST_PAIRS
            ):
                continue
            wanted = _features(rows)
            distances = (
                torch.stack([_features([one.fields[path] for path in theirs]) for one in fitting]) - wanted
            ).norm(dim=1)
            best, *second = distances.topk(min(2, len(fitting)), largest=False).values.tolist()
            limit = _NEAR * min(second, default=0) if tolerance is None else tolerance * float(wanted.norm())
            if best <= limit:
                return [fitting[int(distances.argmin())]]
        return []


def _features(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat(
        [row.flatten()[:: row.numel() // _FEATURES | 1].double().nan_to_num(0, 0, 0) for row in rows]
    )


def _key(
    sample: Sample, paths: Sequence[str], padding: float | None, end: int | None = None
) -> tuple[bytes, ...]:
    return tuple(
        _bytes(sample.fields[path] if padding is None else _stripped(sample.fields[path], padding)[:end])
        for path in paths
    )


def precision_of(step: Step) -> str:
    """The coarsest dtype that the step computed in."""
    used = {call.precision for own in step.ranks.values() for call in own.calls}
    for own in (own for own in step.ranks.values() if not own.fed_calls()):  # no module was seen to run
        used |= {own.autocast or "", *(held.weight.dtype for held in own.start.values() if held.weight)}
    return next((name for name in ("bfloat16", "float16", "float32", "float64") if name in used), "float32")
