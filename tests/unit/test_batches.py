"""Joining the batches of several ranks as the script would have made one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from autotest._runs.comparing.batches import has_same_elements, joined_part
from autotest._runs.comparing.padding import Pad, Padding

LENGTHS = st.lists(st.integers(2, 9), min_size=1, max_size=4)


def sequences(lengths, first=1):
    return list(torch.arange(first, first + sum(lengths)).split(lengths))


def collated(rows, side, pad_id):
    def padded(rows, value):
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    mask = padded([torch.ones_like(row) for row in rows], 0)
    return {"ids": padded(rows, pad_id), "mask": mask, "labels": padded(rows, -100)}


@given(LENGTHS, LENGTHS, st.sampled_from(["left", "right"]), st.sampled_from([0, 999]))
def test_batches_of_two_lengths_are_padded_as_the_script_pads(one, two, side, pad_id):
    parts = sequences([*one, 10]), sequences(two, first=100)
    joined = joined_part(Padding().applied([collated(rows, side, pad_id) for rows in parts]), 0, 1)
    torch.testing.assert_close(joined, collated([*parts[0], *parts[1]], side, pad_id))


def test_a_source_and_a_target_are_padded_each_in_its_own_way():
    def batch(sources, targets):
        return collated(sources, "left", 0) | {"target": collated(targets, "right", 0)["labels"]}

    sources, targets = sequences([3, 6, 2, 4]), sequences([5, 2, 7, 3])
    parts = [batch(sources[:2], targets[:2]), batch(sources[2:], targets[2:])]
    torch.testing.assert_close(joined_part(Padding().applied(parts), 0, 1), batch(sources, targets))


def test_no_padding_is_made_up_where_none_was_seen():
    batches = [{"ids": torch.tensor([[5, 6, 7], [8, 9, 4]])}, {"ids": torch.tensor([[3, 2], [6, 1]])}]
    assert joined_part(Padding().applied(batches), 0, 1) == {}


def test_flattened_labels_are_padded_row_by_row():
    labels = Padding({"ids": Pad(False, 0)}).labels(
        [torch.tensor([1, 2, 3, 4]), torch.tensor([5, 6, 7])], [2, 1]
    )
    assert torch.cat(labels).tolist() == [1, 2, -100, 3, 4, -100, 5, 6, 7]


def bags(rows):
    return {"tokens": torch.cat(rows), "offsets": torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)}


@pytest.mark.parametrize("collate", [bags, lambda rows: {"tokens": pad_sequence(rows)}])
def test_other_forms_are_the_same_only_with_the_same_tokens(collate):
    rows = sequences([3, 5, 4, 7])
    parts = [collate(rows[:2]), collate(rows[2:])]
    assert has_same_elements(parts, [collate(rows[::-1])])
    assert not has_same_elements(parts, [collate([rows[0] + 50, *rows[1:]])])


def test_batches_with_offsets_are_not_joined():
    assert joined_part([bags(sequences([3, 5])), bags(sequences([4, 7]))], 0, 1) == {}
