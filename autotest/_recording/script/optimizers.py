"""Look at an optimizer's gradients, settings and state, before and after its step."""

import functools
import numbers
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from autotest._recording.script import digests, internals
from autotest._recording.script.events import Answer, Held, Ranks, Skipped, Update
from autotest._recording.script.models import Weight
from autotest._recording.script.probe import Probe
from autotest._recording.script.tensors import is_dtensor, is_term, local_values
from autotest._recording.script.trainers import deepspeed, dtensor
from autotest._recording.script.trainers.slots import Stretch
from autotest._recording.script.weights import WeightWatch, label, take_over

# These choose an implementation, and not what it computes.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bool | str):
        return value
    return float(value) if isinstance(value, numbers.Real) else None


def _state_of(optimizer: Any, stretch: Stretch) -> tuple[dict[str, torch.Tensor], Any]:
    """The weight's part of each tensor of the state, and the step counter."""
    state = getattr(optimizer, "state", {}).get(stretch.tensor)
    if not isinstance(state, Mapping):
        return {}, None
    found: dict[str, torch.Tensor] = {}
    for name, entry in state.items():
        if name != "step" and isinstance(entry, torch.Tensor):
            values = (
                stretch.of(entry) if entry.shape == stretch.tensor.shape or stretch.start is None else None
            )
            found |= {} if values is None else {str(name): values}
    return found, state.get("step")


def _collectives(optimizer: Any) -> dict[Ranks, int]:
    """Those of torch's own optimizers only share the updated weights out."""
    return {} if type(optimizer).__module__.startswith("torch.") else internals.collective_counts()


class OptimizerWatch:
    """Calls nest where one optimizer wraps others. A weight's gradient is taken from the outermost."""

    def __init__(self, probe: Probe, weights: WeightWatch) -> None:
        self._probe, self._weights = probe, weights
        self._begun: set[str] = set()
        self._stepping: list[tuple[int, dict[Ranks, int]]] = []  # with the collectives before each call
        self._searched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._flushed = 0

    def _entries(self, optimizer: Any) -> Iterator[tuple[dict[str, Any], Weight | None]]:
        by_tensor: dict[int, list[Weight | None]] = defaultdict(list)
        for weight in self._probe.models.weights():
            by_tensor[id(weight.slot.stepped.tensor)].append(weight)
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                yield from ((group, own) for own in by_tensor.get(id(tensor)) or [None])

    def before(self, optimizer: Any) -> None:
        """A call ahead of the first backward pass only makes the state, as `get_state_dict` does."""
        probe = self._probe
        if not (probe.has_backward or probe.steps):
            return
        if (found := getattr(optimizer, "found_inf", None)) is not None and bool(found):
            return  # a fused optimizer is called although the scaler wants the step skipped
        if optimizer not in self._searched:
            self._searched.add(optimizer)
            probe.add_optimizer(optimizer)
            if any(weight is None for _, weight in self._entries(optimizer)):
                probe.models.discover(None, probe.optimized())
                probe.models.sort_optimized(probe.optimized())
                self._weights.look(only_new=True)
        if not probe.steps:
            probe.models.discover_forgotten(probe.optimized())
            if probe.records():
                probe.models.discover_copy()
            self._weights.look(only_new=True)
        if is_first := probe.has_backward:
            probe.steps, probe.has_backward = probe.steps + 1, False
            self._begun, self._weights.updated = set(), set()
        update = Update(False, type(optimizer).__name__, [], step=probe.steps)
        update.autocast = probe.autocast
        tensors = self._gather(optimizer, update)
        if is_first:
            tensors |= self._add_unheld(update)
        if probe.records(probe.steps):
            engines = [root for root in probe.models.roots() if deepspeed.is_engine(root)]
            update.clip_factor = deepspeed.clip_factor(engines[0]) if len(engines) == 1 else None
        if probe.follows(probe.steps):
            answer = probe.ask(update)
            for name, values in tensors.items():
                is_perturbed = (
                    probe.orders.perturbation and probe.orders.keeps_updates and name.startswith("gradient")
                )
                take_over(probe, answer, name, values, torch.finfo(values.dtype).eps if is_perturbed else 0)
        else:
            probe.emit(update)
        self._stepping.append((id(optimizer), _collectives(optimizer)))
        probe.depth += 1  # what L-BFGS runs from here on belongs to its update

    def _gather(self, optimizer: Any, update: Update) -> dict[str, torch.Tensor]:
        """Fills the update in, and returns the tensors that may be overwritten."""
        probe, tensors, groups = self._probe, {}, dict[int, int]()
        records = probe.records(probe.steps)
        for group, weight in self._entries(optimizer):
            if weight is None:
                update.foreign += 1
                continue
            stretch, key = weight.slot.stepped, weight.key
            if key in self._weights.updated or (values := stretch.of(stretch.tensor)) is None:
                continue
            if id(group) not in groups:
                groups[id(group)] = len(update.settings)
                update.settings.append(self._settings(optimizer, group))
            held = Held(
                weight.piece(stretch), settings=groups[id(group)], is_copy=weight.slot.master is not None
            )
            update.held.append(held)
            if key not in self._begun and (gradient := self._see_gradient(held, stretch)) is not None:
                tensors[label(key, "gradient")] = gradient
            self._begun.add(key)
            if records:
                held.weight = probe.see(values, probe.orders.keeps_updates)
                state = self._see_state(held, optimizer, stretch)
                tensors[label(key, "weight")] = values
                tensors |= {label(key, f"state {name}"): entry for name, entry in state.items()}
        return tensors

    def _settings(self, optimizer: Any, group: dict[str, Any]) -> dict[str, Any]:
        """Only those that the class knows, since a script may keep notes of its own in a group."""
        settings: dict[str, Any] = {}
        for name in getattr(optimizer, "defaults", ()):
            value = group.get(name)
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                self._read(value, functools.partial(settings.__setitem__, name))
            elif name not in _IMPLEMENTATION:
                settings[name] = _plain(value)
        return settings

    def _read(self, number: Any, take: Any) -> None:
        if not isinstance(number, torch.Tensor):
            take(_plain(number))
        elif (values := local_values(number)) is not None and values.numel() == 1:
            take(float(values)) if values.is_cpu else self._probe.read(values, take)

    def _see_gradient(self, held: Held, stretch: Stretch) -> torch.Tensor | None:
        gradient = stretch.tensor.grad
        if gradient is None or (values := stretch.of(gradient)) is None:
            return None
        held.gradient = self._probe.see(
            values, self._probe.records(self._probe.steps), has_norm=True, in_turns=True
        )
        held.gradient.is_term = is_term(gradient)
        if is_dtensor(gradient) and (layout := dtensor.layout_of(gradient)) != stretch.layout:
            held.gradient_piece = replace(held.piece, box=layout["box"], term=layout["term"])
        if norms := [norms.get(held.piece.key) for norms in self._weights.norms]:
            now = held.gradient.norm or 0.0
            changed = [norm for norm in norms[1:] if norm is not None and abs(norm - now) > 1e-5 * now]
            held.backward_norm, held.unclipped_norm = norms[0], changed[-1] if changed else None
        return values

    def _see_state(self, held: Held, optimizer: Any, stretch: Stretch) -> dict[str, torch.Tensor]:
        probe = self._probe
        state, counter = _state_of(optimizer, stretch)
        keeps = probe.records(probe.steps) and probe.orders.keeps_updates
        held.state = {
            name: probe.see(values, keeps, values.numel() < digests.LARGE, in_turns=True)
            for name, values in state.items()
        }
        self._read(counter, functools.partial(setattr, held, "counter"))
        return state

    def _add_unheld(self, update: Update) -> dict[str, torch.Tensor]:
        """Add the buffers, and the gradients that no optimizer will use. Returns the latter."""
        gradients = {}
        optimized = set(map(id, self._probe.optimized()))
        for weight in self._probe.models.weights():
            stretch = weight.slot.parameter
            buffer = weight.slot.module._buffers.get(weight.slot.attribute) if weight.slot.is_buffer else None
            if (values := stretch.of(buffer)) is not None:
                update.buffers[weight.key] = self._probe.see(values, False)
            if (
                not weight.slot.master
                and id(stretch.tensor) not in optimized
                and weight.fields["is_trainable"]
            ):
                held = Held(weight.piece(stretch), has_optimizer=False)
                if stretch.tensor.is_leaf and (values := self._see_gradient(held, stretch)) is not None:
                    update.held.append(held)
                    gradients[label(weight.key, "gradient")] = values
        return gradients

    def after(self, optimizer: Any) -> None:
        probe = self._probe
        if not self._stepping or self._stepping[-1][0] != id(optimizer):
            return
        has_talked = self._stepping.pop()[1] != _collectives(optimizer)
        probe.depth -= 1
        update = Update(True, type(optimizer).__name__, [], has_talked=has_talked, step=probe.steps)
        keeps = probe.records(probe.steps) and probe.orders.keeps_updates
        for _, weight in self._entries(optimizer):
            if weight is None or (values := (stretch := weight.slot.stepped).of(stretch.tensor)) is None:
                continue
            held = Held(weight.piece(stretch), probe.see(values, keeps, has_norm=True))
            if weight.slot.master and stretch.start is None:
                held.rounded = probe.see(values.to(weight.slot.parameter.tensor.dtype), False)
            if weight.key not in self._weights.updated:
                self._see_state(held, optimizer, stretch)
                self._weights.updated.add(weight.key)
            update.held.append(held)
            if not probe.sees_forward:  # the next look at the weights will come only after the forward pass
                take_over(probe, Answer(), label(weight.key, "early"), values, probe.orders.perturbation)
        probe.emit(update)
        if not self._stepping:
            probe.models.forget_weights()
        if not self._stepping and self._flushed != probe.steps:
            self._flushed = probe.steps
            probe.flush()
        elif not self._stepping:
            probe.flush_if_free()

    def scaler_updated(self, scaler: Any) -> None:
        if self._probe.has_backward and scaler.is_enabled():
            self._probe.emit(Skipped())
