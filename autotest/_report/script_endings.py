"""The end of a script: what its program returns, and the check that fails while the bug is there."""

from typing import Any

from autotest._findings import SILENT_KINDS, Finding
from autotest._oracle.results import RESULT, SCALAR
from autotest._oracle.rules import rule_for
from autotest._program.edges import edge_of
from autotest._program.steps import Call, Place, Step, Var
from autotest._report import script_arguments, script_rules
from autotest._report.source import Source


def returned(source: Source, witness: dict[str, Any], step: Step) -> str:
    """What the script's program returns, if `step` is the one that fails."""
    if isinstance(step, Place):
        return step.var.key
    result = (
        step.result.key
        if isinstance(step.result, Var)
        else "None"
        if step.result is None and not step.op.custom
        else "result"
    )
    key = witness.get("key", RESULT + witness.get("path", ""))
    if edge_of(key):
        return "handed[0]"
    if key.startswith(f"{RESULT}x"):  # an argument that a random op wrote to
        return key.removeprefix(RESULT)
    if witness.get("compare") and step.op.compare:
        return f"{result}, {source.value(list(step.args))}, {source.value(step.kwargs)}"
    if witness.get("compare") or witness.get("random") == "joint":
        return f"{result}, {script_rules.arguments(source, step)}"
    if key.startswith((RESULT, SCALAR)):
        key = script_arguments.reach(key.removeprefix(RESULT).removeprefix(SCALAR), result)
    if witness.get("requires_grad"):
        return f"requires_grad({key})"
    return f"described({key})" if witness.get("structure") else key


def ending(source: Source, finding: Finding, witness: dict[str, Any], step: Step, follows: bool) -> list[str]:
    """With `follows`, the sharded run comes first, since the plain run takes over its open choices."""
    kind = finding.kind
    if isinstance(step, Call) and step.must_raise:
        error, pattern = step.must_raise
        matches = [f"    assert re.search({pattern!r}, str(error)), f'actual message: {{error}}'"]
        return [
            *("try:", "    program(sharded=True)", f"except {source.value(error)} as error:"),
            *(matches if pattern else ["    pass"]),
            *("else:", "    raise AssertionError('expected an error, actual none')"),
        ]
    if "inner" in witness:
        return script_rules.inner_ending(source, witness["inner"])
    if witness.get("compare") and isinstance(step, Call) and step.op.compare:
        return [
            "expected, args, kwargs = program(sharded=False)",
            *script_rules.numpy_results(step, witness),
            "actual = gather_all(program(sharded=True)[0])",
            f"answer = {source.value(step.op.compare)}(actual, expected, *args, **kwargs)",
            "assert answer is None or answer, f'expected True from compare, actual {answer}'",
        ]
    if witness.get("compare") and isinstance(step, Call):
        return script_rules.compare_ending(source, step)
    if witness.get("random") == "joint" and isinstance(step, Call):
        return [
            f"for seed in range({witness['seed']}, {witness['seed'] + 64}):",
            "    drawn, args, kwargs = gather_all(program(True, seed))",
            f"    {source.value(rule_for(step.op.name).joint)}(drawn, *args, **kwargs)",
        ]
    if "random" in witness:
        return _random_ending(witness)
    if kind not in SILENT_KINDS and isinstance(step, Call) and (step.seed is not None or kind != "desync"):
        if finding.cause == "SystemExit":  # whose status may be 0
            failure = "    raise RuntimeError(f'the target raised {error!r}') from error"
            return ["try:", "    program(sharded=True)", "except SystemExit as error:", failure]
        return ["program(sharded=False)", "gather_all(program(sharded=True))"]
    atol = f", atol={witness['atol']!r}" if witness.get("atol", float("inf")) < float("inf") else ""
    atol = ", atol=0" if witness.get("structure") else atol
    lines = ["expected = program(sharded=False)", "actual = program(sharded=True)"]
    lines[0] = script_rules.numpy_result(witness) or lines[0]
    if kind == "replica" or "replicas differ" in finding.message:
        return [*lines[1:], "check_replicas(actual)"]
    check = f"check(actual, expected{atol}{', check_dtype=False' * (kind in ('value', 'desync'))})"
    if "pcc" in witness:
        check = f"check_correlation(actual, expected, {witness['pcc']!r})"
    return [*(reversed(lines) if follows else lines), check]


def _random_ending(witness: dict[str, Any]) -> list[str]:
    if witness["random"] == "replica":
        return ["for seed in range(64):", "    check_replicas(program(True, seed))"]
    if witness["random"] == "repeat":
        return [
            "for seed in range(64):",
            "    check(program(True, seed), gather(program(True, seed)), atol=0)",
        ]
    if witness["random"] == "support":
        return [
            f"for seed in range({witness['seed']}, {witness['seed'] + 64}):",
            f"    drawn = gather(program(True, seed)).reshape(-1)[{witness['position']}].item()",
            f"    message = {'expected ' + witness['allowed'] + ', actual '!r} + str(drawn)",
            f"    assert str(drawn) != {witness['drawn']!r}, message",
        ]
    columns = "\n".join(f"    {name}={witness[name]}," for name in ("positions", "thresholds", "weights"))
    return [
        "check_statistic(",
        "    program,",
        f"    draws={2 * witness['draws']},",
        *columns.split("\n"),
        ")",
    ]
