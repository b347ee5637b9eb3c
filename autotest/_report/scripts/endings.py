"""The end of a script for each kind of evidence: what its program returns, and the check that fails."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotest._core.findings import SILENT_KINDS, Finding
from autotest._oracle.evidence import kinds
from autotest._oracle.evidence.kinds import Evidence
from autotest._oracle.rules import rule_for
from autotest._oracle.tensors.results import RESULT, SCALAR, is_number_key
from autotest._program.edges import Edge, Key
from autotest._program.steps import Call, Place, Var
from autotest._report.scripts import arguments as script_arguments
from autotest._report.scripts import rules as script_rules
from autotest._report.scripts.source import Source, tensor_source

# The expression that `program` returns, and the lines after `program` that run and check it.
Ending = tuple[str, list[str]]
_SEEDS = 64  # that a script for a random op tries


@dataclass(frozen=True)
class Failure:
    """The failing step of a script, which is what an ending is written for."""

    source: Source
    finding: Finding
    step: Any  # a `Call`, or a `Place` if the tensor was wrong from the start
    follows: bool  # the sharded run comes first, since the plain run takes over its open choices
    short: Any = None  # the target's short forms, if it has any; see `dtensor/short_forms.py`
    is_on_all_ranks: bool = True

    def value(self, key: Key | None = None) -> str:
        """The expression for the result with this key, or for all that the step returns."""
        step = self.step
        if isinstance(step, Place):
            return step.var.key
        if isinstance(key, Edge):
            return "handed[0]"
        if key and not key.startswith((RESULT, SCALAR)):
            return key
        result = step.result.key if isinstance(step.result, Var) else "result"
        result = "None" if step.result is None and not step.op.custom else result
        return script_arguments.reach((key or "").removeprefix(RESULT).removeprefix(SCALAR), result)

    def drawn(self, path: str) -> str:
        """The expression for a random op's result, or for the argument that it wrote to."""
        return self.value(path if path.startswith("x") else RESULT + path)

    def with_rule_arguments(self) -> str:
        return f"{self.value()}, {script_rules.arguments(self.source, self.step)}"

    def comparing(self, check: str = "", atol: float = math.inf, expected: str = "") -> list[str]:
        """Lines that run both sides, and then `check`, which by default compares their elements."""
        options = f", atol={atol!r}" if atol < math.inf else ""
        if self.finding.kind in ("value", "desync"):
            options += ", check_dtype=False"
        lines = [f"expected = {expected or 'program(sharded=False)'}", "actual = program(sharded=True)"]
        checks = [check or f"check(actual, expected{options})"]
        if self.short and not check and isinstance(self.step, Call) and not self.step.op.custom:
            checks = self.short.nest_checks(atol if atol < math.inf else None)
        return [*(reversed(lines) if self.follows else lines), *checks]


def ending(evidence: Evidence, failure: Failure) -> Ending:
    if isinstance(failure.step, Call) and failure.step.must_raise:
        return failure.value(), _demanding_error(failure.source, *failure.step.must_raise)
    return _ENDINGS[type(evidence)](evidence, failure)


def _demanding_error(source: Source, error: Any, pattern: str | None) -> list[str]:
    matches = [f"    assert re.search({pattern!r}, str(error)), f'actual message: {{error}}'"]
    return [
        *("try:", "    program(sharded=True)", f"except {source.value(error)} as error:"),
        *(matches if pattern else ["    pass"]),
        *("else:", "    raise AssertionError('expected an error, actual none')"),
    ]


def _no_evidence(_: Evidence, failure: Failure) -> Ending:
    """A loud finding only has to run. Ranks that parted ways may have done so in silence."""
    finding, step = failure.finding, failure.step
    if (
        finding.kind in SILENT_KINDS
        or isinstance(step, Place)
        or (finding.kind == "desync" and not step.draw)
    ):
        return failure.value(), failure.comparing()
    if finding.error_type == "SystemExit":  # whose status may be 0
        raising = "    raise RuntimeError(f'the target raised {error!r}') from error"
        return failure.value(), ["try:", "    program(sharded=True)", "except SystemExit as error:", raising]
    is_nest = failure.short and not step.op.custom
    run = failure.short.gathered("program(sharded=True)") if is_nest else "gather_all(program(sharded=True))"
    return failure.value(), ["program(sharded=False)", run]


def _numbers_of_numpy(wrong: kinds.WrongTensor) -> str:
    if wrong.numpy is None:
        return ""
    item = ".item()" if is_number_key(wrong.key) and not wrong.numpy.ndim else ""
    return f"{tensor_source(wrong.numpy)}{item}  # what NumPy gave"


def _wrong_tensor(wrong: kinds.WrongTensor, failure: Failure) -> Ending:
    check, atol = "", wrong.atol if wrong.atol < math.inf else None
    if failure.short and wrong.is_tensor:
        check = "\n".join(failure.short.checks(failure.finding.kind, wrong.is_malformed, atol))
    return failure.value(wrong.key), failure.comparing(check, wrong.atol, _numbers_of_numpy(wrong))


def _poor_correlation(poor: kinds.PoorCorrelation, failure: Failure) -> Ending:
    check = f"check_correlation(actual, expected, {poor.least!r})"
    return failure.value(poor.key), failure.comparing(check, expected=_numbers_of_numpy(poor))


def _unequal_replicas(unequal: kinds.ReplicaMismatch, failure: Failure) -> Ending:
    is_short = failure.short and failure.is_on_all_ranks and unequal.is_tensor
    checks = failure.short.replica_checks() if is_short else ["check_replicas(actual)"]
    return failure.value(unequal.key), ["actual = program(sharded=True)", *checks]


def _wrong_structure(wrong: kinds.WrongStructure, failure: Failure) -> Ending:
    return f"described({failure.value(wrong.key)})", failure.comparing(atol=0)


def _wrong_requires_grad(wrong: kinds.WrongRequiresGrad, failure: Failure) -> Ending:
    return f"requires_grad({failure.value(wrong.key)})", failure.comparing()


def _overwritten_gradient(_: kinds.OverwrittenGradient, failure: Failure) -> Ending:
    return "incoming", ["check_unchanged(program(sharded=True))"]


def _rejected_result(rejected: kinds.RejectedResult, failure: Failure) -> Ending:
    source, step = failure.source, failure.step
    if not step.op.compare:
        return failure.with_rule_arguments(), script_rules.compare_ending(source, step)
    return f"{failure.value()}, {source.value(list(step.args))}, {source.value(step.kwargs)}", [
        "expected, args, kwargs = program(sharded=False)",
        *script_rules.numpy_results(step, rejected.numpy),
        "actual = gather_all(program(sharded=True)[0])",
        f"answer = {source.value(step.op.compare)}(actual, expected, *args, **kwargs)",
        "assert answer is None or answer, f'expected True from compare, actual {answer}'",
    ]


def _wrong_factors(wrong: kinds.WrongFactors, failure: Failure) -> Ending:
    return failure.value(), script_rules.inner_ending(failure.source, wrong.inner)


def _for_seeds(first: int, *lines: str) -> list[str]:
    return [f"for seed in range({first}, {first + _SEEDS}):", *(f"    {line}" for line in lines)]


def _unequal_replica_draws(unequal: kinds.UnequalReplicaDraws, failure: Failure) -> Ending:
    return failure.drawn(unequal.path), _for_seeds(0, "check_replicas(program(True, seed))")


def _unrepeatable_draw(unrepeatable: kinds.UnrepeatableDraw, failure: Failure) -> Ending:
    return failure.drawn(unrepeatable.path), _for_seeds(
        0,
        "expected, actual = gather(program(True, seed)), gather(program(True, seed))",
        "assert str(actual.tolist()) == str(expected.tolist()), f'expected {expected}, actual {actual}'",
    )


def _impossible_draw(impossible: kinds.ImpossibleDraw, failure: Failure) -> Ending:
    return failure.with_rule_arguments(), _for_seeds(
        impossible.seed,
        "drawn, args, kwargs = gather_all(program(True, seed))",
        f"{failure.source.value(rule_for(failure.step.op.name).joint)}(drawn, *args, **kwargs)",
    )


def _draw_outside_support(outside: kinds.DrawOutsideSupport, failure: Failure) -> Ending:
    return failure.drawn(outside.path), _for_seeds(
        outside.seed,
        f"drawn = gather(program(True, seed)).reshape(-1)[{outside.position}].item()",
        f"message = {'expected ' + outside.allowed + ', actual '!r} + str(drawn)",
        f"assert str(drawn) != {outside.drawn!r}, message",
    )


def _wrong_distribution(wrong: kinds.WrongDistribution, failure: Failure) -> Ending:
    columns = (f"{name}={getattr(wrong, name)}" for name in ("positions", "thresholds", "weights"))
    return failure.drawn(wrong.path), [f"check_statistic(program, {2 * wrong.draws}, {', '.join(columns)})"]


_ENDINGS: dict[type[Evidence], Callable[[Any, Failure], Ending]] = {
    Evidence: _no_evidence,
    kinds.WrongTensor: _wrong_tensor,
    kinds.PoorCorrelation: _poor_correlation,
    kinds.ReplicaMismatch: _unequal_replicas,
    kinds.WrongStructure: _wrong_structure,
    kinds.WrongRequiresGrad: _wrong_requires_grad,
    kinds.OverwrittenGradient: _overwritten_gradient,
    kinds.RejectedResult: _rejected_result,
    kinds.WrongFactors: _wrong_factors,
    kinds.UnequalReplicaDraws: _unequal_replica_draws,
    kinds.UnrepeatableDraw: _unrepeatable_draw,
    kinds.ImpossibleDraw: _impossible_draw,
    kinds.DrawOutsideSupport: _draw_outside_support,
    kinds.WrongDistribution: _wrong_distribution,
}
