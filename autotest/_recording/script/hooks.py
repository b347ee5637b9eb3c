"""All that the probe replaces in torch. Each replacement calls the original with the same arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from autotest._recording.script import draws, internals, labels
from autotest._recording.script.calls import CallWatch
from autotest._recording.script.loaders import END, LoaderWatch
from autotest._recording.script.optimizers import OptimizerWatch
from autotest._recording.script.probe import Probe
from autotest._recording.script.start import Process
from autotest._recording.script.weights import WeightWatch

_NORMS = (
    "linalg_vector_norm.default",
    "_foreach_norm.Scalar",
    "pow.Tensor_Scalar",
    "dot.default",
    "clamp_.default",
    "_foreach_clamp_min_.Scalar",
)


class Watches:
    """The parts of the probe. A forked child gets new ones."""

    def __init__(self, process: Process) -> None:
        self.probe = Probe(process)
        self.renew()

    def renew(self) -> None:
        self.probe.reset()
        self.weights, self.draws = WeightWatch(self.probe), draws.DrawWatch(self.probe)
        self.calls = CallWatch(self.probe, self.weights, self.draws)
        self.optimizers, self.loaders = OptimizerWatch(self.probe, self.weights), LoaderWatch(self.probe)

    def finish(self) -> None:
        if self.probe.steps and not self.probe.has_backward and not self.probe.orders.follows:
            self.weights.open_step()
        self.probe.flush()


def _replace(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function gets the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if is_compiling() else replacement(original, *args, **kwargs)

        vars(call)["__prepare_scriptable__"] = lambda: original
        internals.transparent_to_dynamo(replacement)
        setattr(owner, name, internals.transparent_to_dynamo(call))

    return install


def install(process: Process) -> None:
    watches = Watches(process)
    process.before_exit, process.after_fork = watches.probe.guarded(watches.finish), watches.renew
    _hook_models(watches)
    _hook_optimizers(watches)
    _hook_loaders(watches)
    if process.orders.recorded_steps:
        _hook_ops(watches)
        _hook_losses(watches)
        _hook_autocast(watches.probe)
    if process.orders.without_dropout:
        draws.switch_dropout_off()


def _autocast_dtype() -> str | None:
    device = torch._C._get_accelerator().type
    kinds = [
        kind
        for kind in ("cpu", device)
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    ]
    return str(torch.get_autocast_dtype(kinds[-1])).removeprefix("torch.") if kinds else None


def _hook_autocast(probe: Probe) -> None:
    """Where no module is seen to run, nothing else tells in which dtype a step computes.

    Compiled code enters autocast only while it is traced, so unlike the other hooks this one runs then too.
    """
    original = torch.autocast.__enter__

    @functools.wraps(original)
    def enter(self: Any) -> Any:
        entered = original(self)
        if torch.is_grad_enabled():
            probe.autocast = _autocast_dtype() or probe.autocast
        return entered

    torch.autocast.__enter__ = internals.transparent_to_dynamo(enter)  # type: ignore[method-assign]


def _hook_models(watches: Watches) -> None:
    probe, call_module = watches.probe, torch.nn.Module.__call__
    enter = probe.guarded(lambda *args: watches.calls.enter(*args))
    leave = probe.guarded(lambda *args: watches.calls.leave(*args))
    begin = probe.guarded(lambda *args: watches.calls.begin_backward(*args))
    end = probe.guarded(lambda: watches.calls.end_backward())
    autocast_dtype = internals.hidden_from_dynamo(_autocast_dtype)

    # This runs for every layer, so it is written out. Global forward hooks would break `torch.compile`.
    @functools.wraps(call_module)
    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (probe.depth and not watches.calls.wants_layers):
            return call_module(self, *args, **kwargs)
        if not enter(self, args, kwargs, torch.is_grad_enabled(), autocast_dtype()):
            return call_module(self, *args, **kwargs)
        output, has_returned = None, False
        try:
            output = call_module(self, *args, **kwargs)
            has_returned = True
            return output
        finally:
            leave(output, has_returned)

    torch.nn.Module.__call__ = internals.transparent_to_dynamo(call)  # type: ignore[method-assign]

    @_replace(torch.autograd, "_engine_run_backward")
    def _(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if probe.depth or not begin(roots, kwargs.get("accumulate_grad", True)):
            return original(roots, *args, **kwargs)
        try:
            return original(roots, *args, **kwargs)
        finally:
            end()


def _hook_optimizers(watches: Watches) -> None:
    probe = watches.probe
    before = probe.guarded(lambda optimizer: watches.optimizers.before(optimizer))
    add = probe.guarded(probe.add_optimizer)
    scaler_updated = probe.guarded(lambda scaler: watches.optimizers.scaler_updated(scaler))

    @internals.hidden_from_dynamo
    def before_step(optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A closure makes the gradients, so they are looked at when it first returns."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return before(optimizer)
        waiting = [optimizer]

        @functools.wraps(closure, updated=())
        def closure_and_look(*own: Any, **named: Any) -> Any:
            loss = closure(*own, **named)
            if waiting:
                before(waiting.pop())
            return loss

        if len(args) > 1:
            return (args[0], closure_and_look, *args[2:]), kwargs
        return args, kwargs | {"closure": closure_and_look}

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(
        probe.guarded(lambda optimizer, *_: watches.optimizers.after(optimizer))
    )

    @_replace(torch.optim.Optimizer, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        add(self)

    @_replace(torch.amp.GradScaler, "update")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        scaler_updated(self)
        return original(self, *args, **kwargs)


def _hook_loaders(watches: Watches) -> None:
    probe, iterator = watches.probe, dataloader._BaseDataLoaderIter
    begin = probe.guarded(lambda *args: watches.loaders.begin(*args))
    sampled = probe.guarded(lambda *args: watches.loaders.sampled(*args))
    gave = probe.guarded(lambda *args: watches.loaders.gave(*args))
    measured = probe.guarded(lambda batches: watches.loaders.measured(batches))

    def begins(original: Any, self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(self, loader, *args, **kwargs)
        begin(self, loader)

    _replace(iterator, "__init__")(begins)
    _replace(iterator, "_reset")(begins)

    @_replace(iterator, "_next_index")
    def _(original: Any, self: Any) -> Any:
        try:
            batch = original(self)
        except StopIteration:
            batch = END
        taken = sampled(self, batch)
        if (batch := batch if taken is None else taken) is END:
            raise StopIteration
        return batch

    @_replace(iterator, "__next__")
    def _(original: Any, self: Any) -> Any:
        watches.draws.is_in_loader = True
        try:
            batch = original(self)
        except StopIteration:
            gave(self, END)
            raise
        finally:
            watches.draws.is_in_loader = False
        if gave(self, batch):
            raise StopIteration
        return batch

    shuffled = probe.guarded(lambda op, args, order: watches.loaders.shuffled(order))
    internals.around(torch.ops.aten.randperm.generator_out, lambda *_: None, shuffled)

    if probe.orders.recorded_steps:

        @_replace(dataloader.DataLoader, "__len__")
        def _(original: Any, self: Any) -> int:
            batches = original(self)
            return measured(batches) or batches


def _hook_ops(watches: Watches) -> None:
    probe = watches.probe
    before = probe.guarded(lambda *_: watches.draws.before())
    after = probe.guarded(lambda *args: watches.draws.after(*args))
    at_norm = probe.guarded(lambda *_: watches.weights.at_norm())
    for op in draws.fills():
        internals.around(op, before, after)
    for name in _NORMS:
        internals.around(functools.reduce(getattr, name.split("."), torch.ops.aten), at_norm)


def _hook_losses(watches: Watches) -> None:
    labels_for = watches.probe.guarded(functools.partial(labels.labels_for, watches.probe))

    def with_labels(original: Any, *args: Any, **kwargs: Any) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get("target")
        taken = labels_for(
            original.__name__, target, kwargs.get("reduction", "mean"), torch.is_grad_enabled()
        )
        if taken is None:
            return original(*args, **kwargs)
        if len(args) > 1:
            return original(args[0], taken, *args[2:], **kwargs)
        return original(*args, **kwargs | {"target": taken})

    for name in labels.LOSSES:
        _replace(torch.nn.functional, name)(with_labels)
