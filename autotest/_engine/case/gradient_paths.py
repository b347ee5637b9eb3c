"""Which forward calls a compared gradient vouches for."""

from collections.abc import Collection, Sequence

from autotest._program.steps import Call, Place, Step, Var, variables


def is_pass(step: Step) -> bool:
    """Whether the step is a backward pass, or places the gradient that one starts from."""
    return (
        step.is_gradient if isinstance(step, Place) else isinstance(step, Call) and step.gradients is not None
    )


def gives_gradients(step: Call) -> bool:
    """A backward pass does, and so does the user's own code if it runs one."""
    return not step.must_raise and (step.gradients is not None or bool(step.code.left_gradients))


def steps_behind(program: Sequence[Step], index: int) -> dict[int, Call]:
    """The differentiable calls that the gradients of step `index` go back through, in forward order.

    A call whose result needs no gradient, such as `detach` or a comparison, ends the way.
    """
    wanted, found = set(program[index].reads), []
    for at in range(index - 1, -1, -1):
        step = program[at]
        if isinstance(step, Call) and step.differentiable and not wanted.isdisjoint(step.writes):
            wanted.update(step.reads)
            found.append((at, step))
    return dict(reversed(found))


def vouched_for(program: Sequence[Step], index: int, unjudged: Collection[int]) -> set[int]:
    """The steps whose derivatives were compared by step `index`, with that step itself; or none at all.

    A gradient that has come through an `unjudged` step says nothing about any step on its way.
    """
    behind, step = steps_behind(program, index), program[index]
    assert isinstance(step, Call)
    asked = variables(step.kwargs.get("inputs", step.args[1:2])) if step.result and is_pass(step) else []
    if not asked and behind.keys().isdisjoint(unjudged):
        return {index, *behind}
    ways = [_way_from(source, program, behind) for source in asked or step.all_gradients]
    return {at for way in ways if way.isdisjoint(unjudged) for at in (index, *way)}


def _way_from(source: Var, program: Sequence[Step], behind: dict[int, Call]) -> set[int]:
    reached = {
        source,
        *(step.var for step in program if isinstance(step, Place) and step.hidden_leaf == source),
    }
    way = set()
    for at, call in behind.items():
        if not reached.isdisjoint(call.reads):
            reached.update(call.writes)
            way.add(at)
    return way
