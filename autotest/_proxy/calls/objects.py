"""The user's own functions and objects, each call of which is one step."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotest._catalog.names import op_name
from autotest._core.objects.parts import Form, form_of
from autotest._program.steps import Op
from autotest._proxy.tensors.arguments import resolved
from autotest._proxy.tensors.running import dispatcher, required_dispatcher, running
from autotest._proxy.tensors.values import Pair, Value


def call_custom(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    return required_dispatcher(op.name).call(op, args, kwargs)


def _have_state(*sides: Any) -> bool:
    return all(form_of(type(each)) is Form.OBJECT for each in sides) and sides[0] is not sides[1]


def _items(iterable: Any) -> Iterator[Any]:
    return (each for each in iterable)


def _next(iterator: Any) -> list[Any]:
    """The next item in a list, or an empty one. Its end is no error."""
    return list(itertools.islice(iterator, 1))


class DualObject(Pair):
    """A `stateful` one was made inside a case, so its two sides may hold their own tensors."""

    _stateful: bool
    _compare: Callable[..., Any] | None
    _owner: (
        "DualObject | None"  # whose state a call may change: a method's object, or a callable object itself
    )
    _sources: list[Value]  # the tensors that its state was made from, if they require a gradient
    _is_lost: bool  # all ranks know that the target has no such object, or one that is out of date
    _is_behind: bool  # it was made outside the case, and the target has missed a call that changed it

    def __init__(
        self,
        reference: Any,
        target: Any,
        stateful: bool = False,
        compare: Callable[..., Any] | None = None,
        owner: "DualObject | None" = None,
    ) -> None:
        vars(self).update(reference=reference, target=target, _stateful=stateful, _compare=compare)
        vars(self).update(_sources=[], _is_lost=False, _is_behind=False)
        if owner is None and (stateful or _have_state(reference, target)):
            owner = self
        elif owner is None and _have_state(
            *(objects := [getattr(f, "__self__", None) for f in (reference, target)])
        ):
            owner = DualObject(objects[0], objects[1])
        vars(self)["_owner"] = owner

    def _miss_a_call(self) -> None:
        vars(self)["_is_lost" if self._stateful else "_is_behind"] = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if dispatcher() is None:
            return self.reference(*args, **kwargs)
        name, repeatable = op_name(self.reference), not self._stateful
        op = Op(name, self.reference, self.target, True, repeatable, self._compare, self._owner)
        return call_custom(op, *resolved(self.reference, args, kwargs, nested=False))

    def _apply(self, function: Callable[..., Any], name: str, *args: Any) -> Any:
        if dispatcher() is None:
            return function(self.reference, *args)
        op = Op(f"{op_name(self.reference)}.{name}", function, function, custom=True)
        return call_custom(op, *resolved(function, (self, *args), {}, nested=False))

    def __getattr__(self, name: str) -> Any:
        if name == "reference":  # of a copy in the making, as `OpInfo` makes of its `op`
            raise AttributeError(name)
        found = getattr(self.reference, name)
        is_stored = not isinstance(getattr(type(self.reference), name, None), property)
        if name.startswith("__") or (isinstance(found, str | None) and is_stored):
            return found
        if callable(found) and not isinstance(found, torch.nn.Module):
            theirs = getattr(self.target, name, None)
            return DualObject(found, theirs, self._stateful, self._compare, self._owner)
        return self._apply(getattr, name, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("reference", "target", "_sources", "_is_lost"):
            vars(self)[name] = value
        else:
            self._apply(setattr, name, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._apply(operator.getitem, "__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._apply(operator.setitem, "__setitem__", key, value)

    def __iter__(self) -> Iterator[Any]:
        return self if hasattr(type(self.reference), "__next__") else self._apply(_items, "__iter__")

    def __next__(self) -> Any:
        if not (found := self._apply(_next, "__next__")):
            raise StopIteration
        return found[0]

    def __contains__(self, item: Any) -> bool:
        return self._apply(operator.contains, "__contains__", item)

    def __delattr__(self, name: str) -> None:
        self._apply(delattr, name, name)

    def __delitem__(self, key: Any) -> None:
        self._apply(operator.delitem, "__delitem__", key)

    def __len__(self) -> int:
        len(self.reference)  # `list()` asks any iterable, and an error here must not count as a step
        return self._apply(len, "__len__")

    def __bool__(self) -> bool:
        return bool(self.reference)

    def __enter__(self) -> Any:
        return self._apply(lambda each: each.__enter__(), "__enter__")

    def __exit__(self, *raised: Any) -> None:
        # Both sides may have changed the same process-wide state, so they leave in the opposite order.
        failures: list[BaseException] = []
        with running(None):
            try:
                if self.target is not None:
                    self.target.__exit__(*raised)
            except BaseException as error:
                failures.append(error)

        def report(_: Any) -> None:
            if failures:
                raise failures[0]

        def leave(reference: Any) -> None:
            reference.__exit__(*raised)

        if dispatcher() is None or raised[0] is not None:  # the ranks may not all be here
            leave(self.reference)
            report(None)
        else:
            call_custom(Op(f"{op_name(self.reference)}.__exit__", leave, report, custom=True), (self,), {})

    def __repr__(self) -> str:
        return f"dual({self.reference!r})"
