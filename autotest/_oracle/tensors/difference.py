"""A result that differs from the reference's, while the oracle looks for a sound reason."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from autotest._oracle.tensors.assembly import Whole
from autotest._oracle.tensors.closeness import Strictness, differing, distance, in_blocks, plain_allowance
from autotest._program.edges import Key
from autotest._program.memory import reclaim

Tensors = dict[Hashable, torch.Tensor]
Results = dict[Key, torch.Tensor]
Run = Callable[[Tensors], Results]  # the reference, as a function of a step's operands


@dataclass
class Difference:
    """One result of the target. `wrong` marks the elements that nothing has explained yet."""

    actual: Whole
    expected: torch.Tensor
    precision: torch.dtype  # the coarsest dtype that its own step rounded it to
    strictness: Strictness
    wrong: torch.Tensor = field(init=False)
    measured: torch.Tensor | None = None  # what its operands add to the plain allowance
    spread: float = 0.0  # how far other right answers lie from `expected`, which a script has to pass too

    def __post_init__(self) -> None:
        terms = self.actual.size_of_terms
        self.wrong = differing(self.actual.value, self.expected, self.precision, self.strictness, terms)

    @property
    def allowance(self) -> torch.Tensor:
        return in_blocks(self._allowance, self.expected, self.actual.size_of_terms, self.measured)

    def _allowance(
        self, expected: torch.Tensor, terms: torch.Tensor | None, measured: torch.Tensor | None
    ) -> torch.Tensor:
        plain = plain_allowance(expected, self.precision, self.strictness, terms)
        return plain if measured is None else plain + measured

    def beyond(self, candidate: torch.Tensor, times: float = 1) -> torch.Tensor:
        """Which elements lie further from `candidate` than so many `times` their allowance."""

        def apart(actual: torch.Tensor, answer: torch.Tensor, *sizes: torch.Tensor | None) -> torch.Tensor:
            return distance(actual, answer) > times * self._allowance(answer, *sizes)

        return in_blocks(apart, self.actual.value, candidate, self.actual.size_of_terms, self.measured)

    def accept(self, candidate: torch.Tensor | None) -> None:
        """Clear the elements that lie within the allowance of another right answer."""
        if candidate is not None and candidate.shape == self.wrong.shape:
            self.wrong &= self.beyond(candidate)


def still_open(diffs: dict[Key, Difference]) -> dict[Key, Difference]:
    return {key: diff for key, diff in diffs.items() if diff.wrong.any()}


def attempt(run: Run, inputs: Tensors) -> Results:
    """The reference's results. It may reject perturbed or widened inputs, and then clears nothing."""
    try:
        with torch.random.fork_rng(devices=[]):
            return run(inputs)
    except Exception:
        return {}
    finally:
        reclaim(sum(each.numel() for each in inputs.values()))
