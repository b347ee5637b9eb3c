"""In OneFlow's dialect, bernoulli of chances that have no one right answer."""

from autotest.compat.oneflow import all_cpu_placement, autotest, flow, random_tensor, torch


class TestChances(flow.unittest.TestCase):
    @autotest(n=1, auto_backward=False)
    def test_chances(test_case):
        chances = random_tensor(2, 8, 8, low=0.4, high=0.6)
        return torch.bernoulli(chances.to_global(all_cpu_placement()[0], flow.sbp.split(0)))
