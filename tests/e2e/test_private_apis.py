"""Each private torch API that the package relies on. A failure here says which one torch has changed."""

import traceback

import pytest
import torch as plain
from torch._subclasses import fake_tensor
from torch.distributed.tensor import DTensor, _sharding_prop

from autotest import all_placement, all_sbp, globaltest, random_tensor, sbp, torch
from autotest._adapters.dtensor import internals
from autotest._ranks.guard import COLLECTIVES
from autotest._recording.capture import internals as model_internals

EVERYONE = all_placement()[0]
RANKS = len(EVERYONE.ranks)


def test_the_guard_knows_every_collective():
    ops = {
        name.removeprefix("c10d::")
        for name in plain._C._dispatch_get_all_op_names()
        if name.startswith("c10d::")
    }
    ops -= {"send", "recv_", "recv_any_source_", "monitored_barrier_", "check_for_nan"}
    assert len(ops) >= 16 and ops <= set(COLLECTIVES)
    for name in ops:
        argument = COLLECTIVES[name][0]
        parameters = {each.name for each in getattr(plain.ops.c10d, name).default._schema.arguments}
        assert {argument or "tensor", "process_group"} <= parameters


@globaltest
def test_a_placed_tensor_is_as_from_local():
    for layout in all_sbp(EVERYONE, 2):
        ours = random_tensor(2, 3, 5, requires_grad=False).to_global(EVERYONE, layout).target
        theirs = DTensor.from_local(
            ours.to_local(), ours.device_mesh, ours.placements, shape=ours.shape, stride=ours.stride()
        )
        assert ours._spec == theirs._spec and hash(ours._spec) == hash(theirs._spec)
        assert vars(ours._spec).keys() == vars(theirs._spec).keys()
        assert vars(ours).keys() == vars(theirs).keys()


@globaltest
def test_sharding_propagation_runs_as_torch_wrote_it():
    random_tensor(2, 4, 4).to_global(EVERYONE, sbp.split(0)).sin()
    assert _sharding_prop.FakeTensorMode is fake_tensor.FakeTensorMode
    assert fake_tensor.traceback is traceback


@pytest.mark.skipif(plain.__version__ < "2.12", reason="its views make no stripes")
@globaltest
def test_strided_shard():
    x = random_tensor(2, 3, 2 * RANKS).to_global(EVERYONE, sbp.split(1)).view(-1)
    assert x.sbp[0].stripes == 3


@globaltest
def test_norm_partial():
    x = torch.linalg.vector_norm(random_tensor(1, 2 * RANKS).to_global(EVERYONE, sbp.split(0)), 3)
    assert x.sbp[0].power == 3


@globaltest
def test_reading_a_mask_partial_leaves_its_mask():
    table = random_tensor(2, 4 * RANKS, 64).to_global(EVERYONE, sbp.split(0))
    x = torch.nn.functional.embedding(torch.tensor([0, 4 * RANKS - 1]), table)
    assert hasattr(x.target.placements[0], "mask_buffer")
    assert plain.equal(x.target.full_tensor(), x.reference)


@globaltest
def test_clearing_the_caches():
    x = random_tensor(2, 4, 4).to_global(EVERYONE, sbp.broadcast).target
    x.topk(1, 0)
    internals.clear_caches()
    assert x.topk(2, 0).values.shape == (2, 4)


def test_forward_gradients_are_off_only_inside_an_autograd_function():
    class Probe(plain.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + plain._C._is_fwd_grad_enabled()

    with plain.no_grad():
        assert plain._C._is_fwd_grad_enabled()
    assert Probe.apply(plain.zeros(1)) == 0


def test_a_models_backward_and_its_nodes_can_be_told_apart():
    x, first, seen = plain.ones(2, requires_grad=True), model_internals.next_node_number(), []
    y = x.sin()
    assert model_internals.node_number(y.grad_fn) == first < model_internals.next_node_number()
    assert not model_internals.has_hooks(y) and not model_internals.in_backward()
    y.register_hook(lambda _: seen.append(model_internals.in_backward()))
    y.sum().backward()
    assert model_internals.has_hooks(y) and seen == [True]


def test_a_compiled_module_is_watched_from_outside():
    class Doubling(plain.nn.Module):
        def forward(self, x):
            return x * 2

    module, seen = Doubling(), []
    assert model_internals.is_compiled(plain.compile(module)) and not model_internals.is_compiled(module)
    module.compile(backend="eager", fullgraph=True)
    note = lambda *_: seen.append(plain.compiler.is_compiling())  # noqa: E731
    with model_internals.around_calls(module, note, note):
        module(plain.ones(2))
    assert model_internals.is_compiled(module) and seen == [False, False]
    module.register_full_backward_pre_hook(note)
    assert model_internals.has_backward_pre_hooks(module)


def test_a_mode_can_be_left_for_a_while():
    seen = []

    class Watching(model_internals.WatchingMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((type(self), op.overloadpacket.__name__))
            return op(*args, **(kwargs or {}))

    class ModelOnly(Watching, model_internals.ModelOnlyMode):
        pass

    x = plain.ones(2)
    with Watching(), ModelOnly():
        with model_internals.unwatched():
            x.sin()
        x.cos()
    assert seen == [(Watching, "sin"), (ModelOnly, "cos"), (Watching, "cos")]


def test_a_pipeline_runs_its_real_passes_in_forward_one_chunk():
    from torch.distributed.pipelining import PipelineStage

    assert PipelineStage.forward_one_chunk.__module__ == "torch.distributed.pipelining.stage"
