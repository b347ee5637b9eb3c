"""The parts of `watch` and `compare` that need no process."""

from fractions import Fraction

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotest._recording.script.digests import digest_of, finish, summary_of
from autotest._recording.script.encoding import EventDecoder, EventEncoder
from autotest._recording.script.events import Backward, Held, Piece, Seen, Update
from autotest._recording.script.store import Store
from autotest._runs.commands import Command
from autotest._runs.comparing.batches import joined_part
from autotest._runs.comparing.matching import Matcher, units_of
from autotest._runs.comparing.measures import Measure
from autotest._runs.comparing.streams import Plan
from autotest._runs.comparing.wholes import START
from autotest._runs.steps import RankStep, Step
from autotest._runs.watching.curves import add_points


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(1, 3000), st.data(), st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
def test_a_digest_shows_any_one_bit(count, data, dtype):
    tensors = [drawn(count).to(dtype), drawn(count).to(dtype)]
    bits = tensors[1].view(torch.uint8)
    bits[data.draw(st.integers(0, len(bits) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    finish(summaries := [summary_of(tensor) for tensor in (*tensors, tensors[0].clone())])
    one, other, copy = (summary.seen.digest for summary in summaries)
    assert one == copy != other


def test_a_tensors_name_shows_the_order_of_its_rows():
    tensor = drawn(300, 128)
    assert digest_of(tensor) != digest_of(tensor[[0, 2, 1, *range(3, 300)]])


@pytest.mark.parametrize("count", [0, 5, 1 << 17])
def test_a_store_writes_safetensors_once(tmp_path, count):
    store, tensor = Store([tmp_path]), drawn(count)
    [name] = {store.put(tensor, digest_of(tensor)) for _ in range(2)}
    store.flush()
    [path] = tmp_path.iterdir()
    assert torch.equal(Store([tmp_path]).get(name), tensor)
    assert torch.equal(safetensors.torch.load_file(path)[digest_of(tensor)], tensor)


def test_events_come_back_as_they_were():
    piece = Piece("a.weight", 1, (4, 2), "Linear", box=(((0, 1), (2, 3)), ((0, 2),)), peers=(0, 1))
    held = Held(piece, Seen((2, 2), "float32", "ab", float("inf")), state={"m": Seen((), "int64")})
    events = [Update(False, "SGD", [held], [{"betas": [0.5, 0.25]}], step=step) for step in (1, 2)]
    encode, decode = EventEncoder(), EventDecoder()
    assert [decode(encode(event).encode()) for event in events] == events


@given(st.floats(0.1, 10), st.integers(0, 9))
def test_a_measure_can_be_scaled_without_its_tensors(factor, seed):
    actual, expected = drawn(20, seed=seed).double(), drawn(20, seed=10).double()
    scaled, due = Measure.between(actual, expected).times(factor), Measure.between(actual * factor, expected)
    assert (scaled.error, scaled.factor) == pytest.approx((due.error, due.factor))


@given(
    st.sampled_from([1, 2, 4]), st.sampled_from([1, 2]), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2])
)
def test_a_follower_gets_each_sample_once(ranks, own_ranks, parts, joined):
    rounds = torch.arange(4 * ranks * 8).view(4, ranks, 8)
    plan, ratio = (
        Plan(positions={rank: rank for rank in range(own_ranks)}),
        Fraction(parts * own_ranks, joined),
    )
    given_out = []
    for number in range(int(4 * ratio) // own_ranks):
        for rank in range(own_ranks):
            taken, part, count = plan.share(number, rank, ratio)
            given_out += joined_part([{"": rows} for at in taken for rows in rounds[at]], part, count)[
                ""
            ].tolist()
    assert given_out == rounds.flatten().tolist()


def helds_of(weights, store):
    helds = {}
    for name, tensor in weights.items():
        finish([summary := summary_of(tensor.contiguous(), has_norm=True, is_name=True)])
        summary.seen.file = store.put(tensor, summary.seen.digest)
        helds[name] = Held(Piece(name, 0, tuple(tensor.shape), "Linear", is_trainable=True), summary.seen)
    store.flush()
    return helds


Q, K = drawn(8, 6, seed=1), drawn(8, 6, seed=2)
FLAT = torch.cat([Q.flatten(), K.flatten()])


@pytest.mark.parametrize(
    "ranks",
    [
        [{"other.weight": Q, "keys.weight": K}],
        [{"qk.weight": torch.cat([Q[at : at + 4], K[at : at + 4]])} for at in (0, 4)],
        [{"q.weight": Q[:, at::2], "k.weight": K[:, at::2]} for at in (0, 1)],
        [{"stack": torch.stack([K, Q])}],
        [{"a": Q.T, "b": K.T}],
        [{"flat": FLAT[:30]}, {"flat": FLAT[30:]}],
    ],
    ids=["renamed", "fused and sliced", "interleaved columns", "stacked", "transposed", "flattened"],
)
def test_weights_are_found_by_their_values(tmp_path, ranks):
    store = Store([tmp_path])
    step = Step(1, {rank: RankStep(start=helds_of(weights, store)) for rank, weights in enumerate(ranks)})
    matcher, own = Matcher(*units_of([step], store), 0, False, store), {"q.weight": Q, "k.weight": K}
    matcher.match(helds := helds_of(own, store))
    for name, tensor in own.items():
        assert torch.equal(matcher.sources[name].versions(step, START, helds[name].piece)[0].load(), tensor)


def test_curves_stay_short_and_keep_their_end_and_the_first_nan():
    curves = {}
    for number in range(1, 5001):
        loss = Backward([], None, float("nan") if number == 1234 else 1.0)
        add_points(curves, Step(number, {0: RankStep(backwards=[loss])}))
    points = curves["loss"][0]
    assert 400 < len(points) <= 1002 and (1234, None) in points and (points[0][0], points[-1][0]) == (1, 5000)


def test_a_command_keeps_its_words_as_text():
    command = Command.parse("A='x; y' python train.py '$(id)' B=2").filled("2", "3 4")
    assert (command.env, command.words) == ({"A": "x; y"}, ("python", "train.py", "$(id)", "B=3 4"))
    assert Command.parse(str(command)) == command
