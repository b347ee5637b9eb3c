"""`check_model` passes right plans, and names the layer of each planted fault."""

import pytest
from harness import run_pytest

DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
ALONE = "equals this rank's term alone"
FAULTS = {
    "no_all_reduce": ("value", "blocks.1.down", ALONE),
    "no_all_reduce_in_backward": ("gradient", "blocks.1.up", ALONE),
    "bias_on_every_rank": ("value", "blocks.1.down", ""),
    "sum_for_mean": ("gradient", "head.weight", "times the reference, the size of axis dp"),
    "unsynced_replicas": ("gradient", "head.weight", "mean along axis dp"),
    "wrong_dimension": ("value", "blocks.1.down", ""),
    "stated_dimension": ("shape", "blocks.1.down.weight", "as tp: S(0)"),
    "unsynced_norms": ("gradient", "blocks.0.norm.weight", ALONE),
    "frozen": ("gradient", "blocks.0.up.weight", "zero or missing"),
    "untied": ("gradient", "head.weight", "ties it to embed.weight"),
    "local_clipping": ("gradient", "head.weight", "right until before_step changed them\nthe replicas are"),
    "fault_before_clipping": ("gradient", "blocks.1.up", "ahead of before_step"),
    "a_quarter_off": ("value", "blocks.0.up", "1.25 times the reference"),
    "drifting_replicas": ("replica", "head.bias", "the replicas differ"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_pytest(tmp_path_factory.mktemp("models"), "models")


def layers(run, name):
    return {(row["name"], row["what"]): row for row in run.test(name)["models"][0]["layers"]}


@DTYPES
@pytest.mark.parametrize("plan", ["megatron", "sequence", "synced_norms", "ddp", "fsdp"])
def test_a_right_plan_passes_with_all_compared(run, plan, dtype):
    name = f"test_plan[{plan}-{dtype}]"
    assert run.test(name)["outcome"] == "passed", run.findings(name)
    rows = layers(run, name)
    assert {row["status"] for row in rows.values()} == {"right"}
    assert {("blocks.0.up", "output"), ("Net", "output.logits")} <= set(rows)
    assert rows["blocks.0.up.weight", "gradient"]["allowed"] < (1e-5 if dtype == "float32" else 0.1)


@DTYPES
@pytest.mark.parametrize("plan", FAULTS)
def test_a_fault_is_caught_at_its_layer(run, plan, dtype):
    kind, op, pattern = FAULTS[plan]
    finding = run.finding(f"test_plan[{plan}-{dtype}]")
    assert (finding["kind"], finding["op"]) == (kind, op)
    assert pattern in finding["message"]


def test_layouts_of_local_tensors_are_worked_out(run):
    rows = layers(run, "test_plan[megatron-float32]")
    assert rows["blocks.0.act", "output"]["layout"] == "tp: S(2)"
    assert rows["blocks.0.down.weight", "gradient"]["layout"] == "tp: S(1)"


def test_the_terminal_shows_the_layers_and_what_was_not_compared(run):
    assert "Net on tp=2, relative error by layer" in run.output
    assert run.test("test_uncompared")["outcome"] == "passed"
    assert "not compared in Sequential on tp=2: 0 (output)" in run.output


def test_buffers_and_the_dual_namespace(run):
    assert run.finding("test_buffers")["op"] == "1.running_mean"
    assert run.test("test_dual_torch_and_a_sharded_output")["outcome"] == "passed"


@pytest.mark.parametrize(("how", "kind"), [("raises", "desync"), ("exits", "crash")])
def test_a_rank_that_fails_is_named_with_its_module(run, how, kind):
    finding = run.finding(f"test_one_rank_fails[{how}]")
    assert (finding["kind"], finding["op"], finding["ranks"]) == (kind, "blocks.1.act", [1])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_bad_argument[mesh]", "needs 4 ranks"),
        ("test_bad_argument[axis]", "'dp' is not among the axes"),
        ("test_bad_argument[batch]", "the batch has 3 rows"),
        ("test_bad_argument[pattern]", "matches layouts['block.*']"),
        ("test_bad_argument[loss]", "got a tensor of shape (3, 6, 24)"),
        ("test_bad_argument[steps]", "steps=0"),
        ("test_bad_argument[many_steps]", "steps may be at most 10,000"),
    ],
)
def test_a_mistake_gets_a_message_and_no_finding(run, name, message):
    assert (run.test(name)["outcome"], run.findings(name)) == ("failed", [])
    assert message in run.output


def test_a_two_by_two_mesh(tmp_path):
    run = run_pytest(tmp_path, "models", "-k", "two_axes", ranks=4)
    assert run.test("test_two_axes[right]")["outcome"] == "passed", run.output
    assert layers(run, "test_two_axes[right]")["blocks.0.up", "output"]["layout"] == "dp: S(0), tp: S(2)"
    assert (
        "2.00 times the reference, the size of axis dp or the size of axis tp"
        in run.finding("test_two_axes[scaled]")["message"]
    )
    assert run.test("test_two_axes_with_spare_ranks")["outcome"] == "passed"
