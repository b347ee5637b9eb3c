"""What plain torch rejects, every rank of the target must reject."""

from autotest import autotest, raises, random, random_tensor, torch


@autotest(n=13)
def test_repeat_interleave_names_the_global_sizes():
    rows = random(1, 7).value()
    repeats = rows + random(1, 4).value()
    with raises(RuntimeError, match=rf"repeats.size\(0\) = {repeats} and input.size\(0\) = {rows}\b"):
        torch.repeat_interleave(
            random_tensor(2, rows), random_tensor(1, repeats, low=0, high=3, dtype=int), 0
        )


@autotest(n=26, check_errors=True)
def test_sizes_that_do_not_broadcast():
    return random_tensor(1, random(1, 5)) + random_tensor(1, random(1, 5))
