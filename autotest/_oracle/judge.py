"""The full examination of a case that the fast check did not clear, on rank 0 with all ranks' data.

Steps are judged in order, each on the target's own inputs. So a wrong step is blamed once, and those
after it are not blamed for it.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from autotest._core.findings import SILENT_KINDS, Finding, Input
from autotest._oracle.backward.gradients import examine_backward
from autotest._oracle.evidence.kinds import NO_EVIDENCE, Evidence, WrongRequiresGrad, evidence_of_malformed
from autotest._oracle.evidence.picture import Picture, picture_of_difference, picture_of_pieces
from autotest._oracle.evidence.problems import Problem, poor_correlation, problem_in
from autotest._oracle.forward.calls import examine_call, reference_rejects
from autotest._oracle.gathered import GatheredCase
from autotest._oracle.tensors.assembly import Malformed
from autotest._oracle.tensors.correlation import correlation
from autotest._oracle.tensors.results import is_number_key
from autotest._program.steps import Call, Place, Section, step_name, variables


@dataclass(frozen=True)
class Refusal:
    """The target declined a step, or the backward pass of one."""

    step: int  # for a backward pass, the forward step that it was in
    in_backward: bool
    reason: str


@dataclass(frozen=True)
class Proven:
    """A finding, with what only the rank that judged knows about it. Its script is made from that."""

    finding: Finding
    evidence: Evidence = NO_EVIDENCE
    blamed: int | None = None  # the step at fault, which for a backward pass is a forward step
    open_results: Collection[int] = ()  # see `GatheredCase.open_results`
    picture: Callable[[], Picture] | None = None  # made on demand, as few findings are shown
    rule_module: str = ""  # that has the rule which the finding's cause names


@dataclass
class Verdict:
    """What the judge made of each step of a case."""

    findings: list[Proven] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    compared: int = 0  # calls, not counting backward passes
    cleared: list[int] = field(default_factory=list)  # the steps that were judged and found right
    unjudged: dict[int, str] = field(default_factory=dict)  # by forward step, why its gradient was not


def judge(case: GatheredCase, steps: int) -> Verdict:
    """Judge the first `steps` steps."""
    verdict = Verdict()
    for index, step in enumerate(case.program[:steps]):
        if index in case.trace.skipped or case.unusable.intersection(step.reads):
            case.unusable.update(step.writes)
            continue
        problem = _examine(case, index) or _correlate(case, index)
        case.latest.update(case.after[index])
        if problem is None:
            verdict.compared += isinstance(step, Section) or (
                isinstance(step, Call) and step.gradients is None
            )
            verdict.cleared.append(index)
            continue
        case.faulty.add(index)
        case.unusable.update(var for var in step.writes if var.key not in case.after[index])
        blamed = index if problem.blame is None else problem.blame
        op, backward = step_name(case.program[blamed]), _backward_context(case, index)
        if problem.kind == "unsupported":
            in_backward = bool(backward) or (isinstance(step, Place) and step.is_gradient)
            reason = f"{op}{' in backward' if in_backward else ''}: {problem.message}"
            verdict.refusals.append(Refusal(blamed, in_backward, reason))
        elif problem.kind != "consequence":
            inputs = _inputs(case, blamed)
            finding = Finding(
                problem.kind, op, problem.ranks, backward + problem.message, inputs, problem.cause
            )
            finding.step = index
            picture = _picture(case, index, problem) if problem.kind in SILENT_KINDS else None
            picture = (
                functools.partial(_titled, picture, problem.label) if picture and problem.label else picture
            )
            verdict.findings.append(Proven(finding, problem.evidence, blamed, case.open_results, picture))
    verdict.unjudged = dict(case.unjudged)
    return verdict


def _titled(picture: Callable[[], Picture], title: str) -> Picture:
    return picture() | {"title": title}


def _picture(case: GatheredCase, index: int, problem: Problem) -> Callable[[], Picture] | None:
    """The pieces are taken now, since later steps may write to the tensor."""
    expected = case.trace.expected[index]
    # A problem that names no tensor is about the result, if there is just one.
    key = problem.evidence.key or (next(iter(expected)) if len(expected) == 1 else "")
    pieces = case.pieces(index, key)
    if problem.diff:
        # A gradient on its way to a leaf is filed under that leaf's key.
        is_that_tensor = is_number_key(key) or case.after[index].get(key) is problem.diff.actual
        return functools.partial(picture_of_difference, problem.diff, pieces if is_that_tensor else {})
    if pieces and key in expected:
        return functools.partial(picture_of_pieces, problem.kind, pieces, expected[key])
    return None


def _examine(case: GatheredCase, index: int) -> Problem | None:
    step = case.program[index]
    events = {
        rank: [event for event in seen.events if event.step == index]
        for rank, seen in case.rank_traces.items()
    }
    if problem := problem_in(events, case.ranks(index)):
        if isinstance(step, Call) and isinstance(problem.evidence, WrongRequiresGrad):
            # Wrong elements say more. Either way, what follows from this step is not judged.
            problem = examine_call(case, index, step) or problem
            case.unusable.update(step.writes)
            return problem
        # After an earlier fault, the target's inputs may be ones that nobody accepts.
        follows = problem.kind == "error" and case.faulty and reference_rejects(case, index)
        return Problem("consequence", [], "") if follows else problem
    if isinstance(step, Place):
        try:
            case.enter(index, step.var.key, step.value)
        except Malformed as malformed:
            evidence = evidence_of_malformed(malformed.kind, None)
            return Problem(malformed.kind, malformed.ranks, f"a new tensor: {malformed}", evidence=evidence)
    if not isinstance(step, Call) or step.must_raise:
        return None
    return examine_call(case, index, step) if step.gradients is None else examine_backward(case, index, step)


def _correlate(case: GatheredCase, index: int) -> Problem | None:
    """Check `pcc` for a step that is within the user's tolerances. Without any, it is right already."""
    step, least = case.program[index], case.strictness.pcc
    if least is None or not case.strictness.given or not isinstance(step, Call) or step.op.compare:
        return None
    with case.correlating():
        problem = _examine(case, index)
    if problem is None:
        return None
    if problem.diff:
        found = correlation(problem.diff.actual.value, problem.diff.expected)
        return poor_correlation(problem, found, least, problem.evidence.key)
    for key, expected in case.trace.expected[index].items():  # the op's rule has rejected its results
        whole = case.after[index].get(key)
        if (
            whole
            and whole.value.shape == expected.shape
            and (found := correlation(whole.value, expected)) < least
        ):
            return poor_correlation(problem, found, least, key)
    return None


def _inputs(case: GatheredCase, index: int) -> list[Input]:
    return case.rank_traces[case.ranks(index)[0]].inputs.get(index, [])


def _backward_context(case: GatheredCase, index: int) -> str:
    step = case.program[index]
    if not isinstance(step, Call) or step.gradients is None:
        return ""
    seeds = variables((step.kwargs.get("grad_tensors"), step.kwargs.get("grad_outputs")))
    given = [seed.sbp for var, seed in zip(step.reads, _inputs(case, index), strict=False) if var in seeds]
    layouts = " and ".join(f"[{', '.join(sbp)}]" for sbp in given)
    return f"in backward, from a gradient in {layouts}:\n" if given else "in backward: "
