"""The time and the memory of such a case are in `benchmarks/large_tensors.py`."""

from harness import run_pytest

SOURCE = """
import os
import torch
from autotest import all_placement, autotest, dual, random_tensor, sbp

def one_element_wrong(x):
    with open(f"calls{os.environ['RANK']}", "a") as log:
        print(x.numel(), file=log)
    y = x.exp()
    y.to_local()[7, 7] *= 1 + 0.001 * int(os.environ["RANK"])
    return y

@autotest(n=1)
def test_huge():
    x = random_tensor(shape=(2200, 1000), requires_grad=False).to_global(all_placement()[0], sbp.split(0))
    return dual(torch.exp, one_element_wrong)(x)
"""


def test_a_huge_case_of_fixed_size_is_judged_and_runs_only_once(tmp_path):
    finding = run_pytest(tmp_path, SOURCE).finding("test_huge")
    assert "wrong in 1 of" in finding["message"] and "(1107, 7)" in finding["message"]
    assert (finding["ranks"], finding["reproduces"]) == ([1], None) and finding["replay"]
    assert (tmp_path / "calls0").read_text().split() == ["2200000"]
