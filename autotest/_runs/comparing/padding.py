"""Learn how a script pads its sequences, so that batches of several lengths can be joined as it would."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from autotest._runs.comparing.batches import Tensors

_IGNORED = -100  # the label that torch's losses leave out by default


def _padded_places(table: torch.Tensor, is_left: bool) -> torch.Tensor | None:
    """Where some rows end in one value that comes nowhere else, while the longest row does not."""
    rows = (table.flip(1) if is_left else table).reshape(*table.shape[:2], -1)
    for value in rows[:, -1, 0].unique()[:64]:
        places = (rows == value).all(2)
        is_at_the_end = bool((places[:, 1:] >= places[:, :-1]).all())
        if is_at_the_end and places.any() and not places[:, -1].all() and not places[:, 0].any():
            return places.flip(1) if is_left else places
    return None


@dataclass(frozen=True)
class Pad:
    """Of the second dimension."""

    is_left: bool
    value: float

    def to(self, table: torch.Tensor, length: int) -> torch.Tensor:
        filler = table.new_full((len(table), length - table.shape[1], *table.shape[2:]), self.value)
        return torch.cat([filler, table] if self.is_left else [table, filler], 1)


@dataclass
class Padding:
    pads: dict[str, Pad] = field(default_factory=dict)  # by path, once a padded row has been seen

    def learn(self, batches: Iterable[Tensors]) -> None:
        """A mask comes first, since a token that ends one row may be no padding."""
        for batch in batches:
            tables = {path: own for path, own in batch.items() if own.ndim > 1 and own.numel()}
            for path in sorted(tables, key=lambda path: "mask" not in path):
                if not tables.keys() <= self.pads.keys():
                    self._learn_from(tables, path)

    def _learn_from(self, tables: Tensors, path: str) -> None:
        """Also for the tensors that have one value wherever this one is padded."""
        for is_left in (self.pads[path].is_left,) if path in self.pads else (False, True):
            places = _padded_places(tables[path], is_left)
            if places is None or not _is_sure(tables[path], places):
                continue
            for other, table in tables.items():
                values = table[places].unique() if table.shape[:2] == places.shape else []
                if len(values) == 1 or (len(values) and "position" in other):
                    self.pads.setdefault(other, Pad(is_left, float(values[0])))
            return

    def applied(self, batches: Sequence[Tensors]) -> list[Tensors]:
        """Each tensor whose padding is known gets the length of the longest."""
        self.learn(batches)
        padded = [dict(batch) for batch in batches]
        for path in batches[0].keys() & self.pads.keys():
            tables = [batch[path] for batch in batches if path in batch and batch[path].ndim > 1]
            for batch in padded if len(tables) == len(batches) else ():
                batch[path] = self.pads[path].to(batch[path], max(own.shape[1] for own in tables))
        return list(padded)

    def labels(self, labels: Sequence[torch.Tensor], rows: Sequence[int]) -> list[torch.Tensor]:
        """Of tokens, which a script may have flattened. `rows` has the samples that each tensor is for."""
        tables = [
            own.view(count, -1)
            for own, count in zip(labels, rows, strict=False)
            if not (own.is_floating_point() or own.numel() % count)
        ]
        lengths, sides = {table.shape[1] for table in tables}, {pad.is_left for pad in self.pads.values()}
        if len(sides) != 1 or len(tables) < len(labels) or len(lengths) == 1:
            return list(labels)
        pad = Pad(sides.pop(), _IGNORED)
        padded = [pad.to(table, max(lengths)) for table in tables]
        return [table.flatten() for table in padded] if labels[0].ndim == 1 else padded


def _is_sure(table: torch.Tensor, places: torch.Tensor) -> bool:
    """One row may end in any token. It takes a zero, or the same value twice."""
    return int(places.sum()) > 1 or not table[places].any()
