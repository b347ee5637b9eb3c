"""The other values that a config's options can take, going by their declared types and the model's source."""

import inspect
import re
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.configuration_utils import ALLOWED_LAYER_TYPES

from autotest._models.transformers.widths import RANDOM, fields_of, small_size, sort_of, values_of

_SET_FLOAT = 0.5  # as a bound or a cap, it is low enough to act on the tiny model's activations
_NO_OPTION = rf"{RANDOM}|token_(id|index)$|^use_cache$|initializer|_init$|_eps"


def _source(config: Any) -> str:
    """The code of the config and of its model."""
    classes = type(config), MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), type(config))
    return "".join(Path(inspect.getfile(sys.modules[kind.__module__])).read_text("utf-8") for kind in classes)


def _members(declared: Any) -> list[Any]:
    """The types of a union, and the values of a literal."""
    if isinstance(declared, str):  # the module postpones its annotations
        plain = {"bool": bool, "int": int, "float": float, "str": str, "None": type(None)}
        return [plain[word] for word in declared.split(" | ") if word in plain]
    if (origin := typing.get_origin(declared)) in (list, tuple, dict, None):
        return [origin or declared]
    return [member for argument in typing.get_args(declared) for member in _members(argument)]


def _alternatives(
    config: Any, name: str, value: Any, declared: list[Any], source: str, ranks: int
) -> list[Any]:
    if bool in declared and (value is None or isinstance(value, bool)):
        return [not value]
    compared = re.findall(rf"""\.{name} (?:==|!=|in|not in) ([(\[{{]?(?:["'][\w.-]+["'](?:, )?)+)""", source)
    texts = [kind for kind in declared if isinstance(kind, str)]
    texts += re.findall(r"[\w.-]+", " ".join(compared)) if str in declared else []
    if value:
        may_be_unset = type(None) in declared and isinstance(value, int | float | str)
        return [*texts, None] if may_be_unset else [*texts]
    if float in declared:
        return [_SET_FLOAT]
    return [small_size(config, name, ranks)] if int in declared else texts


def other_values(config: Any, ranks: int) -> Iterator[tuple[str, Any]]:
    """Each switch flipped, each unset number set, each optional one unset, and each other known text."""
    values, source = values_of(config), _source(config)
    for name, declared in fields_of(config).items():
        if name in values and not re.search(_NO_OPTION, name):
            others = _alternatives(config, name, values[name], _members(declared), source, ranks)
            yield from ((name, other) for other in dict.fromkeys(others) if other != values[name])


def unset_values(config: Any, ranks: int) -> dict[str, Any]:
    """Values for the sizes and the list of layer types that a config leaves at None."""
    values, found = values_of(config), dict[str, Any]()
    for name, declared in fields_of(config).items():
        if values.get(name, 0) is not None:
            continue
        if int in _members(declared) and sort_of(name) not in ("as it is", "token", "vocabulary"):
            found[name] = small_size(config, name, ranks)
        elif name == "layer_types" and (depth := values.get("num_hidden_layers")):
            source = _source(config)
            used = [layer_type for layer_type in ALLOWED_LAYER_TYPES if f'"{layer_type}"' in source]
            found |= {name: (used * depth)[:depth]} if used else {}
    return found
