"""Meshes with several axes, striped splits, and sweeps of redistribution."""

import shutil

import pytest
from harness import CASES, run_command, run_pytest, run_scripts

KINDS = """
    striped striped_columns striped_over_split uneven_outside uneven_inside split_with_partial axis_of_one
    permuted slice any_split
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    shutil.copy(CASES / "layout_faults.py", folder)
    return run_pytest(folder, "meshes", "--autotest-html=report.html", ranks=4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_in_each_kind_of_layout_is_found(run, kind):
    assert {each["kind"] for each in run.findings(f"test_fault[{kind}]")} == {"value"}


def test_a_sound_op_passes_in_all_of_them(run):
    test = run.test("test_sound")
    assert test["outcome"] == "passed" and all(test["layouts"].values()), run.output


def test_a_finding_shrinks_to_the_smallest_mesh_that_shows_it(run):
    small, nested = (run.findings(f"test_fault[{each}]")[0] for each in ("any_split", "striped_over_split"))
    assert (small["inputs"][0]["placement"], small["repro_ranks"]) == ([0, 1], 2)
    assert (nested["inputs"][0]["placement"], nested["repro_ranks"]) == ([[0, 1], [2, 3]], 4)
    assert f"--nproc_per_node 2 {small['repro']}" in run.output and "striped" in nested["layout_class"]
    kinds = "slice", "permuted", "split_with_partial"
    others = [run.findings(f"test_fault[{each}]")[0]["repro"] for each in kinds]
    endings = run_scripts([small["repro"]], 2) + run_scripts([nested["repro"], *others], 4)
    assert all("AssertionError" in str(each) for each in endings), endings


PINNED = """
from torch.distributed.tensor.placement_types import _StridedShard
from autotest import *

@autotest(n=8)
def test_drawn():
    x = random_tensor(2).to_global()
    assert x.placement.ranks == [[0], [1]]
    return x.sin()

@autotest(n=1)
def test_named():
    x = torch.arange(8.0).to_global(all_placement()[0], [_StridedShard(0, split_factor=2), sbp.broadcast])
    assert x.sbp == (sbp.split(0, stripes=2), sbp.broadcast)
    assert x.target.to_local().tolist() in ([0, 1, 4, 5], [2, 3, 6, 7])
    return x.sin()
"""


def test_a_mesh_is_pinned_and_stripes_are_named(tmp_path):
    run = run_pytest(tmp_path, PINNED, "--autotest-mesh=2x1")
    assert run.status == 0 and "2 passed" in run.output, run.output


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--mesh=2x"], "must be 1 to 5 sizes of axes"),
        (["--mesh=0x2"], "each from 1 up"),
        (["--mesh=2x2", "--ranks=3"], "--mesh=2x2 needs 4 ranks, but --ranks=3"),
        (["--mesh=100x100"], "past the limit of 64"),
    ],
)
def test_a_bad_mesh_is_named(tmp_path, options, says):
    run = run_command(tmp_path, "sweep", "sin", *options)
    assert run.status == 2 and says in run.output


def test_redistribution_is_swept_forward_and_backward(tmp_path):
    run = run_command(tmp_path, "sweep", "redistribute", "--mesh=2", "--dtype=float32")
    test = run.test("redistribute")
    assert test["cases"]["checked"] >= 9 * 5 and test["backward"]["checked"] and all(test["layouts"].values())
