"""What the name and the schema of an op overload, such as `aten.add_.Tensor`, say about it."""

import re
import sys
from types import ModuleType
from typing import Any

import torch

from autotest._core.objects.tree import leaves

_FORMS = {"foreach": r"\._(amp_)?foreach_|\._fused_adam", "in place": r"[^_]_\.", "out": r"\.\w*[oO]ut\w*$"}


def family_of(name: str) -> str:
    """What an op has in common with its in-place, foreach and functional forms: `add`."""
    base = name.split(".")[1] if name.count(".") in (1, 2) else name
    return re.sub(r"^_foreach_|_functional$|(?<!_)_$", "", base)


def form_of(name: str) -> str:
    return next((form for form, pattern in _FORMS.items() if re.search(pattern, name)), "")


def parameters_of(op: Any) -> list[Any]:
    return list(op._schema.arguments) if isinstance(op, torch._ops.OpOverload) else []


def defining_module(op: Any) -> ModuleType | None:
    """The module that has defined a user's op in Python, with `custom_op` or through a `Library`."""
    if definition := torch._library.custom_ops.OPDEFS.get(op._schema.name):
        return sys.modules.get(definition._init_fn.__module__)
    files = re.findall(r"registered at (.+?):\d+", torch._C._dispatch_dump(op.name()))
    by_file = {
        vars(module).get("__file__"): module
        for module in list(sys.modules.values())
        if isinstance(module, ModuleType)
    }
    homes = {by_file.get(file) for file in files}
    # Kernels from several places may be more than one module's imports bring.
    home = homes.pop() if len(homes) == 1 else None
    return home if home and not home.__name__.startswith("torch.") else None


def by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((parameter.name for parameter in parameters_of(op)), args, strict=False)) | kwargs


def is_written(parameter: Any) -> bool:
    return bool(parameter.alias_info and parameter.alias_info.is_write)


def written_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[int]:
    """Among the arguments that have a shape, the positions of those that the op says it writes to."""
    written = {parameter.name for parameter in parameters_of(op) if is_written(parameter)}
    given = by_name(op, args, kwargs).items()
    names = [name for name, value in given for _, leaf in leaves(value) if hasattr(leaf, "shape")]
    return [at for at, name in enumerate(names) if name in written]
