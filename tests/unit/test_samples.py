"""Choosing ops by name, and taking their samples apart."""

import pytest
import torch

from autotest._catalog.opinfo import select
from autotest._cli.main import main
from autotest._explore.edits import OMITTED, edits_of
from autotest._explore.rules.fitting import fitted
from autotest._explore.rules.harvest import ValidCall
from autotest._explore.samples import Samples
from autotest._explore.sizes import find_groups, largest_size, with_sizes


def sample_of(name, *shapes):
    samples = Samples(select([name]), 0, 1).of(0, torch.float32)
    return next(each for each in samples if tuple(t.shape for t in each.tensors.values()) == shapes)


def acceptor(sample):
    def accepts(leaves):
        args, kwargs = sample.holding(leaves)
        try:
            sample.function(*args, **kwargs)
        except (RuntimeError, IndexError):
            return False
        return True

    return accepts


def names(*patterns, **options):
    return [each.name for each in select(patterns, **options)]


def test_ops_go_by_name_glob_alias_and_canonical_name():
    assert names("torch.ceil") == names("ceil_") == names("cei?") == ["ceil"]
    assert names("multiply", "mul") == ["mul"]
    assert names("fft.*2")[0] == "fft.fft2"
    assert names("nn.Linear", modules=True) == ["nn.Linear"]
    assert len(select(["max"])[0].infos) == 3
    assert len(select(["max.binary"])[0].infos) == 1


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("ciel", "ceil"),
        ("mse_loss", "are nn.functional.mse_loss"),
        ("F.conv2d", "are nn.functional.conv2d"),
        ("nn.Linear", "--modules"),
    ],
)
def test_an_unknown_op_gets_the_nearest_names(typed, hint):
    with pytest.raises(ValueError, match=hint):
        select(["ceil", typed])


def test_importing_op_db_leaves_the_backends_flags_free():
    select(["ceil"])
    assert not torch.backends.flags_frozen()


def test_equal_sizes_part_where_the_op_allows_it():
    sample = sample_of("mm", (5, 10), (10, 5))
    groups = {frozenset(each.slots) for each in find_groups(sample, acceptor(sample))}
    assert groups == {frozenset({(0, 0)}), frozenset({(0, 1), (1, 0)}), frozenset({(1, 1)})}


def test_a_size_in_an_argument_follows_its_tensor():
    sample = sample_of("view", (5, 5, 5))
    groups = find_groups(sample, acceptor(sample))
    leaves = with_sizes(sample.leaves, dict.fromkeys(groups, 2), acceptor(sample))
    assert leaves[0].shape == (2, 2, 2)


def test_indices_are_brought_into_a_smaller_size():
    sample = sample_of("gather", (10, 5), (5, 5))
    [rows] = [each for each in find_groups(sample, acceptor(sample)) if each.size == 10]
    leaves = with_sizes(sample.leaves, {rows: 2}, acceptor(sample))
    assert leaves[0].shape == (2, 5)
    assert leaves[2].max() == 1


def test_only_random_tensors_get_new_elements_and_larger_sizes():
    assert sample_of("acos", (20,)).ranges[0] == pytest.approx((-1, 1), abs=1e-3)
    definite = sample_of("linalg.cholesky", (5, 5))
    assert not definite.ranges
    assert [largest_size(definite, each) for each in find_groups(definite, acceptor(definite))] == [5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_sorted_tensor_stays_sorted(dtype):
    samples = [each for each in Samples(select(["bucketize"]), 0, 1).of(0, dtype) if each.leaves[1].numel()]
    assert samples and not any(1 in each.ranges for each in samples)
    groups = [(each, group) for each in samples for group in find_groups(each, acceptor(each))]
    growths = {((1, 0) in group.slots, largest_size(each, group) > group.size) for each, group in groups}
    assert (True, True) not in growths and {(True, False), (False, True)} <= growths


def test_a_size_is_not_passed_on_as_a_dtype():
    view, x = torch.ops.aten.view, torch.ones(100)
    assert fitted(view.dtype, ValidCall(None, (x, 100), {})) is None
    assert fitted(view.dtype, ValidCall(None, (x, torch.int32), {})).args[1] is torch.int32


def test_arguments_change_come_and_go():
    bare = {edit.where: edit.options for edit in edits_of(sample_of("argmax", (3, 5)))}
    assert bare == {"dim": (0, -1), "keepdim": (True,)}
    given = Samples(select(["argmax"]), 0, 1).of(0, torch.float32)[-1]
    edits = {edit.where: edit.options for edit in edits_of(given)}
    assert given.arguments[1] == {"dim": 2, "keepdim": True}
    assert edits == {1: (-2, 1, 3), 2: (False,), "dim": (OMITTED,), "keepdim": (OMITTED,)}


def made_up(name, parameter):
    """All values that edits give the parameter, in any sample of the op."""
    return {
        option
        for sample in Samples(select([name]), 0, 1).of(0, torch.float32)
        for edit in edits_of(sample)
        for option in edit.options
        if sample.parameters.get(edit.where, edit.where) == parameter and option is not OMITTED
    }


@pytest.mark.parametrize(
    ("name", "parameter", "is_valid"),
    [
        ("grid_sampler_2d", "padding_mode", lambda code: code in (0, 1, 2)),
        ("grid_sampler_2d", "interpolation_mode", lambda code: code in (0, 1, 2)),
        ("nn.functional.layer_norm", "eps", lambda eps: eps > 0),
        ("nn.functional.huber_loss", "delta", lambda delta: delta > 0),
        ("nn.functional.dropout", "p", lambda p: 0 <= p <= 1),
        ("nn.functional.smooth_l1_loss", "beta", lambda beta: beta >= 0),
        ("nn.functional.conv2d", "padding", lambda padding: padding >= 0),
        ("topk", "k", lambda k: k > 0),
    ],
)
def test_no_argument_is_made_up_outside_its_domain(name, parameter, is_valid):
    values = made_up(name, parameter)
    assert values and all(map(is_valid, values)), values


def test_dimensions_and_operands_take_either_sign():
    for name, parameter in (("cumsum", "dim"), ("tril", "diagonal"), ("addmm", "beta")):
        assert min(values := made_up(name, parameter)) < 0 < max(values)


def test_a_code_that_equals_a_size_does_not_follow_it():
    for sample in Samples(select(["grid_sampler_2d"]), 0, 1).of(0, torch.float32):
        slots = [slot for group in find_groups(sample, acceptor(sample)) for slot in group.slots]
        assert slots and all(dim is not None for _, dim in slots)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: command"),
        ("sweep --shard 0/2", "I from 1 to N"),
        ("sweep --shard 3/2", "I from 1 to N"),
        ("sweep --dtype float33", "choose from float32"),
        ("models --dtype int8", "choose from float32, float64, float16, bfloat16\n"),
        ("models --dtype float33", "choose from float32, float64, float16, bfloat16\n"),
        ("sweep --cases 0", "from 1 up"),
        ("sweep --target nope", "unknown target"),
        ("sweep ceil --ranks 1000", "limit of 64"),
        ("sweep ceil --known missing.toml", "missing.toml"),
        ("sweep ceil --write-known", "needs --known"),
        ("sweep ciel", "ceil"),
        ("sweep --ops-from missing.py", "no such file"),
        ("sweep --ops-from json", "no OpInfo"),
        ("fuzz --time -1", "positive number"),
        ("fuzz --replay nonsense", "not a whole replay token"),
    ],
)
def test_wrong_usage_names_its_cause_and_writes_nothing(line, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        status = main(line.split())
    except SystemExit as error:
        status = error.code
    assert status == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
