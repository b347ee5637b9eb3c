from dataclasses import replace

import pytest

from autotest._core.findings import Finding, Input, Tally
from autotest._engine.known.entries import KnownFileError, add_known, read_known
from autotest._engine.known.hints import hint_lines, stale_lines

ENTRY = """format = 1

# Reported upstream.
[[finding]]
op = "torch.add"
kind = "dtype"
layout = ["even", "partial+*"]
target = "dtensor"
versions = ">=2.13,<2.14"
reason = "divides by the mesh's size"
"""


def finding(*classes, kind="dtype", message=""):
    return Finding(kind, "torch.add", [0], message, [Input([2], "int64", ["B"], [0, 1], list(classes))])


def read(tmp_path, content):
    (tmp_path / "known.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_known(tmp_path / "known.toml")


def test_an_entry_matches_its_finding_and_no_other(tmp_path):
    [entry] = read(tmp_path, ENTRY)
    assert entry.matches(finding("even")) and entry.matches(finding("partial", "broadcast"))
    assert not entry.matches(finding("even", "broadcast")) and not entry.matches(
        finding("even", kind="value")
    )
    assert entry.applies("dtensor", "2.13.1")
    assert not entry.applies("dtensor", "2.14.0") and not entry.applies("other", "2.13.0")


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + ENTRY.encode(),
        ENTRY.replace("\n", "\r\n"),
        ENTRY.replace("partial+*", " * + partial"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, ENTRY)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("reason", "reasn", r"entry 1 \(torch.add\): unknown key 'reasn'; did you mean 'reason'"),
        ("reason =", "# reason =", "entry 1 .*reason is required"),
        ('"even"', '"evn"', "entry 1 .*unknown layout 'evn'"),
        (">=2.13,<2.14", "2.13", "entry 1 .*versions must be a range"),
        ('"dtensor"', '"dtenser"', "entry 1 .*unknown target 'dtenser'"),
        ('"dtype"', "3", "entry 1 .*kind must be a string"),
        ("[[finding]]", "[finding]", "double brackets"),
        ("[[finding]]", "[[findings]]", "did you mean 'finding'"),
        ('"dtype"', '"dtype', "not valid TOML.*line 6"),
        ("format = 1", "format = 2", "reads format 1"),
    ],
)
def test_a_typo_gets_the_file_the_entry_and_the_cause(tmp_path, right, wrong, cause):
    with pytest.raises(KnownFileError, match=rf"known\.toml: .*{cause}"):
        read(tmp_path, ENTRY.replace(right, wrong))


def test_a_mistyped_op_is_caught_if_the_entry_is_for_this_torch(tmp_path):
    mistyped = ENTRY.replace("torch.add", "torch.addd")
    assert read(tmp_path, mistyped.replace(">=2.13,<2.14", "<2"))
    with pytest.raises(KnownFileError, match=r"unknown op 'torch\.addd'; did you mean 'torch\.add'"):
        read(tmp_path, mistyped.replace(">=2.13,<2.14", ">=2"))


@pytest.mark.parametrize("start", [ENTRY, ENTRY.rstrip(), ENTRY.replace("\n", "\r\n"), "", None])
def test_adding_entries_keeps_what_is_there(tmp_path, start):
    path, new = tmp_path / "known.toml", finding("uneven", kind="value", message='"""\\ [[finding]]')
    if start is not None:
        path.write_bytes(start.encode())
    add_known(path, {"test_it": Tally(findings=[new], target="dtensor", version="2.13.0")})
    assert path.read_bytes().startswith((start or "").encode())
    assert read_known(path)[-1].matches(new)


def written(tmp_path, found, **tally):
    tallies = {"test_a.py::test_it[1]": Tally(findings=[found], target="dtensor", version="2.13.0", **tally)}
    add_known(tmp_path / "known.toml", tallies)
    return read_known(tmp_path / "known.toml")


def error(text, cause="RuntimeError", layout="even"):
    return replace(
        finding(layout, kind="error", message=f"the target raised {cause}: {text}"), error_type=cause
    )


@pytest.mark.parametrize(
    "fields", [{"op": "<lambda>"}, {"op": "Net.forward"}, {"op": "test body"}, {"has_own_target": True}]
)
def test_a_written_entry_for_the_users_own_code_is_for_its_test_alone(tmp_path, fields):
    [entry] = written(tmp_path, replace(finding("even"), **fields))
    assert entry.is_for("test_a.py::test_it[1]")
    assert not any(
        map(entry.is_for, ["test_a.py::test_it[2]", "test_a.py::test_other", "test_b.py::test_it[1]"])
    )


def test_a_written_entry_for_an_op_of_torch_is_for_its_dtypes_in_any_test(tmp_path):
    [entry] = written(tmp_path, finding("even"))
    floats = replace(finding("even"), inputs=[Input([2], "float32", ["B"], [0, 1], ["even"])])
    assert entry.is_for("test_b.py::test_other") and entry.matches(finding("even"))
    assert not entry.matches(floats)


@pytest.mark.parametrize(
    ("seen", "same", "other"),
    [
        ("shape '[2, 3]' is invalid for size 4", "shape '[]' is invalid for size 12", "shape '[2]' is odd"),
        ("cannot multiply (2x3 and 4x5)", "cannot multiply (10x3 and 1x1)", "cannot add (2x3 and 4x5)"),
        (
            "got (Shard(dim=0),) for float32",
            "got (Partial(sum), S(1)) for float32",
            "got (S(0),) for float64",
        ),
        ("\n  at /a/rule.py:12", "\n  at /b/rule.py:12", "\n  at /a/rule.py:40"),
    ],
)
def test_a_written_entry_for_an_error_hides_no_other(tmp_path, seen, same, other):
    [entry] = written(tmp_path, error(seen))
    assert entry.matches(error(seen)) and entry.matches(error(same))
    assert not entry.matches(error(other)) and not entry.matches(error(seen, "IndexError"))


def test_each_error_is_written_with_the_layouts_in_which_it_was_seen(tmp_path):
    first, second = error("no rule"), error("bad index", layout="uneven")
    entries = written(
        tmp_path, replace(first, seen_in=["even", "uneven"]), sightings={"a": first, "b": second}
    )
    assert [[entry.matches(each) for each in (first, second)] for entry in entries] == [
        [True, False],
        [False, True],
    ]
    assert not any(entry.matches(error("no rule", layout="uneven")) for entry in entries)


def hints(tmp_path, fields, **tally):
    fields = {"op": "torch.add", "kind": "value", "layout": "*", "reason": "seen"} | fields
    entries = read(tmp_path, "[[finding]]\n" + "".join(f'{key} = "{each}"\n' for key, each in fields.items()))
    return hint_lines(tmp_path / "known.toml", entries, {"test_it": Tally(**tally)})


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"op": "add"}, "did you mean 'torch.add'"),
        ({"op": "aten.add.Tensor"}, "did you mean 'torch.add'"),
        ({"op": "F.gelu"}, "did you mean 'torch.nn.functional.gelu'"),
        ({"op": "mse_loss"}, "did you mean 'torch.nn.functional.mse_loss'"),
        ({"op": "torch.multiply", "versions": ">=99"}, "'torch.mul'"),
        ({"op": "torch.Tensor.__radd__"}, "'torch.add'"),
        ({"op": "torch.conv1d"}, "'torch.nn.functional.conv1d'"),
        ({"op": "torch.ops.aten.sin.default"}, "'torch.ops.aten.sin'"),
        ({"op": "torch.ops.aten.sine"}, "no such op"),
        ({"op": "*"}, "no pattern"),
        ({"op": "test_it.<locals>.double"}, "'double'"),
        ({"op": "test setup", "kind": "hang"}, "outside any case"),
        ({"op": "test body"}, "always in an op"),
        ({"op": "test body", "kind": "hang", "layout": "even"}, "write 'none'"),
        ({"layout": "none+even"}, "without inputs"),
        ({"layout": "partial+*", "target": "torch"}, "every tensor is 'broadcast'"),
        ({"error": "RuntimeError"}, "no exception"),
        ({"versions": ">=2.14,<2.13"}, "no version is"),
        ({"versions": "==2.13.0+cpu"}, "after '+'"),
    ],
)
def test_an_entry_that_can_never_match_loads_and_gets_a_hint(tmp_path, fields, hint):
    [line] = hints(tmp_path, fields)
    assert "known.toml: entry 1" in line and "can never match" in line and hint in line


@pytest.mark.parametrize("op", ["torch.multiply", "torch.Tensor.mul"])
def test_an_alias_is_told_its_ops_name(tmp_path, op):
    with pytest.raises(KnownFileError, match=r"did you mean 'torch\.mul'"):
        hints(tmp_path, {"op": op})


def test_an_entry_that_can_match_gets_no_hint(tmp_path):
    for op in ("torch.add_", "torch.Tensor.__getitem__", "torch.ops.aten.add.Tensor", "to_global", "swish"):
        assert not hints(tmp_path, {"op": op, "versions": ">2.13,<2.14"})
    assert not hints(tmp_path, {"op": "add"}, calls={"add": {"even": {"right": 1}}})


def test_a_near_miss_of_a_failing_op_gets_a_hint(tmp_path):
    [line] = hints(tmp_path, {"op": "my_swsh"}, findings=[replace(finding("even"), op="my_swish")])
    assert "did you mean 'my_swish'" in line


def test_an_entry_from_before_stripes_matches_what_it_matched(tmp_path):
    [entry] = read(tmp_path, ENTRY)
    [striped] = read(tmp_path, ENTRY.replace('"even"', '"even+striped"'))
    assert entry.matches(finding("even", "striped")) and not entry.matches(finding("uneven", "striped"))
    assert striped.matches(finding("even", "striped")) and not striped.matches(finding("even"))


def test_an_intermittent_entry_is_not_pointed_out(tmp_path):
    tallies = {"it": Tally(calls={"torch.add": {"even": {"right": 1}}}, target="dtensor", version="2.13.0")}
    assert "entry 1" in stale_lines(tmp_path, read(tmp_path, ENTRY), tallies)[1]
    [entry] = read(tmp_path, ENTRY + "intermittent = true")
    assert not stale_lines(tmp_path, [entry], tallies) and entry.matches(finding("even"))
    with pytest.raises(KnownFileError, match="must be true or false"):
        read(tmp_path, ENTRY + 'intermittent = "false"')
