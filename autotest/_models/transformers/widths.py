"""Make every size of a config small, by what its name says it is.

Sizes that were equal stay equal, and a larger one stays larger. Options that are no sizes stay as they are.
"""

import copy
import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedConfig

from autotest._models.transformers.building import ConfigArguments

_WINDOW, _HEAD, _VOCABULARY = 4, 16, 64

# The first pattern that is found in a name gives its sort.
_SORTS = {
    "token": r"token_(id|index)$",
    "multiple": r"multiple_of|divisible_by",
    "vocabulary": r"vocab_size",
    "as it is": r"layer(s|_ids|_idxs|_indices)$|^max_|_length|n_positions|n_ctx|pattern|scal|kernel|_base$",
    "window": r"window(_size)?$|chunk_size|block_size|index(er)?_(topk$|budget|pool_size)|_tokens$|_extent",
    "few": r"compress|_per_(tok|ngram)|top_?k|moe_k|(groups?|shared_experts|_parts|_iters|cycles|loops)$",
    "experts": r"experts$|expert_num$",
    "heads": r"heads?(_per_layer)?$",
    "head size": r"head_(dim|size)|d_head|rotary_dim",
    "hidden": r"^(hidden_size|n_embd|d_model|emb_dim|embed_dim)$",
    "width": r"(_size|_dim|rank|_inner|_d_state|_d_ssm|_width|_channels|^dff|^d_ff)($|_)",
}
RANDOM = r"dropout|pdrop|jitter|layerdrop|drop_path"


def sort_of(name: str) -> str:
    return next((sort for sort, pattern in _SORTS.items() if re.search(pattern, name)), "as it is")


def fields_of(config: Any) -> dict[str, Any]:
    """The fields that the config's own class declares, with their types."""
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return {field.name: field.type for field in dataclasses.fields(config) if field.name not in common}


def values_of(config: Any) -> ConfigArguments:
    """The config's values under the names of its fields. It may store one under another name."""
    values = config.to_dict()
    for name, stored in config.attribute_map.items():
        if name in fields_of(config) and stored in values and stored not in fields_of(config):
            values[name] = values.pop(stored)
    return values


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


class _Narrower:
    """The small sizes for one config, without the configs inside it."""

    def __init__(self, values: ConfigArguments, ranks: int, keeps_remainders: bool) -> None:
        self.values, self.ranks, self.keeps_remainders = values, ranks, keeps_remainders
        self.hidden = self._first("hidden")
        self.query_heads = next(
            (
                values[key]
                for key in ("num_attention_heads", "n_head", "n_heads", "num_heads")
                if _is_size(values.get(key))
            ),
            1,
        )
        own = self.hidden // self.query_heads
        self.head_sizes = _ladder([*self._all("head size"), own], _HEAD, _HEAD)
        self.small_hidden = self._heads("num_attention_heads", self.query_heads) * self.head_sizes.get(
            own, own
        )
        self.small_hidden = min(
            self.hidden, max(self.small_hidden, 2 * _HEAD * ranks * (self.query_heads == 1))
        )
        self.widths = _ladder(self._all("width"), 16 * ranks, 8 * ranks)

    def _all(self, sort: str) -> list[int]:
        layers = (self.values.get("per_layer_config") or {}).values()
        pairs = [pair for values in (self.values, *layers) for pair in values.items()]
        return [value for name, value in pairs if sort_of(name) == sort and _is_size(value)]

    def _first(self, sort: str) -> int:
        return next(iter(self._all(sort)), 0)

    def _like(self, size: int, small: int) -> int:
        """The user's own size may not divide among the ranks, and then the small one must not either."""
        return min(size, small + size % self.ranks) if self.keeps_remainders else small if size > 1 else size

    def _heads(self, name: str, count: int) -> int:
        """Keys and values that are shared by groups of heads, or by all of them, stay so."""
        shared = r"key_value_heads|kv_heads|key_heads"
        prefix = re.split(r"(num|n)_", name)[0]
        if prefix.startswith("index"):  # they pick the keys for a group of heads, and may not outnumber it
            return min(count, self.ranks)
        alike = {
            key: size
            for key, size in self.values.items()
            if re.split(r"(num|n)_", key)[0] == prefix and sort_of(key) == "heads" and _is_size(size)
        }
        queries = max((size for key, size in alike.items() if not re.search(shared, key)), default=count)
        keys = min((size for key, size in alike.items() if re.search(shared, key)), default=queries)
        if re.search(shared, name):
            return self._like(count, self.ranks * (2 if count == queries else 1))
        if keys in (1, queries) or count % keys:
            return self._like(count, 2 * self.ranks)
        is_odd = self.keeps_remainders and keys % self.ranks
        return self._like(keys, self.ranks) * (count // keys if is_odd else min(count // keys, 2))

    def small(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.small(name, item) for item in value]
        if isinstance(value, dict):
            if any(sort_of(str(key)) == "heads" for key in value):  # one layer's own sizes
                layer = copy.copy(self)
                layer.values = self.values | value
                return {key: layer.small(key, item) for key, item in value.items()}
            return {
                key: self.small(name if sort_of(name) == "few" else str(key), item)
                for key, item in value.items()
            }
        if re.search(RANDOM, name) and isinstance(value, float):
            return 0.0
        return self._size(name, value) if _is_size(value) else value

    def _size(self, name: str, size: int) -> int:
        whole = self.values.get("vocab_size") or size
        match sort_of(name):
            case "token":
                return size if size < 8 else 8 + size % 16
            case "multiple":
                return min(size, 4 * self.ranks)
            case "vocabulary":
                return self._like(size, (_VOCABULARY - 8 * (size < whole)) * self.ranks)
            case "window":
                return min(size, _WINDOW if size <= 1024 else 2 * _WINDOW)
            case "few":
                return min(size, 1 if re.search("topk_group", name) else 2 if size < 64 else _WINDOW)
            case "experts":
                return self._like(size, 4 * self.ranks)
            case "heads":
                return self._heads(name, size)
            case "head size":
                return self.head_sizes.get(size, _HEAD)
            case "hidden":
                return self.small_hidden
            case "width":
                return (
                    self.small_hidden
                    if size == self.hidden
                    else min(size, self._like(size, self.widths.get(size, 16 * self.ranks)))
                )
        return size


def _ladder(sizes: Iterable[int], start: int, step: int) -> dict[int, int]:
    """Small sizes in the same order."""
    return {size: min(size, start + at * step) for at, size in enumerate(sorted(set(sizes) - {0}))}


def _fit_state_space_heads(values: ConfigArguments, small: ConfigArguments) -> None:
    """The heads of a state-space layer must make up its inner width, if they did so before."""
    for prefix in {name.removesuffix("d_head") for name in values if name.endswith("_d_head")}:

        def inner(of: ConfigArguments, prefix: str = prefix) -> int:
            return of.get(f"{prefix}d_ssm") or of.get(f"{prefix}expand", 1) * of.get("hidden_size", 0)

        heads, size = f"{prefix}n_heads", f"{prefix}d_head"
        if _is_size(values.get(heads)) and values[size] == inner(values) // values[heads]:
            small[size] = inner(small) // small[heads]


def _fit_latent_heads(values: ConfigArguments, small: ConfigArguments) -> None:
    """A head of latent attention is its plain part and its rotated part together, if it was so before."""
    layers = values.get("per_layer_config") or {}
    for before, after in ((values, small), *((layers[at], small["per_layer_config"][at]) for at in layers)):
        parts = "qk_nope_head_dim", "qk_rope_head_dim"
        for name in {"head_dim", "qk_head_dim"} & (values | before).keys():
            if (values | before)[name] == sum((values | before).get(part) or 0 for part in parts):
                after[name] = sum((small | after).get(part) or 0 for part in parts)


def _fit_rotary_sections(rope: Any, factor: float) -> Any:
    """The sections of a multimodal rotary embedding add up to half of the rotated part of a head."""
    if not isinstance(rope, dict):
        return rope
    fitted = {name: _fit_rotary_sections(value, factor) for name, value in rope.items()}
    if sections := rope.get("mrope_section"):
        total, count = int(sum(sections) * factor), len(sections)
        fitted["mrope_section"] = [total // count + (at < total % count) for at in range(count)]
    for name in ("short_factor", "long_factor"):
        fitted |= {name: rope[name][: int(len(rope[name]) * factor)]} if rope.get(name) else {}
    return fitted


def small_size(config: Any, name: str, ranks: int) -> int:
    """A fitting value for a size that the tiny `config` leaves unset."""
    values = values_of(config)
    narrower = _Narrower(values, ranks, False)
    if sort_of(name) == "head size":
        return values.get("head_dim") or narrower.hidden // narrower.query_heads
    if sort_of(name) == "heads":
        return 1 if re.search(r"index.*_kv_", name) else ranks
    return narrower.small(name, 32) if sort_of(name) != "as it is" else 1


def narrowed(config: Any, given: ConfigArguments, ranks: int, keeps_remainders: bool) -> ConfigArguments:
    """`given`, from which `config` was made, with all sizes small, and with no dropout."""
    values, fields = values_of(config), fields_of(config)
    narrower = _Narrower(values, ranks, keeps_remainders)
    small = {name: narrower.small(name, value) for name, value in values.items()}
    _fit_state_space_heads(values, small)
    _fit_latent_heads(values, small)
    if head := values.get("head_dim") or narrower.hidden // narrower.query_heads:
        factor = narrower.head_sizes.get(head, head) / head
        small["rope_parameters"] = _fit_rotary_sections(values.get("rope_parameters"), factor)
    settings = dict(given)
    for name, value in values.items():
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            settings[name] = narrowed(inner, given.get(name) or {}, ranks, keeps_remainders)
            settings[name] |= (
                {"model_type": inner.model_type} if "model_type" in (given.get(name) or {}) else {}
            )
        elif small[name] != value and (name in fields or name in given or name == "per_layer_config"):
            settings[name] = small[name]
    if settings.get("rope_parameters"):
        settings.pop("rope_scaling", None)  # the older name of the same, which would win
    return settings
