"""Every adapter passes the conformance suite, the guide's example too, and a faulty one does not."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import clean_env, run_pytest

GUIDE = Path(__file__).parents[2] / "docs" / "targets.md"
SUITE = ("--pyargs", "autotest.conformance")
needs_paddle = pytest.mark.skipif(not find_spec("paddle"), reason="pip install '.[paddle]'")

# Written against the first release: it derives from nothing, and has no member that came later.
RELEASED = """
from autotest._adapters.dtensor.adapter import DTensorTarget

class Adapter:
    name, script = "theirs", DTensorTarget.script

    def __init__(self):
        inner = DTensorTarget()
        for member in ("version prepare reset end_case place copy redistribute call allowing_constants "
                       "adopt read refuses").split():
            setattr(self, member, getattr(inner, member))
"""
FAULTY = """
import dataclasses
import torch
from autotest._adapters.dtensor.adapter import DTensorTarget

class Adapter(DTensorTarget):
    name = "theirs"

    def place(self, piece, stride, requires_grad):
        if piece.layout.pending and torch.distributed.get_rank():
            piece = dataclasses.replace(piece, local=piece.local * 0)
        if 0 in piece.shape:
            piece = dataclasses.replace(piece, local=piece.local.double())
        return super().place(piece, stride, requires_grad)

    def copy(self, tensor, local=None):
        return tensor.detach()

    def adopt(self, result, placement):
        return result

    def call(self, function, args, kwargs):
        torch.manual_seed(0)
        with torch.enable_grad():
            return function(*args, **kwargs)

    def refuses(self, error):
        return isinstance(error, RuntimeError)

    def version(self):
        return "the latest"
"""


def installed(folder, name, source, entry):
    """The environment in which the adapter is registered, as `pip install` leaves it."""
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[autotest.targets]\n{name} = {entry}\n")
    return clean_env(PYTHONPATH=str(folder))


def conform(folder, name, **options):
    run = run_pytest(folder, None, *SUITE, f"--autotest-target={name}", timeout=300, **options)
    assert len(run.report["tests"]) >= 19, run.output
    return run, {
        test["id"].split("::")[1].split("[")[0] for test in run.report["tests"] if test["outcome"] != "passed"
    }


@pytest.mark.parametrize("name", ["dtensor", "torch", pytest.param("paddle", marks=needs_paddle)])
def test_a_built_in_adapter_conforms(tmp_path, name):
    run, failed = conform(tmp_path, name)
    assert (run.status, failed) == (0, set()), run.output


@needs_paddle
def test_the_guides_example_conforms(tmp_path):
    text = GUIDE.read_text().partition("## Writing an adapter")[2]
    source = "\n\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    entry = re.search(r'^tiny = "(.*)"', text, re.MULTILINE)[1]
    run, failed = conform(tmp_path, "tiny", env=installed(tmp_path, "tiny", source, entry))
    assert (run.status, failed) == (0, set()), run.output


def test_an_adapter_of_the_first_release_conforms(tmp_path):
    run, failed = conform(tmp_path, "theirs", env=installed(tmp_path, "theirs", RELEASED, "theirs:Adapter"))
    assert (run.status, failed) == (0, set()), run.output


def test_each_fault_of_an_adapter_fails_its_test(tmp_path):
    run, failed = conform(tmp_path, "theirs", env=installed(tmp_path, "theirs", FAULTY, "theirs:Adapter"))
    assert failed >= {
        "test_it_describes_itself",
        "test_a_shard_reads_back",
        "test_each_rank_keeps_its_own_term",
        "test_a_copy_keeps_the_layout_and_has_its_own_data",
        "test_a_move_to_broadcast_gives_the_whole",
        "test_only_tensors_are_adopted",
        "test_gradients_reach_a_leaf_through_a_copy",
        "test_calls_follow_torchs_grad_mode",
        "test_the_seed_decides_a_draw",
        "test_an_accident_is_no_refusal",
    }, run.output
