from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotest._core.findings import Finding
from autotest._draw.choices import Choice, Choices, Kind, Recipe
from autotest._draw.matrices import draw_matrices
from autotest._draw.values import sometimes_conjugated
from autotest._engine.outcome import Outcome
from autotest._engine.search.minimise import HUGE, Minimiser
from autotest._engine.search.shrink import Exhausted, Shrinker
from autotest._engine.settings import Settings
from autotest._engine.tokens import Token

START = {
    "mesh": 2,
    "size0": 27,
    "size1": 27,
    "arg0": 9,
    "tensor0.sbp0": 4,
    "tensor0.style": 3,
    "tensor0.seed": 77,
}
KINDS = [Kind.LAYOUT, Kind.SIZE, Kind.SIZE, Kind.ARGUMENT, Kind.LAYOUT, Kind.STYLE, Kind.SEED]
CHOICES = {name: Choice(kind, 100) for name, kind in zip(START, KINDS, strict=True)}


def shrunk(fails, start=START, choices=CHOICES):
    shrinker = Shrinker([start], choices, lambda example: example if fails(example[0]) else None)
    return shrinker.shrink(lambda: False)[0]


@pytest.mark.parametrize("kind", Kind)
def test_a_choice_shrinks_by_its_kind_whatever_its_name(kind):
    left = shrunk(lambda _: True, {"anything": 1}, {"anything": Choice(kind, 2)})["anything"]
    assert left == (kind in (Kind.SEED, Kind.SUBJECT))


def test_conjugate_views_and_repeated_eigenvalues_go_if_they_do_not_matter():
    choices = Choices("seed", Recipe(0, {"m.conjugated": 1, "m.repeated": 1}))
    sometimes_conjugated(
        choices, "m", draw_matrices(choices, "m", [3, 3], torch.complex64, "hermitian", None, None)
    )
    left = shrunk(lambda _: True, choices.made, choices.options)
    assert (left["m.conjugated"], left["m.repeated"]) == (0, 0)


def test_a_dropped_dimension_takes_its_size_along_and_the_split_follows():
    start = {"ndim": 2, "a": 4, "b": 5, "c": 6, "split": 2}
    choices = {name: Choice(Kind.SIZE, 8, "x", dim) for dim, name in enumerate("abc")}
    choices |= {"ndim": Choice(Kind.NDIM, 4, "x"), "split": Choice(Kind.SPLIT_DIM, 3, "x")}
    left = shrunk(
        lambda made: made["split"] <= made["ndim"] and made["abc"[made["split"]]] == 6, start, choices
    )
    assert (left["ndim"], left["a"], left["split"]) == (0, 6, 0)


def test_all_that_does_not_matter_goes():
    assert shrunk(lambda made: made["tensor0.sbp0"] > 0) == dict.fromkeys(START, 0) | {
        "tensor0.sbp0": 1,
        "tensor0.seed": 77,
    }


def test_sizes_that_must_be_equal_shrink_together():
    result = shrunk(lambda made: made["size0"] == made["size1"] >= 11 and made["size0"] % 2)
    assert result["size0"] == result["size1"] == 11


def test_other_values_are_tried_when_a_size_alone_loses_the_bug():
    assert shrunk(lambda made: made["tensor0.seed"] == (77 if made["size0"] > 3 else 4))["size0"] == 0


def test_the_search_ends_when_told_to():
    def reproduce(example):
        raise Exhausted

    assert Shrinker([START], CHOICES, reproduce).shrink(lambda: False) == [START]


def huge_shrunk(least_drawn, least_failing):
    """The elements of the example that is left of one with ten million, and of each try."""
    finding, tries = Finding("value", "op", [0], "wrong"), []

    def run(recipes, **_):
        tries.append(elements := least_drawn + recipes[-1].fixed["size0"])
        found = [finding] * (elements >= least_failing)
        return Outcome(
            "checked", findings=found, choices=[recipes[-1].fixed], elements=elements, needs=[[]] * len(found)
        )

    runner = SimpleNamespace(run=run, test=SimpleNamespace(settings=Settings), can_explain=lambda _: False)
    minimiser = Minimiser(runner, finding, CHOICES, lambda _: False, lambda _: False)
    _, [recipe] = minimiser.minimise_huge(Recipe(0, {"size0": 10**7 - least_drawn}), 0)
    return least_drawn + recipe.fixed["size0"], tries


@pytest.mark.parametrize(
    ("least_drawn", "least_failing", "left", "huge_tries"),
    [
        (1, 3, 3, 0),
        (1, 1000, 1000, 0),
        (1, 10**7, 10**7, 0),
        (5 * 10**6, 0, 5 * 10**6, 1),
        (5 * 10**6, 10**7, 10**7, 1),
        (10**7, 0, 10**7, 0),
    ],
)
def test_a_huge_case_is_tried_from_small_sizes_up(least_drawn, least_failing, left, huge_tries):
    elements, tries = huge_shrunk(least_drawn, least_failing)
    assert (elements, sum(each > HUGE for each in tries)) == (left, huge_tries)


@given(st.text(), st.integers(0), st.dictionaries(st.text(), st.integers(0)))
def test_tokens_carry_any_test_id_as_one_safe_word(test, seed, choices):
    token = Token(test, 0, seed, 2, "dtensor", [(3, choices)])
    assert Token.decode(token.encode()) == token
    assert all(each.isalnum() or each in ".:-_" for each in token.encode())


def test_foreign_and_broken_tokens_are_refused():
    text = Token("test", 0, 0, 2, "dtensor", [(0, START)]).encode()
    with pytest.raises(ValueError, match=r"from version 0\.0\.1"):
        Token.decode("0.0.1:" + text.partition(":")[2])
    with pytest.raises(ValueError, match="not a whole replay token"):
        Token.decode(text[:-9])
