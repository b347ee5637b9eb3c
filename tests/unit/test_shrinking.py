import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotest._engine.shrink import Exhausted, Shrinker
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
