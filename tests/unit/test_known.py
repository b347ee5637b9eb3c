import pytest

from autotest._engine.known import KnownFileError, add_known, read_known
from autotest._findings import Finding, Input, Tally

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
