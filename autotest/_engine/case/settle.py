"""End a case with one verdict for all ranks: one exchange if it is clean, three if it must be judged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotest._core.findings import BODY, Finding, name_ranks
from autotest._engine.transport import gather
from autotest._oracle.evidence.trace import RankTrace
from autotest._oracle.fast_check import all_clear, summarise
from autotest._oracle.gathered import GatheredCase
from autotest._oracle.judge import Proven, Verdict, judge
from autotest._program.memory import reclaim
from autotest._program.steps import step_name
from autotest._proxy.target.errors import our_bug_text
from autotest._proxy.target.recorder import Recorder
from autotest._proxy.tensors.running import InternalError, running
from autotest._ranks.link import Level
from autotest._ranks.status import PATIENCE


@dataclass
class Ending:
    """How the body ended on one rank.

    done      it returned                  empty     it returned, with nothing to compare
    rejected  the reference raised         raised    the body itself did
    left      by a skip or the like        blocked   in a collective of the body's own
    aborted   another rank went elsewhere  stopped   there was no target to go on with
    broken    autotest itself failed
    """

    how: str
    message: str = ""
    cause: str = ""
    step: int | None = None
    reached: int = 0
    constants: int = 0
    has_outsiders: bool = False


def constants_differ(endings: list[Ending]) -> bool:
    finished = [each for each in endings if each.how == "done"]
    return len({each.constants for each in finished}) > len({each.reached for each in finished})


def cut_short(endings: list[Ending]) -> bool:
    """Ranks outside a placement have run ahead of a failure on its own ranks, which had to stop there."""
    return any(each.has_outsiders and each.how == "aborted" for each in endings)


def check_fast(
    recorder: Recorder, level: Level, ending: Ending, extra: Any
) -> tuple[list[Ending], Any, bool]:
    """The one exchange of every case. Returns all ranks' endings, rank 0's `extra`, and whether to judge."""
    link, strictness = recorder.link, recorder.strictness
    ending.reached, ending.has_outsiders = recorder.reached, recorder.has_outsiders
    ending.constants = recorder.constants if strictness.exact_replicas else 0
    is_whole = ending.how in ("done", "empty", "rejected")
    summary = summarise(recorder.trace, link.rank, strictness) if is_whole else None
    replies = link.exchange(level, "the end of a case", [vars(ending), summary, None if link.rank else extra])
    endings = [Ending(**reply[0]) for reply in replies.values()]
    if constants_differ(endings) or any(each.how == "broken" for each in endings):
        return endings, replies[0][2], False  # the ranks' traces do not belong together
    alike = len({(each.how, each.reached) for each in endings}) == 1
    is_clear = alike and all_clear([reply[1] for reply in replies.values()], strictness)
    return endings, replies[0][2], not is_clear


def judge_on_rank_0(
    recorder: Recorder, level: Level, endings: list[Ending], as_data: Callable[[Verdict], Any]
) -> Any:
    """Send all traces to rank 0, which judges them. Every rank gets what `as_data` makes of the verdict."""
    link, trace = recorder.link, recorder.trace
    # Judging runs the reference many times over, which must not count as a hang.
    link.status.restart_clock(PATIENCE * recorder.limits.timeout)
    recorder.release()
    reclaim(trace.elements())
    judged = None
    tag = "the examination of a case"
    if rank_traces := gather(link, level, tag, trace.seen, RankTrace.to_json, RankTrace.from_json):
        on_one_rank = recorder.target.on_one_rank if recorder.target.calls is None else None
        case = GatheredCase(trace, rank_traces, recorder.strictness, on_one_rank)
        try:
            with running(None):  # or the reference's reruns would be steps of a helper's caller
                verdict = judge(case, min(each.reached for each in endings))
                if not any(each.finding.kind == "desync" for each in verdict.findings):
                    verdict.findings += _parted_ways(case, endings)
                judged = as_data(verdict)
        except Exception as error:  # the target does not run here, and the reference's errors are caught
            raise InternalError(our_bug_text(error)) from error
    return link.exchange(level, "the verdict on a case", judged)[0]


def _parted_ways(case: GatheredCase, endings: list[Ending]) -> list[Proven]:
    """A finding if the body or the reference, rather than the target, took the ranks apart."""
    ways = {each.how for each in endings}
    raisers = [rank for rank, each in enumerate(endings) if each.how in ("raised", "rejected")]
    in_step = ways in ({"done"}, {"empty"}) and len({each.reached for each in endings}) == 1
    explained = ways & {"left", "stopped"} or ("aborted" in ways and case.faulty and not raisers)
    if in_step or len(raisers) == len(endings) or (explained and "raised" not in ways) or "left" in ways:
        return []
    blamed = raisers or [rank for rank, each in enumerate(endings) if each.how == "blocked"]
    doings: dict[str, list[int]] = {}
    for rank, each in enumerate(endings):
        doing = {"raised": "raised ", "rejected": "raised, in the reference, ", "blocked": ""}.get(each.how)
        doings.setdefault(
            f"went through {each.reached} steps" if doing is None else doing + each.message, []
        ).append(rank)
    lines = [f"{name_ranks(ranks)} {doing}" for doing, ranks in doings.items()]
    headline = "only some ranks raised" if raisers else "the ranks took different paths through the body"
    finding = Finding(
        "desync", BODY, blamed or list(range(len(endings))), "\n".join([headline, *sorted(lines, key=len)])
    )
    if blamed:
        first = endings[blamed[0]]
        finding.error_type = first.cause
        if first.how != "rejected" and 0 < first.reached <= len(case.program):
            after = f", after step {first.reached - 1}, {step_name(case.program[first.reached - 1])}\n"
            finding.message = finding.message.replace("\n", after, 1)
        if first.how == "rejected" and first.step is not None and first.step < len(case.program):
            finding.step, finding.op = first.step, step_name(case.program[first.step])
            finding.inputs = case.rank_traces[blamed[0]].inputs.get(first.step, [])
    return [Proven(finding)]
