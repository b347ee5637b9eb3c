"""`check_model` in an `@autotest` body, where its model, batch and options are drawn for each case."""

import functools
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec

import torch

from autotest import sbp
from autotest._core.findings import Input
from autotest._core.objects.nests import Survey
from autotest._core.world import world
from autotest._draw.choices import Choices
from autotest._draw.generators import NOTHING, Generator, resolve
from autotest._models.template import Template
from autotest._program.replay import dtype_name
from autotest._proxy.case import Case, required_case
from autotest._proxy.tensors.running import UsageError, outside_any_case
from autotest._recording.batches import has_sequence, rows_of
from autotest._recording.capture.values import tensors_in
from autotest._recording.mesh import Axis, Mesh, Role

Given = ParamSpec("Given")


class Unfit(UsageError):
    """All ranks raise it together, if this model and batch cannot be checked. Others may be."""


@contextmanager
def rejecting_unfit(case: Case) -> Iterator[None]:
    """Another case is then drawn. A `@globaltest` has no other, and fails."""
    try:
        yield
    except Unfit as error:
        if not case.recorder.limits.lockstep:
            case.rejection = error
        raise


def with_values_drawn(check: Callable[Given, None]) -> Callable[Given, None]:
    """The arguments get their values first, and so do the generators that the user's functions refer to.

    Only rank 0 runs the plain side, so the ranks would otherwise draw in different orders.
    """

    @functools.wraps(check)
    def checking(*args: Given.args, **kwargs: Given.kwargs) -> None:
        __tracebackhide__ = True
        choices = required_case("check_model").choices
        given, options = resolve((args, kwargs))
        options = {name: _without_nothing(value) for name, value in options.items() if value is not NOTHING}
        with outside_any_case():
            parts = Survey({"": (given, options)}).leaves.values()
        resolve([part for part in parts if isinstance(part, Generator)])
        drawn = len(choices.made)
        try:
            check(*map(_without_nothing, given), **options)
        finally:
            if len(choices.made) > drawn:
                raise UsageError(
                    "check_model: the model or one of your functions has drawn a value while it ran, so the "
                    "two sides may have got different ones. Call the generator's .value() in the test's body"
                )

    return checking


def _without_nothing(argument: Any) -> Any:
    """`nothing()` leaves out one of the model's keyword arguments."""
    if type(argument) is list:
        return [_without_nothing(batch) for batch in argument]
    if type(argument) is dict:
        return {name: value for name, value in argument.items() if value is not NOTHING}
    return argument


def drawn_text(template: Template, choices: Choices) -> str:
    """What tells this case from the test's others, apart from the shapes of its inputs."""
    size = f"{template.title} has {template.elements:,} elements in this case"
    values = [
        f"{generator!r} = {getattr(value, '__name__', None) or reprlib.repr(value)}"
        for generator, value in choices.values.items()
        if repr(generator).startswith(("random", "oneof"))  # the others only combine these
    ]
    return f"{size}, which drew {'; '.join(values)}" if values else size


def described_inputs(batch: Any, mesh: Mesh) -> list[Input]:
    def layout(tensor: torch.Tensor, axis: Axis) -> sbp.Sbp:
        if axis.role == Role.DATA and tensor.ndim and len(tensor) == rows_of(batch):
            return sbp.split(0)
        return sbp.split(1) if axis.role == Role.CONTEXT and has_sequence(tensor) else sbp.broadcast

    ranks = torch.arange(world.size).view([axis.size for axis in mesh.axes]).tolist()
    return [
        Input(
            list(tensor.shape),
            dtype_name(tensor.dtype),
            [repr(layout(tensor, axis)) for axis in mesh.axes],
            ranks,
            ["even" if mesh.batch_axes else "broadcast"],
        )
        for _, tensor in tensors_in(batch)
    ]
