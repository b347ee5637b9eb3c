"""Cut a model down to a few layers, among which is one of every kind that it had."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from autotest._models.transformers.building import (
    ConfigArguments,
    Rejected,
    check_size,
    make_config,
    random_model,
    skeleton,
    trial,
)
from autotest._models.transformers.widths import fields_of, values_of

_FEWEST, _MOST = 2, 8
_DEPTH = r"^(num_hidden_layers|n_layers?|num_layers|num_blocks|depth|decoder_layers)$"
_PERIOD = r"period|interval|pattern$|every_n|_step$|layer_group_size|layers_per|_freq$"
_FROM_THE_END = r"shared_layers$"
_POSITION = r"first_k|dense_(layers|blocks)$|window_layers$|layer_.*(index|offset|start)"
_END = r"layer_.*end$"  # of a range of layers, which may reach to the last one that is kept
_POSITIONS = r"layer(s|_ids|_idxs?|_indices)$|_idxs$"
_STACK = r"^(n|num)_\w*(layers?|blocks)($|_)|_layers$"


def _kind(layer: torch.nn.Module) -> Hashable:
    """Layers are of one kind if they have the same modules, weights and switches."""

    def switches(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
        for name, value in vars(module).items():
            if value is None or isinstance(value, bool | str | float):
                yield name, bool(value) if isinstance(value, float) else value

    modules = [(name, type(module).__name__, *switches(module)) for name, module in layer.named_modules()]
    return (*modules, *((name, weight.shape) for name, weight in layer.named_parameters()))


def _stacks(module: torch.nn.Module, path: str = "") -> dict[str, list[Hashable]]:
    """The kinds of the layers in each outermost list of modules."""
    if isinstance(module, torch.nn.ModuleList):
        return {path: [_kind(layer) for layer in module]}
    found = [_stacks(child, f"{path}.{name}".lstrip(".")) for name, child in module.named_children()]
    return {name: kinds for each in found for name, kinds in each.items()}


def _lacking(whole: dict[str, list[Hashable]], cut: dict[str, list[Hashable]]) -> list[str]:
    """The first layer of each kind that is gone."""
    return [
        f"{path}.{kinds.index(kind)}"
        for path, kinds in whole.items()
        for kind in dict.fromkeys(kinds)
        if kind not in cut.get(path, ())
    ]


def _depth_of(config: Any) -> int:
    values = config.to_dict()
    return next(
        (value for name, value in values.items() if re.search(_DEPTH, name) and type(value) is int), 0
    )


@dataclass(frozen=True)
class _Cut:
    """One way to cut a model down."""

    kept: Sequence[int]  # the layers that stay
    spells_out: bool = False  # it gives the lists by layer that the config would otherwise derive
    keeps_patterns: bool = False  # such as "every sixth layer", which else become "every second"

    def of(self, config: Any, settings: ConfigArguments) -> ConfigArguments:
        depth, fields, cut = _depth_of(config), fields_of(config), dict(settings)
        kept = [each for each in self.kept if each < depth]
        for name, value in values_of(config).items():
            is_derived = name not in settings and getattr(type(config), name, None) is None
            if isinstance(inner := vars(config).get(name), PreTrainedConfig):
                own = self if inner is config.get_text_config() else _Cut(range(_FEWEST))
                cut[name] = own.of(inner, settings.get(name) or {})
            elif name == "per_layer_config" and value:
                cut[name] = {str(kept.index(int(at))): item for at, item in value.items() if int(at) in kept}
            elif name not in fields and name not in settings:
                continue
            elif isinstance(value, list) and (self.spells_out or not is_derived):
                small = _small_list(name, value, kept, depth)
                cut |= {name: small} if small != value else {}
            elif type(value) is int and not (self.keeps_patterns and re.search(f"{_PERIOD}|offset", name)):
                count = _small_count(name, value, kept, depth)
                cut |= {name: count} if count != value else {}
        return cut


def _small_count(name: str, count: int, kept: Sequence[int], depth: int) -> int:
    if re.search(_DEPTH, name):
        return len(kept) * count // depth
    if re.search(_FROM_THE_END, name):
        return sum(layer >= depth - count for layer in kept)
    if re.search(_END, name):
        return sum(layer < count for layer in kept)
    if re.search(_POSITION, name) and count > 0:
        return min(
            sum(layer < count for layer in kept), 1 if "offset" in name else len(kept) - (count < depth)
        )
    return min(count, 2) if re.search(f"{_PERIOD}|{_STACK}", name) else count


def _small_list(name: str, values: list[Any], kept: Sequence[int], depth: int) -> list[Any]:
    are_positions = re.search(_POSITIONS, name) and all(
        type(value) is int and value < depth for value in values
    )
    if are_positions and len(set(values)) == len(values):
        return [kept.index(value) for value in values if value in kept]
    if len(values) < depth or not depth:
        return values
    if are_positions and max(values) > 1:  # for each layer, the one that it takes something from
        return [sum(other < values[layer] for other in kept) for layer in kept]
    return [values[layer] for layer in kept]


def _candidates(
    config: Any, settings: ConfigArguments, stacks: dict[str, list[Hashable]]
) -> Iterator[ConfigArguments]:
    """Fewer layers come first. Lists that the config derives are best left to it, as options change them."""
    depth = _depth_of(config.get_text_config())
    rows = list(zip(*(kinds for kinds in stacks.values() if len(kinds) == depth), strict=True))
    firsts = sorted({rows.index(row) for row in rows})
    firsts = sorted(
        {*firsts, *[layer for layer in range(depth) if layer not in firsts][: max(_FEWEST - len(firsts), 0)]}
    )
    for count in range(_FEWEST, max(_MOST, len(firsts)) + 1):
        if count >= len(firsts) or count == _FEWEST:
            yield _Cut(range(count)).of(config, settings)
        if count == len(firsts):
            yield _Cut(firsts, spells_out=True).of(config, settings)
        if count - 1 in firsts[-1:]:
            yield _Cut(range(count), keeps_patterns=True).of(config, settings)
    # Every period has become two, and a config may insist that its ranges of layers are whole periods.
    pairs = {layer for first in firsts for layer in (first - first % 2, first - first % 2 + 1)}
    yield _Cut(sorted(pairs), spells_out=True).of(config, settings)


def _empty_weights(model: torch.nn.Module) -> set[str]:
    """The parameters without elements, by their names without the layers' numbers."""
    return {re.sub(r"\d+", "*", name) for name, weight in model.named_parameters() if not weight.numel()}


def shallow(model_type: str, settings: ConfigArguments) -> tuple[ConfigArguments, list[str]]:
    """The settings with few layers, and the layers whose kind is missing even so. Raises `Rejected`."""
    deep, config = skeleton(model_type, settings), make_config(model_type, settings)
    whole, empty_anyway = _stacks(deep), _empty_weights(deep)
    best: tuple[ConfigArguments, list[str]] | None = None
    errors = []
    for candidate in _candidates(config, settings, whole):
        try:
            check_size(bare := skeleton(model_type, candidate))
            if emptied := _empty_weights(bare) - empty_anyway:
                raise Rejected(f"with few layers, its parameter {min(emptied)} has no elements")
            lacking = _lacking(whole, _stacks(bare))
            if best is None or len(lacking) < len(best[1]):
                trial(random_model(model_type, candidate, 0))
                best = candidate, lacking
        except Rejected as error:
            errors.append(error)
        if best and not best[1]:
            break
    if best is None:
        raise errors[0]
    return best
