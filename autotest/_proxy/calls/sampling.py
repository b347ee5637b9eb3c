"""Check a random op by calling it again and again, and let the reference go on with the target's sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from autotest._oracle.evidence import kinds as evidence
from autotest._oracle.evidence.problems import show
from autotest._oracle.evidence.trace import piece_from_json, piece_to_json, tensor_from_json, tensor_to_json
from autotest._oracle.forward import randomness
from autotest._oracle.rules import rule_arguments
from autotest._oracle.tensors.assembly import Malformed, Whole, assemble, reduced, replica_groups
from autotest._oracle.tensors.closeness import identical, same_elements
from autotest._oracle.tensors.results import SCALAR, as_tensor, is_number_key
from autotest._program.replay import filled, overwrite, run_call, shard
from autotest._program.steps import Draw, Place, Var
from autotest._proxy.calls.state import CallState
from autotest._proxy.target.recorder import FAILED
from autotest._proxy.tensors.running import running
from autotest._proxy.tensors.values import Value
from autotest._ranks.devices import seed_device
from autotest._ranks.link import Level
from autotest.placement import members
from autotest.targets.protocol import Piece, Target

_KEPT = 512  # the statistics look at this many elements of each shard
_JOINT = 32  # how many draws of a round are also checked one by one


def seed_generators(target: Target, generators: Sequence[torch.Generator], seed: int) -> None:
    target.seed(seed)
    for generator in generators:
        generator.manual_seed(seed)
    seed_device(seed)


class _Broken(Exception):
    """Ends the check of a random op with a finding."""

    def __init__(self, ranks: list[int], message: str, shown_by: evidence.WrongDraw) -> None:
        super().__init__(message)
        self.ranks, self.evidence = ranks, shown_by


class Sampler:
    """The check of one random call, which all ranks make together.

    `before` has the inputs' pieces from before the call, and `again` calls the target once more.
    """

    def __init__(
        self, call: CallState, draw: Draw, before: Mapping[Value, Piece | None], again: Callable[..., Any]
    ) -> None:
        self.call, self.draw, self.before, self.again = call, draw, before, again
        self.recorder, self.step, self.index = call.recorder, call.step, call.index
        self.rule, self.seed = call.rule, draw.seed
        self.inputs: dict[Var, torch.Tensor] = {}  # the target's, whole
        self.terms: dict[Var, torch.Tensor] = {}  # of those that are pending sums, the size of their terms
        self.samples: dict[str, Whole] = {}
        # What is drawn: the results by path, and the arguments that it only writes to by key.
        self.written = {v.key: v for v in call.changed if v in before and v not in call.made.values()}
        self.drawn = call.made | self.written

    def check(self) -> None:
        judged = self.recorder.strictness.check_values
        try:
            if not self._take_over() or not judged:
                return
            if not self.call.op.repeatable or self.step.code.left_gradients or self._has_random_numbers():
                why = "cannot check a random Python number, or a random call that keeps state or gradients"
                self.recorder.note(self.index, "refused", why)
                return
            self.draw = replace(self.draw, follows_seed=self.step.differentiable and self._follows_seed())
            if self.rule.statistics:
                self._test_distribution()
        except _Broken as broken:
            if judged:
                self.recorder.note(
                    self.index, "random", str(broken), ranks=broken.ranks, evidence=broken.evidence
                )
        except Malformed:
            pass  # the judge has the same pieces, and says what is wrong with them
        finally:
            self.call.amend(draw=self.draw)

    def _draw(self, seed: int, fill: float | None = None) -> dict[str, Piece]:
        """The target's results for a seed. `fill` replaces the elements of the first argument."""
        target = self.recorder.target
        self.recorder.repeats += 1
        self.recorder.link.status.restart_clock(self.recorder.limits.timeout)  # our repeats are no hang

        copies: dict[str, Any] = {}

        def argument(leaf: Value) -> Any:
            piece = self.before.get(leaf)
            if piece and fill is not None and leaf is self.call.inputs[0]:
                return target.copy(leaf.target, torch.full_like(piece.local, fill))
            if piece and leaf in self.call.changed:
                if leaf.key not in copies:
                    copies[leaf.key] = target.copy(leaf.target, piece.local)
                return copies[leaf.key]
            return leaf.target

        with torch.no_grad():
            seed_generators(target, self.call.generators, seed)
            results = self.again(argument) | copies
            return {
                path: self.recorder.read(target.adopt(results[path], self.step.placement))
                for path in self.drawn
            }

    def _gather(self, about: str, action: Callable[[], Any]) -> dict[int, Any] | None:
        values = [*self.call.inputs, *self.drawn.values()]
        runnable = all(value.target is not None for value in values)
        payload = self.recorder.attempt(self.index, action) if runnable else FAILED
        ok = payload is not FAILED
        return self.recorder.meet(self.index, ok, payload if ok else None, about)

    def _take_over(self) -> bool:
        def own_pieces() -> dict[str, Any]:
            first = {path: value.piece for path, value in self.drawn.items()}
            groups: dict[str, Mapping[str, Any]] = {"first": first}
            groups["inputs"] = {str(value.placed.number): piece for value, piece in self.before.items()}
            again = self.call.op.repeatable and not self.step.code.left_gradients
            groups["again"] = self._draw(self.seed) if again else first
            if self.rule.masks:
                groups |= {"ones": self._draw(self.seed, 1), "zeros": self._draw(self.seed, 0)}
            return {
                name: {key: piece_to_json(piece) for key, piece in group.items()}
                for name, group in groups.items()
            }

        if (replies := self._gather(", first draw", own_pieces)) is None:
            return False

        def whole(group: str, key: str) -> Whole:
            pieces = {rank: piece_from_json(reply[group][key]) for rank, reply in replies.items()}
            return assemble(pieces, self.recorder.strictness)

        sources = {value.placed: whole("inputs", str(value.placed.number)) for value in self.before}
        self.inputs = {var: source.value for var, source in sources.items()}
        self.terms = {var: size for var, each in sources.items() if (size := each.size_of_terms) is not None}
        for path, value in self.drawn.items():
            try:
                sample = self.samples[path] = whole("first", path)
                again = whole("again", path)
            except Malformed as malformed:
                if malformed.kind != "replica":
                    raise
                message = f"with equal seeds, {malformed}"
                raise _Broken(malformed.ranks, message, evidence.UnequalReplicaDraws(path)) from None
            if sample.value.shape != value.reference.shape:
                return False
            overwrite(value.reference, sample.value)
            place = Place(value.placed, sample.value, sample.layout, sample.terms or [sample.value], False)
            self.draw = replace(self.draw, sample=[*self.draw.sample, place])
            if not identical(again.value, sample.value):
                apart = ~same_elements(again.value, sample.value)
                at = tuple(apart.nonzero()[0].tolist())
                first, second = show(sample.value[at]), show(again.value[at])
                message = f"the same seed gave two results: at index {at}, expected {first}, actual {second}"
                raise _Broken(sample.holders(apart), message, evidence.UnrepeatableDraw(path))
            self._check_support(
                path, sample.value.reshape(1, -1), torch.arange(sample.value.numel()), self.seed
            )
            if self.rule.masks:
                source = sources[self.call.inputs[0].placed].layout
                one = source.count_along("partial") / source.divisor if source.divisor else 1
                rise = whole("ones", path).value.double() - whole("zeros", path).value.double()
                self.draw = replace(self.draw, slope=rise / one)
        drawn = {self.drawn[path].placed: sample.value for path, sample in self.samples.items()}
        self._check_jointly(drawn, self.seed)
        if self.rule.slope:
            args, kwargs = rule_arguments(self.step, self.inputs)
            self.draw = replace(self.draw, slope=self.rule.slope(drawn[self.step.outcome], *args, **kwargs))
        return True

    def _check_jointly(self, drawn: Mapping[Var, torch.Tensor], seed: int) -> None:
        if self.rule.joint is None:
            return
        args, kwargs = rule_arguments(self.step, self.inputs)
        try:
            self.rule.joint(filled(self.step.result, drawn), *args, **kwargs)
        except AssertionError as error:
            ranks, message = sorted(members(self.step.placement)), f"a draw that the op cannot give: {error}"
            raise _Broken(ranks, message, evidence.ImpossibleDraw("", seed)) from None

    def _follows_seed(self) -> bool:
        """Whether the reference draws the same, as on broadcast tensors. Then gradients compare too."""
        for path, sample in self.samples.items():
            own = self._reference_draw(path, self.seed, torch.arange(sample.value.numel()))
            if not torch.allclose(own, sample.value.reshape(-1).to(own.dtype), equal_nan=True):
                return False
        return True

    def _check_support(
        self, path: str, draws: torch.Tensor, positions: torch.Tensor, first_seed: int
    ) -> None:
        if self.rule.support is None or path != next(iter(self.drawn)):
            return
        sample = self.samples[path]
        args, kwargs = rule_arguments(self.step, self.inputs)
        support = self.rule.support(*args, **kwargs)
        args, kwargs = rule_arguments(self.step, self.inputs | self.terms)
        of_terms = self.rule.support(*args, **kwargs) if self.terms and support.only else None
        outside = randomness.outside_support(draws, support, sample.value.shape, positions, of_terms)
        if outside.any():
            # Where an argument is not finite or a bound overflows, the reference leaves the support too.
            own = torch.stack([self._reference_draw(path, self.seed + each, positions) for each in range(16)])
            outside &= ~randomness.outside_support(own, support, sample.value.shape, positions).any(0)
        if outside.any():
            row, column = outside.nonzero()[0].tolist()
            marked = torch.zeros(sample.value.numel(), dtype=torch.bool)
            marked[positions[outside.any(0)]] = True
            at = tuple(
                int(each) for each in torch.unravel_index(positions[column], sample.value.shape or (1,))
            )
            allowed = randomness.describe_support(support, sample.value.shape, int(positions[column]))
            drawn = show(draws[row, column])
            message = f"a draw is outside the op's support: at index {at}, expected {allowed}, actual {drawn}"
            position, number = int(positions[column]), str(draws[row, column].item())
            shown_by = evidence.DrawOutsideSupport(path, first_seed + row, position, number, allowed)
            raise _Broken(sample.holders(marked.view(sample.value.shape)), message, shown_by)

    def _test_distribution(self) -> None:
        """Rank 0 does the statistics, and tells the others whether to draw more."""
        seed = self.seed + 1
        for count, threshold in randomness.ROUNDS:

            def own_draws(seeds: range = range(seed, seed + count)) -> dict[str, Any]:
                rows = [
                    {path: piece.local.reshape(-1)[:_KEPT] for path, piece in self._draw(each).items()}
                    for each in seeds
                ]
                return {path: tensor_to_json(torch.stack([row[path] for row in rows])) for path in self.drawn}

            if (replies := self._gather(f", {count} draws", own_draws)) is None:
                return
            broken, again = None, False
            if self.recorder.link.rank == 0:
                try:
                    again = (
                        max((self._score(path, replies, seed, count) for path in self.samples), default=0)
                        >= threshold
                    )
                except _Broken as error:
                    broken = error
            again = self.recorder.link.exchange(
                Level.STEP, f"step {self.index}, verdict on {count} draws", again
            )[0]
            if broken:
                raise broken
            if not again:
                return
            seed += 2 * count + randomness.PILOT

    def _score(self, path: str, replies: dict[int, Any], seed: int, count: int) -> float:
        sample = self.samples[path]
        layout, shape = sample.layout, sample.value.shape
        stacks = {rank: tensor_from_json(reply[path]) for rank, reply in replies.items()}
        everything = torch.arange(shape.numel()).view(shape)
        terms: dict[int, list[torch.Tensor]] = {}
        positions: dict[int, torch.Tensor] = {}
        for (number, _), ranks in replica_groups(layout).items():
            positions[number] = shard(everything, layout.indices(shape, ranks[0])).reshape(-1)[:_KEPT]
            terms.setdefault(number, []).append(stacks[ranks[0]])
            if any(stacks[rank].shape[1] != len(positions[number]) for rank in ranks):
                return 0  # its shape depends on the draw, so its elements do not line up
            if self.recorder.strictness.exact_replicas and not all(
                identical(stacks[r], stacks[ranks[0]]) for r in ranks
            ):
                message = "with equal seeds, replicas differ in some draws"
                raise _Broken(ranks, message, evidence.UnequalReplicaDraws(path))
        if not shape.numel():
            return 0
        draws = torch.cat([reduced(each, layout.pending, layout.divisor) for each in terms.values()], 1)
        where = torch.cat(list(positions.values()))
        self._check_support(path, draws, where, seed)
        if self.rule.joint and len(self.drawn) == 1 and len(where) == shape.numel():
            for row, whole in enumerate(draws[:_JOINT, where.argsort()]):
                self._check_jointly({self.drawn[path].placed: whole.view(shape)}, seed + row)
        plain = [
            self._reference_draw(path, seed + count + each, where) for each in range(count + randomness.PILOT)
        ]
        target, reference = (
            (each.real if each.is_complex() else each).double() for each in (draws, torch.stack(plain))
        )
        shards = [len(each) for each in positions.values()]
        found = randomness.strongest_statistic(
            target, reference[:count], reference[count:], shards, draws.dtype
        )
        if found.t < randomness.CERTAIN:
            return found.t
        columns = [where[each].tolist() for each in (found.first, found.second) if each is not None]
        raise _Broken(
            sorted(replies),
            f"{found.message} (t = {found.t:.1f} over {count} draws; by chance, p < 1e-12)\n"
            f"{found.example(target, reference[:count])}",
            evidence.WrongDistribution(
                path, count, columns, found.thresholds.tolist(), found.weights.tolist()
            ),
        )

    def _has_random_numbers(self) -> bool:
        """A counter in an argument, or a setting in an object, is the same whatever is drawn."""
        expected = self.recorder.trace.expected[self.index]
        numbers = {
            str(key).removeprefix(SCALAR): each for key, each in expected.items() if is_number_key(key)
        }
        if not numbers or not self.step.is_deep:
            return bool(numbers)
        draws = (self._reference_results(self.seed + each) for each in range(16))
        return not all(
            path in drawn and identical(as_tensor(drawn[path]), number)
            for drawn in draws
            for path, number in numbers.items()
        )

    def _reference_results(self, seed: int) -> dict[str, Any]:
        """The reference's results for a seed by path, and the arguments that it writes to by key."""
        copies = bool(self.call.changed)
        inputs = {var: tensor.clone() if copies else tensor for var, tensor in self.inputs.items()}
        for generator in self.call.generators:
            generator.manual_seed(seed)
        modes, results = replace(self.step.modes, grad=False), dict[str, Any]()
        with running(None):
            run_call(replace(self.step, modes=modes, draw=None, with_numpy=None), inputs, results)
        return results | {key: inputs[value.placed] for key, value in self.written.items()}

    def _reference_draw(self, path: str, seed: int, where: torch.Tensor) -> torch.Tensor:
        return self._reference_results(seed)[path].reshape(-1)[where]
