"""Record random numbers, or take the other run's. Every draw of torch ends in one of a few in-place ops."""

import os
import sys
from types import FrameType
from typing import Any

import torch

from autotest._recording.script import digests, internals
from autotest._recording.script.events import DRAWN_DATA, DRAWS, Draw
from autotest._recording.script.probe import Probe
from autotest._recording.script.tensors import local_values

_FILLS = ("normal_", "uniform_", "random_", "bernoulli_", "exponential_")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_NOT_THE_SCRIPT = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_INITIALIZERS = ("__init__", "reset_parameters", "init_weights", "_init_weights")
_MOST_DATA = 1 << 24  # elements of a draw outside a model


def fills() -> list[Any]:
    packets = [getattr(torch.ops.aten, name) for name in _FILLS]
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def script_frame() -> FrameType | None:
    """The innermost frame that is neither torch's nor ours. None while a module is being initialised."""
    frame: FrameType | None = sys._getframe()
    while frame and (
        frame.f_code.co_filename.startswith(_NOT_THE_SCRIPT) or frame.f_code.co_name == "__len__"
    ):
        if frame.f_code.co_name in _INITIALIZERS or frame.f_globals.get("__name__") == "torch.nn.init":
            return None
        frame = frame.f_back
    return None if frame is None or frame.f_code.co_name in _INITIALIZERS else frame


def site_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def switch_dropout_off() -> None:
    """Eager code goes through the dispatcher, and compiled code through `torch._VF`."""
    for name in (*_DROPOUTS, *(f"{name}_" for name in _DROPOUTS)):
        internals.replace_composite(getattr(torch.ops.aten, name).default, lambda _, tensor, *rest: tensor)
        setattr(torch._VF, name, lambda tensor, *rest: tensor)  # type: ignore[attr-defined]
    attention = torch.ops.aten.scaled_dot_product_attention.default

    def without_dropout(_: Any, *args: Any, **kwargs: Any) -> Any:
        return attention.decompose(*args[:4], *([0.0] if len(args) > 4 else []), *args[5:], **kwargs)

    internals.replace_composite(attention, without_dropout)


class DrawWatch:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.is_in_backward = self.is_in_loader = False
        self._state: str | None = None  # of the generators, as the last draw that was seen has left them
        self._has_unseen = False
        self._data_sites: set[tuple[str, torch.Size]] = set()  # that have drawn data, and in which shape
        self._taken: dict[str, str] = {}  # by the digest of a draw, what has replaced it

    def _generators(self) -> str:
        devices = sorted((device for device in self._probe.devices if device.type != "cpu"), key=str)
        modules = [(torch.get_device_module(device.type), device) for device in devices]
        states = [
            module.get_rng_state(device) for module, device in modules if hasattr(module, "get_rng_state")
        ]
        return digests.digest_of(torch.cat([torch.get_rng_state(), *states]))

    def begin_call(self, is_recorded: bool) -> None:
        self._state, self._has_unseen = self._generators() if is_recorded else None, False

    def end_call(self) -> str | None:
        """The generators' state, if the call has used them in a way that was not seen."""
        state, self._state = self._state, None
        if state is None or ((now := self._generators()) == state and not self._has_unseen):
            return None
        return now

    def before(self, *_: object) -> None:
        if self._state is not None:
            self._has_unseen |= self._generators() != self._state

    def after(self, op: Any, args: Any, result: torch.Tensor) -> None:
        probe = self._probe
        if self._state is not None:
            self._state = self._generators()
        if not probe.records() or self.is_in_loader or (values := local_values(result)) is None:
            return
        if self.is_in_backward:  # a checkpoint draws again what it drew in forward
            if self._taken and (file := self._taken.get(digests.digest_of(values))):
                values.copy_(probe.store.get(file))
            return
        call, frame = probe.data_call, script_frame()
        is_in_model = self._state is not None
        if not is_in_model and (
            probe.depth or frame is None or not values.ndim or values.numel() > _MOST_DATA
        ):
            return
        site = site_of(frame) if frame else ""
        if not is_in_model and (call is None or (site, values.shape) in self._data_sites):
            call = None  # a script may fetch its next batch between forward and backward
            self._data_sites.add((site, values.shape))
        numbers = ", ".join(f"{number:.6g}" for number in args[1:] if isinstance(number, int | float))
        seen = probe.see(values, True)
        draw = Draw(f"{op.overloadpacket.__name__}({numbers})", site, call, seen)
        if not probe.asks_for(DRAWN_DATA if call is None else DRAWS):
            probe.emit(draw)
        elif file := probe.ask(draw).files.get(""):
            self._taken[seen.digest] = file
            taken = probe.store.get(file)
            (result if result.shape == taken.shape else result.resize_(taken.shape)).copy_(taken)
