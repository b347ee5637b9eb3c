"""Look at the weights ahead of a step and at their gradients, and take the other run's over."""

import weakref
import zlib

import torch

from autotest._recording.script.digests import digest_of, norm_of
from autotest._recording.script.events import Answer, Held, Piece, Skipped, Weights
from autotest._recording.script.models import Weight
from autotest._recording.script.probe import Probe
from autotest._recording.script.tensors import local_values
from autotest._recording.script.trainers.slots import Stretch

_MOST_TRIALS = 16  # calls ahead of the first step
_PERIOD = 65521  # of a perturbation; a prime, so that it does not repeat from row to row


def label(key: str, what: str) -> str:
    """The name of one tensor in an `Answer`. `what` is "weight", "gradient" or "state" with its name."""
    return f"{what}|{key}"


def take_over(probe: Probe, answer: Answer, name: str, values: torch.Tensor, perturbation: float = 0) -> None:
    if name in answer.files:
        values.copy_(probe.store.get(answer.files[name]).view(values.shape))
    if perturbation and values.is_floating_point() and values.numel():
        generator = torch.Generator().manual_seed(
            zlib.crc32(f"{probe.orders.seed}{probe.steps}{name}".encode())
        )
        shares = torch.rand(min(values.numel(), _PERIOD), generator=generator, device="cpu") * 2 - 1
        shares = (shares * perturbation).repeat(-(-values.numel() // len(shares)))[: values.numel()]
        values.copy_(shares.view(values.shape).to(values.device).mul_(values).add_(values))


class WeightWatch:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._opened = 0  # the last step that has begun
        self._seen: set[str] = set()
        self._left: dict[str, tuple[Piece, str]] = {}  # as the answers have left the weights, before step 1
        self._last_set_up: dict[str, object] = {}
        self._looks_again, self._had_gradient = 0, False
        self.updated: set[str] = set()  # by this rank's optimizers, in the last step
        self._reached: set[str] = set()
        self._sentinels: list[tuple[weakref.ref[torch.Tensor], float | None]] = []
        # By weight, in the present step: the norm after backward, and then wherever the script took one.
        self.norms: list[dict[str, float]] = []

    def open_step(self) -> None:
        if self._opened != self._probe.coming_step:
            self._opened = self._probe.coming_step
            if self._opened > 1:  # in the first forward pass, wrappers and lazy modules still replace tensors
                self._probe.models.keep_weights()
            self.look()

    def look_after_trial(self) -> None:
        """A script may try its model out, and only then wrap it, broadcast it or load weights into it."""
        probe = self._probe
        if probe.steps < 2 and probe.has_backward and self._had_gradient and not self._with_gradient():
            probe.emit(Skipped(is_by_scaler=False))
            probe.has_backward = False
        if (
            probe.steps
            or not self._seen
            or next(probe.optimized(), None) is None
            or self._looks_again > _MOST_TRIALS
        ):
            return
        self._looks_again += 1
        if not probe.has_backward and not self._last_set_up.items() <= self._set_up().items():
            probe.models.sort_optimized(probe.optimized())
            self._seen.clear()
            self.look()

    def _set_up(self) -> dict[str, object]:
        """What changes for a weight when it is wrapped, written to, or given to an optimizer."""
        optimized = set(map(id, self._probe.optimized()))
        return {
            weight.key: (
                weight.piece(own := weight.slot.parameter),
                own.tensor.is_inference() or own.tensor._version,
                id(own.tensor) in optimized,
            )
            for weight in self._probe.models.weights()
            if not weight.slot.is_buffer
        }

    def look(self, only_new: bool = False) -> None:
        """What an optimizer has just updated has been seen then, so only a recording needs it again."""
        probe = self._probe
        if not self._seen.issuperset(weight.key for weight in probe.models.weights()):
            probe.models.sort_optimized(probe.optimized())
        weights, optimized = probe.models.weights(), set(map(id, probe.optimized()))

        def has_optimizer(weight: Weight) -> bool:
            return weight.slot.master is not None or id(weight.slot.parameter.tensor) in optimized

        needs_all = probe.records(probe.steps) or any(
            weight.fields["is_trainable"] and weight.key not in self.updated for weight in weights
        )
        held, looked_at = [], []
        for weight in weights:
            slot, is_new = weight.slot, weight.key not in self._seen
            if not is_new and (only_new or not (needs_all or slot.master or not has_optimizer(weight))):
                continue
            self._seen.add(weight.key)
            if (values := slot.values.of(slot.values.tensor)) is None:
                if not slot.values.tensor.is_meta:
                    probe.note(
                        f"{weight.key} is a {type(slot.values.tensor).__name__}, whose numbers cannot be read"
                    )
                continue
            probe.devices.add(values.device)
            seen = probe.see(values, probe.records(), has_norm=True)
            if not probe.steps and self._left.get(weight.key) == (weight.piece(slot.values), seen.digest):
                continue
            held.append(Held(weight.piece(slot.values), seen, has_optimizer=has_optimizer(weight)))
            looked_at.append((weight, values))
        if not probe.steps:
            self._last_set_up = self._set_up()
        if not held:
            return
        if not probe.follows():
            probe.emit(Weights(held, probe.models.stages))
            return
        answer = probe.ask(Weights(held, probe.models.stages))
        for weight, values in looked_at:
            perturbation = 0 if weight.slot.is_buffer else probe.orders.perturbation
            take_over(probe, answer, label(weight.key, "weight"), values, perturbation)
            if not probe.steps:
                self._left[weight.key] = weight.piece(weight.slot.values), digest_of(values)

    def after_backward(self, step: int) -> list[str]:
        """Returns the weights that have a gradient for the first time."""
        stretches = self._with_gradient()
        self._had_gradient = bool(stretches)
        reached = [key for key in stretches if key not in self._reached]
        self._reached.update(reached)
        self.norms, self._sentinels = [], []
        if self._probe.records(step):
            self.norms.append(_norms(stretches))
        return reached

    def at_norm(self, *_: object) -> None:
        """Clipping begins with a norm or a clamp, whichever library does it, and then hides the scale.

        It may take one for each weight. So all are looked at again only if a few have changed.
        """
        if not self.norms or not self._probe.has_backward or self._probe.depth:
            return
        if self._sentinels and any(
            (gradient := reference()) is not None and _norm(gradient) == norm
            for reference, norm in self._sentinels
        ):
            return
        stretches = self._with_gradient()
        self.norms.append(norms := _norms(stretches))
        gradients = [stretches[key].tensor.grad for key, norm in norms.items() if norm]
        ends = [gradient for gradient in (*gradients[:1], *gradients[-1:]) if gradient is not None]
        self._sentinels = [(weakref.ref(gradient), _norm(gradient)) for gradient in ends]

    def _with_gradient(self) -> dict[str, Stretch]:
        stretches = {weight.key: weight.slot.parameter for weight in self._probe.models.weights()}
        return {
            key: own for key, own in stretches.items() if own.tensor.is_leaf and own.tensor.grad is not None
        }


def _norm(gradient: torch.Tensor) -> float | None:
    """Of a sample of it."""
    values = local_values(gradient)
    return None if values is None else float(norm_of(values.reshape(-1)[:: values.numel() >> 12 | 1]))


def _norms(stretches: dict[str, Stretch]) -> dict[str, float]:
    gradients = ((key, stretch.of(stretch.tensor.grad)) for key, stretch in stretches.items())
    return {key: float(norm_of(values)) for key, values in gradients if values is not None and values.numel()}
