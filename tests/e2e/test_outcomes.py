"""No run ends green that compared too little. `tests/unit/test_conclusion.py` has the rule itself."""

import signal

import pytest
from harness import BIN, LAUNCHERS, finish, run_command, run_pytest, start, wait_for

DECLINED = """
import pytest
from autotest import autotest, dual, random_tensor

def double(x):
    return x * 2

def only_whole(x):
    if x.placements[0].is_shard():
        raise NotImplementedError("no shards here")
    return x * 2

@autotest(n=13)
def test_declined():
    return dual(double, only_whole)(random_tensor(2))

@autotest(min_ranks=64)
def test_never_run():
    return random_tensor(2).sin()

def test_ordinary():
    pass

@pytest.mark.skip
def test_ordinary_skip():
    pass
"""


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_target_that_declines_every_split_input(tmp_path, launcher):
    run = run_pytest(tmp_path, DECLINED, launcher=launcher)
    test = run.test("test_declined")
    assert test["outcome"] == "skipped" and test["cases"]["checked"]
    assert "declined every split input" in test["skipped_because"] and "no shards here" in run.output
    if launcher == "torchrun":  # which has one status for all failures
        assert run.status == 1 and "(exitcode: 5)" in run.output
    else:
        assert run.status == 5


@pytest.mark.parametrize("chosen", ["ordinary_skip", "ordinary or never_run"])
def test_ordinary_tests_keep_their_status(tmp_path, chosen):
    assert run_pytest(tmp_path, DECLINED, "-k", chosen).status == 0


# As pytest-rerunfailures does it.
RERUNS = """
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item, nextitem):
    for tries_left in (2, 1, 0):
        for report in runtestprotocol(item, nextitem=nextitem, log=False):
            if report.failed and tries_left:
                report.outcome = "rerun"
            item.ihook.pytest_runtest_logreport(report=report)
            if report.outcome == "rerun":
                break
        else:
            return True
"""
WRONG_AT_FIRST = """
import functools
import pytest
from autotest import autotest, dual, random_tensor

tries = []

@pytest.fixture
def is_first_try():
    tries.append(1)
    return len(tries) == 1

@autotest(n=2)
def test_it(is_first_try):
    return dual(lambda x: x * 2, lambda x: x * (3 if is_first_try else 2))(random_tensor(2))

@lambda test: functools.wraps(test)(lambda: None)
@autotest
def test_never_called():
    return random_tensor(2).sin()
"""


def test_neither_reruns_nor_decorators_make_a_pass(tmp_path):
    (tmp_path / "conftest.py").write_text(RERUNS)
    run = run_pytest(tmp_path, WRONG_AT_FIRST)
    assert (run.status, run.test("test_it")["outcome"]) == (1, "failed")
    assert run.findings("test_it")[0]["kind"] == "value" and "value finding in" in run.output
    assert "nothing was compared" in run.test("test_never_called")["failed_because"]


OPS = """
import time
from pathlib import Path
import torch
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

def double(x):
    import kernels  # only a worker ever imports it
    return kernels.double(x)

def waiting(x):
    while Path("hold").exists():
        Path("reached").touch()
        time.sleep(0.05)
    return x * 2

def misspelt(x):
    return torch.rellu(x)

def samples(info, device, dtype, requires_grad, **kwargs):
    yield SampleInput(torch.rand(4, dtype=dtype))

ops = [
    OpInfo(op.__name__, op=op, dtypes=floating_types(), sample_inputs_func=samples)
    for op in (double, waiting, misspelt)
]
"""
KERNEL = "def double(x):\n    return x * (2 if not hasattr(x, 'placements') else {})\n"


@pytest.fixture(scope="module")
def after_an_edit(tmp_path_factory):
    folder, arguments = tmp_path_factory.mktemp("edited"), ["sweep", "--ops-from=my_ops.py", "--cases=3"]
    (folder / "my_ops.py").write_text(OPS)
    (folder / "kernels.py").write_text(KERNEL.format(2))
    (folder / "hold").touch()
    process = start([BIN / "autotest", *arguments, "--jobs=1", "--out=."], folder)
    wait_for(folder / "reached", process)
    process.send_signal(signal.SIGINT)
    assert finish(process, folder, 60).test("double")["outcome"] == "passed"
    (folder / "hold").unlink()
    (folder / "kernels.py").write_text(KERNEL.format(3))
    return run_command(folder, *arguments)


def test_a_sweep_keeps_no_pass_of_code_that_has_changed(after_an_edit):
    assert "starting afresh: kernels.py has changed" in after_an_edit.output
    assert after_an_edit.findings("double")[0]["kind"] == "value"


def test_a_mistake_in_a_users_op_is_an_error(after_an_edit):
    finding = after_an_edit.finding("misspelt")
    assert finding["kind"] == "error" and "no attribute 'rellu'" in finding["message"]


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["sweep", "arange", "ceil", "--dtype=bool"], 5, "skipped: ceil: it does not take bool"),
        (["fuzz", "arange", "--time=0.001"], 5, "none of the ops was part of a checked program"),
        (["sweep", "abs", "--shard=2/2"], 0, "This shard is empty"),
    ],
)
def test_a_command_that_compared_nothing(tmp_path, arguments, status, says):
    run = run_command(tmp_path, *arguments)
    assert run.status == status and says in run.output, run.output
