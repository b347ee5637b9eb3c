from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotest._draw.choices import Recipe
from autotest._engine.journal import Outcome
from autotest._engine.minimise import HUGE, Minimiser
from autotest._engine.settings import Settings
from autotest._engine.shrink import Exhausted, Shrinker
from autotest._engine.tokens import Token
from autotest._findings import Finding

START = {
    "mesh": 2,
    "size0": 27,
    "size1": 27,
    "arg0": 9,
    "tensor0.sbp0": 4,
    "tensor0.style": 3,
    "tensor0.seed": 77,
}


def shrunk(fails):
    return Shrinker([START], lambda example: example if fails(example[0]) else None).shrink(lambda: False)[0]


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

    assert Shrinker([START], reproduce).shrink(lambda: False) == [START]


def huge_shrunk(least_drawn, least_failing):
    """The elements of the example that is left of one with ten million, and of each try."""
    finding, tries = Finding("value", "op", [0], "wrong"), []

    def run(recipes, **_):
        tries.append(elements := least_drawn + recipes[-1].fixed["size0"])
        found = [finding] * (elements >= least_failing)
        return Outcome(
            "checked", [], found, choices=[recipes[-1].fixed], elements=elements, needs=[[]] * len(found)
        )

    runner = SimpleNamespace(run=run, test=SimpleNamespace(settings=Settings))
    minimiser = Minimiser(runner, finding, lambda _: False, lambda _: False)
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
