"""The user's own functions and objects, each call of which is one step."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotest._catalog.names import op_name
from autotest._program.modules import ModuleState, WithModules, named_tensors, plain_attributes, with_tensors
from autotest._program.steps import Op
from autotest._program.tree import map_leaves
from autotest._proxy.arguments import resolved
from autotest._proxy.running import running_case
from autotest._proxy.values import Pair


def module_state(module: torch.nn.Module) -> ModuleState:
    """The module as it is now, for one step."""
    state = ModuleState(named_tensors(module))
    twin, origins = vars(module).get("_twin") or (module, None)
    state.modules = {"reference": with_tensors(module, {}), "target": with_tensors(twin, {})}
    ours = dict(module.named_modules())
    own = vars(module).setdefault("_target_attributes", {})
    for name, part in state.modules["target"].named_modules():
        vars(part).update(own.get(name, {}), training=ours.get(name, module).training)
    if origins and origins["attributes"] == plain_attributes(module) and not own:
        state.origins = origins["classes"]

    def keep(side: str, name: str, attribute: str, before: Any, after: Any) -> None:
        """What `forward` stored in its module, which was a copy, is there for the next call."""
        if side == "target":
            own.setdefault(name, {})[attribute] = after
        else:
            vars(ours[name])[attribute] = after
            if twin is module:
                own.setdefault(name, {}).setdefault(attribute, before)

    state.keepers = {side: functools.partial(keep, side) for side in state.modules}
    return state


def call_custom(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    case = running_case()
    assert case is not None

    states: list[ModuleState] = []

    def prepare(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            states.append(module_state(leaf))
            return states[-1]
        return list(leaf) if inspect.isgenerator(leaf) else leaf  # such as `parameters()`

    args, kwargs = map_leaves(prepare, (args, kwargs))
    if states:
        sides = WithModules(op.reference, "reference"), WithModules(op.target, "target")
        op = Op(op.name, *sides, op.custom, op.repeatable, op.compare)
    return case.call(op, args, kwargs)


class DualObject(Pair):
    """A `stateful` one was made inside a case, so its two sides may hold their own tensors."""

    _stateful: bool
    _compare: Callable[..., Any] | None

    def __init__(
        self, reference: Any, target: Any, stateful: bool = False, compare: Callable[..., Any] | None = None
    ) -> None:
        vars(self).update(reference=reference, target=target, _stateful=stateful, _compare=compare)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running_case() is None:
            return self.reference(*args, **kwargs)
        op = Op(op_name(self.reference), self.reference, self.target, True, not self._stateful, self._compare)
        return call_custom(op, *resolved(self.reference, args, kwargs))

    def _apply(self, function: Callable[..., Any], name: str, *args: Any) -> Any:
        if running_case() is None:
            return function(self.reference, *args)
        op = Op(f"{op_name(self.reference)}.{name}", function, function, custom=True)
        return call_custom(op, *resolved(function, (self, *args), {}))

    def __getattr__(self, name: str) -> Any:
        if name == "reference":  # of a copy in the making, as `OpInfo` makes of its `op`
            raise AttributeError(name)
        found = getattr(self.reference, name)
        if name.startswith("__") or isinstance(found, str | None):
            return found
        if callable(found) and not isinstance(found, torch.nn.Module):
            return DualObject(found, getattr(self.target, name, None), self._stateful, self._compare)
        return self._apply(getattr, name, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("reference", "target"):
            vars(self)[name] = value
        else:
            self._apply(setattr, name, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._apply(operator.getitem, "__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._apply(operator.setitem, "__setitem__", key, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._apply(list, "__iter__"))

    def __len__(self) -> int:
        return len(self.reference)

    def __bool__(self) -> bool:
        return bool(self.reference)

    def __enter__(self) -> Any:
        return self._apply(lambda each: each.__enter__(), "__enter__")

    def __exit__(self, *raised: Any) -> None:
        # Both sides may have changed the same process-wide state, so they leave in the opposite order.
        for each in (self.target, self.reference):
            if each is not None:
                each.__exit__(*raised)

    def __repr__(self) -> str:
        return f"dual({self.reference!r})"
