"""`autotest search` with made-up comparisons, whose faults are rules about the settings."""

import itertools
import shlex
from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotest._core.findings import SCRIPT, Finding
from autotest._runs.commands import Command
from autotest._runs.search.loop import search
from autotest._runs.search.results import Results
from autotest._runs.search.space import Setting, Space
from autotest._runs.search.summary import Summary
from autotest._runs.verdict import Verdict

FIVE = [f"{name}=0,1,2" for name in "ABCDE"]
FOUR = FIVE[:4]


def space_of(vary, both=(), command="python train.py", ranks=None):
    parsed = [*map(Setting.parse, vary), *(Setting.parse(text, is_for_both=True) for text in both)]
    return Space(parsed, Command.parse(command, ranks))


def has(values, wanted):
    return wanted.items() <= values.items()


def wrong(op="weight", kind="gradient", message="it is wrong"):
    return Verdict("", "", findings=[Finding(kind, op, [0], message)])


def refused(message="these do not fit"):
    return Verdict("", "", findings=[Finding("crash", SCRIPT, [0], message)], is_refused=True)


def first_of(*faults):
    """A comparison that only reports the first fault, as one that stops at the first difference does."""
    return lambda values: next((wrong(op) for op, wanted in faults if has(values, wanted)), None)


def searched(space, compare, most=None, results=None, stop_after=None, **options):
    """The time is up after `most` comparisons."""
    results = results or Results(space)

    def start(combination):
        assert combination not in results.verdicts
        future = Future()
        future.set_result(compare(space.values(combination)) or Verdict("", "", steps=3))
        return future

    steps = search(results, start, lambda: most is None or len(results.verdicts) < most, **options)
    list(itertools.islice(steps, stop_after))
    return results


def found(results):
    findings = [finding for _, _, tally in Summary(results).tests() for finding in tally.findings]
    return sorted(((finding.op, finding.settings) for finding in findings), key=str)


def changes(names, count):
    chosen = st.permutations(names).map(lambda shuffled: sorted(shuffled[:count]))
    return chosen.flatmap(lambda own: st.fixed_dictionaries(dict.fromkeys(own, st.sampled_from("12"))))


@settings(max_examples=25)
@given(st.integers(0, 10**9), st.integers(0, 4), st.sampled_from([1, 3]))
def test_five_settings_of_three_values_have_every_pair_within_20_comparisons(seed, both, jobs):
    results = searched(
        space_of(FIVE[both:], FIVE[:both]), lambda _: None, stop_after=20, seed=seed, jobs=jobs
    )
    assert len(results.covered_pairs()) == results.space.pair_count == 90


@settings(max_examples=25)
@given(changes("ABCDE", 2), st.integers(0, 99))
def test_a_fault_of_two_settings_is_seen_within_20_comparisons_and_shrunk_when_time_is_up(fault, seed):
    results = searched(space_of(FIVE), first_of(("weight", fault)), most=20, seed=seed)
    assert any(verdict.new for verdict in list(results.verdicts.values())[:20])
    assert found(results) == [("weight", fault)]
    assert len(results.verdicts) <= 30


@settings(max_examples=8)
@given(changes("ABCD", 3), st.sampled_from([1, 2]))
def test_a_fault_of_three_settings_is_shrunk_to_them_and_every_combination_is_tried(fault, jobs):
    results = searched(space_of(FOUR[:3], FOUR[3:]), first_of(("weight", fault)), jobs=jobs)
    assert found(results) == [("weight", fault)]
    assert len(results.verdicts) == 81


@pytest.mark.parametrize("second", ["weight", "bias"])
@pytest.mark.parametrize("seed", range(4))
def test_a_fault_that_hides_behind_another_is_found_soon(second, seed):
    faults = [("weight", {"A": "1"}), (second, {"B": "2", "C": "1"})]
    results = searched(space_of(FIVE), first_of(*faults), most=35, seed=seed)
    assert found(results) == sorted(faults, key=str)


def test_each_finding_comes_once_and_other_combinations_point_to_it():
    def compare(values):
        if values["ranks"] != "1" and values["ACCUM"] != "1":
            return wrong("head" if values["DTYPE"] == "bf16" else "norm")

    results = searched(space_of(["ranks=1,2,4", "ACCUM=1,2,4"], ["DTYPE=fp32,bf16"]), compare)
    assert found(results) == [("norm", {"ranks": "2", "ACCUM": "2"})]
    tests = {name: (conclusion, tally) for name, conclusion, tally in Summary(results).tests()}
    assert "ranks=4,ACCUM=4;" in tests["ranks=2,ACCUM=2,DTYPE=fp32"][1].findings[0].message
    conclusion, tally = tests["ranks=4,ACCUM=2,DTYPE=bf16"]
    assert conclusion.outcome == "failed" and not tally.findings
    assert "ranks=2,ACCUM=2,DTYPE=fp32 again: gradient finding in head" in conclusion.why
    assert tally.run["settings"] == {"ranks": "4", "ACCUM": "2", "DTYPE": "bf16"}
    assert Summary(results).status == 1


def test_faults_are_not_taken_for_one_because_they_share_settings():
    faults = [
        ("weight", {"A": "1", "B": "1"}),
        ("weight", {"A": "2", "B": "2"}),
        ("bias", {"A": "1", "B": "2"}),
    ]
    assert found(searched(space_of(FIVE[:3]), first_of(*faults))) == sorted(faults, key=str)


@pytest.mark.parametrize(("values", "count"), [("0,0.1,1e-3", 1), ("sft,dpo,kto", 2)])
def test_values_for_both_runs_share_a_finding_only_if_they_are_numbers(values, count):
    def compare(chosen):
        return wrong() if chosen["A"] == "1" and chosen["LOSS"] != values.partition(",")[0] else None

    assert len(found(searched(space_of(["A=0,1"], [f"LOSS={values}"]), compare))) == count


def test_a_crash_beside_a_silent_fault_is_a_finding_of_its_own():
    def compare(values):
        return (
            wrong(SCRIPT, "crash")
            if has(values, {"A": "1", "B": "1"})
            else first_of(("weight", {"A": "1"}))(values)
        )

    assert found(searched(space_of(FIVE[:3]), compare)) == [
        (SCRIPT, {"A": "1", "B": "1"}),
        ("weight", {"A": "1"}),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_the_pairs_of_refused_combinations_are_tried_in_others(seed):
    def compare(values):
        return refused() if has(values, {"A": "0", "B": "1"}) or has(values, {"C": "2", "D": "2"}) else None

    results = searched(space_of(FIVE), compare, most=32, seed=seed)
    summary = Summary(results)
    assert summary.about()["covered_pairs"] == 88
    assert (found(results), summary.status) == ([], 0)
    skipped = {conclusion.why for _, conclusion, _ in summary.tests() if conclusion.outcome == "skipped"}
    assert skipped == {"the script refused it: these do not fit"}
    assert "\n".join(summary.lines()).count("these do not fit") == 1


def test_settings_that_are_only_accepted_together_are_put_back_together():
    def compare(values):
        return refused() if values["A"] != values["B"] else first_of(("weight", {"C": "1"}))(values)

    space = space_of(FOUR)
    results = Results(space, {(1, 1, 1, 2): wrong()})
    assert found(searched(space, compare, most=0, results=results)) == [("weight", {"C": "1"})]


@pytest.mark.parametrize(
    "failure",
    [
        lambda: Verdict("", "", obstacle="no such file", has_reference_failed=True),
        lambda: wrong(SCRIPT, "crash", "no such file"),
        lambda: refused("no such file"),
    ],
)
def test_a_failing_reference_is_said_once_and_not_run_again_and_again(failure):
    results = searched(space_of(FOUR[:3], ["S=a,b"]), lambda _: failure())
    summary = Summary(results)
    assert len(results.verdicts) <= 4
    assert (found(results), summary.status) == ([], 5)
    assert "\n".join(summary.lines()).count("no such file") == 1
    assert [conclusion.outcome for _, conclusion, _ in summary.tests()] == ["skipped"] * 54


def test_the_other_references_go_on_when_one_fails_but_the_search_does_not_pass():
    def compare(values):
        if values["S"] == "b":
            return Verdict("", "", obstacle="no such file", has_reference_failed=True)

    results = searched(space_of(FOUR[:2], ["S=a,b"]), compare)
    assert sum(map(results.has_passed, results.verdicts)) == 9
    assert Summary(results).status == 5


def test_runs_that_cannot_be_lined_up_cover_nothing_and_do_not_pass():
    def compare(values):
        return Verdict("", "", obstacle="other weights") if values["A"] == "2" else None

    summary = Summary(searched(space_of(FOUR[:2]), compare))
    assert (summary.about()["covered_pairs"], summary.status) == (6, 5)
    assert "\n".join(summary.lines()).count("other weights") == 1


def test_a_known_finding_is_not_shrunk_and_does_not_fail():
    def compare(values):
        return Verdict("", "", findings=[Finding("gradient", "weight", [0], "", known=True)])

    summary = Summary(searched(space_of(FOUR[:2]), compare))
    assert summary.status == 0
    assert {conclusion.outcome for _, conclusion, _ in summary.tests()} == {"xfailed"}


def test_a_search_goes_on_from_its_verdicts_as_if_it_had_not_stopped():
    space, compare = space_of(FOUR), first_of(("weight", {"A": "1", "D": "2"}))
    straight = searched(space, compare, most=25)
    stopped = searched(space, compare, stop_after=9)
    assert "fewer settings may show it" in "\n".join(Summary(stopped).lines())
    assert list(searched(space, compare, most=25, results=stopped).verdicts) == list(straight.verdicts)


def test_a_search_of_countless_combinations_starts_at_once():
    results = searched(space_of([f"S{at}=a,b,c,d" for at in range(20)]), lambda _: None, most=2)
    assert len(results.covered_pairs()) == 2 * 190


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\\"), max_size=8).filter(
        lambda text: text != "x"
    )
)
def test_a_value_reaches_the_command_and_its_compare_line_as_text(value):
    listed = "x," + value.replace(",", "\\,")
    space = space_of([f"ARG={listed}", f"ENV={listed}"], command="K={ARG} python train.py --arg={ARG} {tmp}")
    command = Command(("python", "train.py", f"--arg={value}", "{tmp}"), {"K": value, "ENV": value})
    assert space.command_of((1, 1)) == command
    words = shlex.split(shlex.join(space.compare_words((1, 1))))
    assert Command.of(words[words.index("--") + 1 :]) == command
    assert Command.parse(words[words.index("--reference") + 1]) == space.command_of((0, 0))


def test_a_value_is_not_searched_for_placeholders():
    space = space_of(["A=x,{B}", "B=1,2"], command="python {A} {B}")
    assert space.command_of((1, 1)).words == ("python", "{B}", "2")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python t.py", Command(("python", "t.py"), {}, 2)),
        ("python t.py --dp {ranks}", Command(("python", "t.py", "--dp", "2"), {}, 2)),
        (
            "bin/torchrun --nproc_per_node={ranks} t.py",
            Command(("bin/torchrun", "--nproc_per_node=2", "t.py")),
        ),
    ],
)
def test_ranks_are_started_unless_a_launcher_gets_their_number(command, expected):
    assert space_of(["ranks=1,2"], command=command).command_of((1,)) == expected


def test_the_reference_takes_first_values_but_shares_those_for_both():
    words = space_of(["ranks=1,2", "A=1,4"], ["S=0,0.1"]).compare_words((1, 1, 1), ["--steps=3"])
    assert shlex.join(words) == (
        "autotest compare --steps=3 --ranks 2 --reference-ranks 1 "
        "--reference 'A=1 S=0.1 python train.py' -- A=4 S=0.1 python train.py"
    )


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"vary": ["A"]}, "must be NAME=a,b"),
        ({"vary": ["A B=1,2"]}, "must be NAME=a,b"),
        ({"vary": ["A=1"]}, "at least one more"),
        ({"vary": ["A=1,2,1"]}, "'1' twice"),
        ({"vary": ["ranks=1,01"]}, "'1' twice"),
        ({"vary": ["ranks=0,1"]}, "from 1 to 64"),
        ({"vary": ["tmp=1,2"]}, "another name"),
        ({"vary": ["A=1,2"], "both": ["A=3"]}, "A is given twice"),
        ({"vary": [], "both": ["A=1,2"]}, "at least one --vary"),
        ({"vary": ["ranks=1,2"], "ranks": 2}, "--ranks fixes"),
        ({"vary": ["WORLD_SIZE=1,2"], "ranks": 2}, "autotest sets WORLD_SIZE"),
        ({"vary": ["A=1,2"], "command": "A=3 python t.py"}, "the command sets it too"),
        ({"vary": [f"S{at}=1,2" for at in range(25)]}, "limit of 24"),
        ({"vary": [f"{name}={','.join(map(str, range(400)))}" for name in "AB"]}, "limit of 100,000"),
    ],
)
def test_bad_settings_are_named(arguments, error):
    with pytest.raises(ValueError, match=error):
        space_of(**arguments)
