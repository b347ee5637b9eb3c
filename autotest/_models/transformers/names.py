"""From the names on the command line to model types and users' configs."""

import difflib
import fnmatch
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from autotest._models.transformers.building import ConfigArguments, Rejected, make_config
from autotest._models.transformers.widths import fields_of

_LARGEST_FILE = 5_000_000  # bytes
# These are about the stored weights, or name code to fetch and run.
_LEFT_OUT = (
    *("architectures", "auto_map", "dtype", "quantization_config", "torch_dtype", "transformers_version"),
    *("attn_implementation", "distributed_config", "experts_implementation", "transformers_weights"),
)


@dataclass(frozen=True)
class Architecture:
    """A model type, with its defaults or with a user's config."""

    model_type: str
    given: ConfigArguments | None = None
    origin: str = ""  # the file or hub id, if that is needed to tell two apart
    is_named: bool = False  # and not just matched by a glob

    def has(self, plan: str) -> bool:
        own = CONFIG_MAPPING[self.model_type]
        classes = own, own.sub_configs.get("text_config")
        return any(getattr(kind, f"base_model_{plan}_plan", None) for kind in classes)


def select(names: Sequence[str]) -> list[Architecture]:
    """Raises `ValueError` for a name that stands for nothing."""
    found = [model for name in dict.fromkeys(names or ["*"]) for model in _look_up(name.strip())]
    by_type: dict[str, dict[str, Architecture]] = {}
    for model in found:
        alike = by_type.setdefault(model.model_type, {})
        alike[model.origin] = model if model.is_named else alike.get(model.origin, model)
    return [
        model if len(alike) > 1 else replace(model, origin="")
        for alike in by_type.values()
        for model in alike.values()
    ]


def _look_up(name: str) -> list[Architecture]:
    if name.lower() in CAUSAL:
        return [Architecture(name.lower(), is_named=True)]
    if name and (Path(name).expanduser().exists() or "/" in name or name.endswith(".json")):
        return [_users_own(name)]
    if matched := fnmatch.filter(sorted(CAUSAL), name.lower()):
        return [Architecture(model_type) for model_type in matched if _text_type(model_type) not in matched]
    raise ValueError(_unknown(name))


def _text_type(model_type: str) -> str | None:
    """A model that only wraps a text model has that one's plan, and needs no check of its own."""
    own = CONFIG_MAPPING[model_type]
    return None if own.base_model_tp_plan else getattr(own.sub_configs.get("text_config"), "model_type", None)


def _unknown(name: str) -> str:
    if name.lower() in CONFIG_MAPPING:
        return f"{name} is not a causal language model, and only those can be checked"
    near = difflib.get_close_matches(name.lower(), list(CAUSAL), 3, cutoff=0.4)
    advice = (
        f"the nearest are {', '.join(near)}"
        if near
        else "a name is a model type such as llama, a glob, a config.json or a hub id"
    )
    return f"no model type of transformers matches {name!r}; {advice}"


def _file_of(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists() or name.endswith(".json") or name.startswith((".", "/", "~")):
        return path / "config.json" if path.is_dir() else path
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's client has no common base class for its errors
        why = " ".join(str(error).split())[:300]
        raise ValueError(
            f"{name}: no such file, and its config.json could not be fetched from the hub: {why}"
        ) from None


def _special_float(entry: dict[str, Any]) -> Any:
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _users_own(name: str) -> Architecture:
    path = _file_of(name)
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is too large for a config")
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name}: not the JSON of a config: {error}") from None
    if not isinstance(content, dict) or not isinstance(model_type := content.pop("model_type", None), str):
        raise ValueError(f'{name}: not a config of transformers, which has a "model_type"')
    if model_type not in CONFIG_MAPPING and "auto_map" in content:
        raise ValueError(f"{name}: {model_type} is not part of transformers, and remote code is never run")
    if model_type not in CAUSAL:
        raise ValueError(f"{name}: {_unknown(model_type)}")
    try:
        return Architecture(
            model_type, _own_options(make_config(model_type, {}), content), name, is_named=True
        )
    except Rejected:  # it has no defaults, so nothing can be known to be derived
        return Architecture(model_type, _own_options(PreTrainedConfig(), content), name, is_named=True)


def _own_options(default: Any, content: ConfigArguments) -> ConfigArguments:
    """The options without those that the config works out itself, which would keep their full size."""
    derived = vars(default).keys() - fields_of(default).keys() - set(default.attribute_map.values())
    options = {}
    for name, value in content.items():
        if isinstance(inner := vars(default).get(name), PreTrainedConfig) and isinstance(value, dict):
            options[name] = _own_options(inner, value)
        elif name in _LEFT_OUT or name.startswith("_") or (name in derived and type(value) is int):
            continue
        elif name not in fields_of(default) or value != getattr(type(default), name, ...):
            options[name] = value
    return options
