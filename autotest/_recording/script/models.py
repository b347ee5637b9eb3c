"""Find a process's models, and name their weights as the unwrapped model does."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from autotest._recording.script import outsiders
from autotest._recording.script.events import Piece
from autotest._recording.script.module_trees import Census, Placed, shapes_of, tensor_ids, walk
from autotest._recording.script.tensors import is_dtensor
from autotest._recording.script.trainers import deepspeed, dtensor, fsdp
from autotest._recording.script.trainers.slots import Slot, Stretch, ranks_of

_NO_MODULE = Module()


@functools.lru_cache(maxsize=1 << 14)
def _piece(fields: tuple[tuple[str, Any], ...]) -> Piece:
    return Piece(**dict(fields))


@dataclass
class Weight:
    """A weight or a buffer."""

    slot: Slot
    fields: dict[str, Any]  # of its `Piece`, apart from the layout

    def piece(self, stretch: Stretch) -> Piece:
        return _piece(tuple((self.fields | stretch.layout).items()))

    @functools.cached_property
    def key(self) -> str:
        name, twin = self.fields["name"], self.fields["twin"]
        return f"{name}#{twin}" if twin else name


class _Known(NamedTuple):
    module: weakref.ref[Module]
    name: str | None
    has_tensors: bool
    twins: dict[str, int]  # of its model's weights, by name


def _declared(wrapper: Any, name: str, slot: Slot) -> dict[str, Any]:
    if wrapper is None:
        return {}
    if not getattr(slot.parameter.tensor, "allreduce", True):  # DeepSpeed's experts
        return {"is_local": True}
    if deepspeed.is_engine(wrapper):
        ranks = deepspeed.data_ranks(wrapper)
        return {"data_ranks": ranks, "peers": ranks}
    if name in wrapper.parameters_to_ignore:
        return {"is_local": True}
    ranks = ranks_of(wrapper.process_group)
    is_broadcast = slot.is_buffer and vars(wrapper).get(
        "forward_sync_buffers", vars(wrapper).get("broadcast_buffers")
    )
    return {"data_ranks": ranks, "peers": ranks, "is_broadcast": bool(is_broadcast)}


def _whole(tensor: torch.Tensor) -> Stretch:
    return Stretch(
        tensor, dtensor.layout_of(tensor) if is_dtensor(tensor) else {"shape": tuple(tensor.shape)}
    )


def _own_slots(module: Module) -> Iterator[Slot]:
    for is_buffer, tensors in ((False, module._parameters), (True, module._buffers)):
        for attribute, tensor in tensors.items():
            if tensor is not None and attribute != "_flat_param" and not torch.nn.parameter.is_lazy(tensor):
                stretch = _whole(tensor)
                deepspeed.partition(slot := Slot(module, attribute, stretch, stretch, is_buffer=is_buffer))
                yield slot


class Models:
    """It holds no model alive beyond the end of a step."""

    def __init__(self) -> None:
        self._roots: list[tuple[weakref.ref[Module], dict[str, int]]] = []  # with the twin of each name
        self._known: dict[int, _Known] = {}  # by `id`
        self._twins = Counter[str]()
        self._masters: dict[str, weakref.ref[torch.Tensor]] = {}
        self._loose: dict[str, weakref.ref[torch.Tensor]] = {}  # weights that are in no module
        self._idle: set[int] = set()  # the modules of a copy that has not been called
        self._kept: list[Weight] | None = None
        self.stages: list[int] = []

    def knows(self, module: Module) -> bool:
        known = self._known.get(id(module))
        return known is not None and known.module() is module

    def name_of(self, module: Module) -> str | None:
        return self._known[id(module)].name if self.knows(module) else None

    def has_tensors(self, module: Module) -> bool:
        return self.knows(module) and self._known[id(module)].has_tensors

    def _remember(self, module: Module, name: str | None, twins: dict[str, int]) -> None:
        known, key = self._known, id(module)
        reference = weakref.ref(module, lambda _: known.pop(key, None))
        known[key] = _Known(reference, name, bool(tensor_ids(module)), twins)

    def roots(self) -> list[Module]:
        return [root for reference, _ in self._roots if (root := reference()) is not None]

    def discover(self, called: Module | None, optimized: Iterable[torch.Tensor]) -> None:
        """Find the models that have this module or these tensors.

        A script may call only the parts of its model. Models that are trained come first, so that they keep
        their names beside their copies.
        """
        own = tensor_ids(called) if called is not None else set()
        if called is not None and (not own or own <= set().union(*map(tensor_ids, self.roots()))):
            if own and any(inner is root for root in self.roots() for _, inner, _ in walk(called)):
                self._add(called)  # a new wrapper
            else:
                self._remember(called, "" if own else None, {})  # a slice of a `Sequential`, or a loss
            return
        census = Census()
        self.stages = census.stages
        wanted = [census.owners[id(tensor)] for tensor in optimized if id(tensor) in census.owners]
        for module in [*wanted, *([called] if called is not None else [])]:
            if not self.knows(module):
                self._add(census.top(module))

    def discover_copy(self) -> None:
        """A moving average may never be called. Of several, two runs could not tell which is which."""
        weights = [
            weight for weight in self.weights() if not (weight.slot.is_buffer or weight.fields["twin"])
        ]
        shapes = [weight.slot.values.layout.get("shape") for weight in weights]
        known = set().union(*map(tensor_ids, self.roots()))
        tops = (top for top in Census().tops() if known.isdisjoint(tensor_ids(top)))
        if shapes and len(copies := [top for top in tops if shapes_of(top) == shapes]) == 1:
            self._add(copies[0])
            self._idle = {id(module) for _, module, _ in walk(copies[0])}

    def note_call(self, module: Module) -> None:
        if id(module) in self._idle:
            self._idle = set()
            self.forget_weights()

    def _add(self, root: Module) -> None:
        self.forget_weights()
        twins: dict[str, int] = {}
        for _, module, _ in walk(root):  # a wrapper may have been put around it since, or a new one
            twins |= self._known[id(module)].twins if self.knows(module) else {}
        self._roots = [entry for entry in self._roots if entry[0]() is not None]
        self._roots.append((weakref.ref(root), twins))
        for name, module, _ in reversed(list(walk(root))):
            self._remember(module, name, twins)

    def keep_weights(self) -> None:
        """Look them up once, for all hooks of this step."""
        self.forget_weights()
        self._kept = self.weights()

    def forget_weights(self) -> None:
        self._kept = None

    def weights(self) -> list[Weight]:
        if self._kept is not None:
            return self._kept
        found: dict[tuple[int, int], Weight] = {}
        models = [
            (list(walk(root)), twins) for reference, twins in self._roots if (root := reference()) is not None
        ]
        wrapped = {id(module) for modules, _ in models for _, module, _ in modules[1:]}
        outermost = [(modules, twins) for modules, twins in models if id(modules[0][1]) not in wrapped]
        # A stage of a pipeline may be sharded while the whole model with the same layers is still there.
        sharded: dict[int, dict[str, Slot]] = defaultdict(dict)
        for module in {id(module): module for modules, _ in outermost for _, module, _ in modules}.values():
            for slot in (*fsdp.fsdp2_slots(module), *fsdp.fsdp1_slots(module)):
                sharded[id(slot.module)][slot.attribute] = slot
        for modules, twins in outermost:
            self._collect(modules, twins, sharded, found)
        for name, reference in self._loose.items():
            if (tensor := reference()) is not None:
                slot = Slot(_NO_MODULE, name, stretch := _whole(tensor), stretch)
                fields = {"name": name, "twin": 0, "owner": "", "is_trainable": tensor.requires_grad}
                found.setdefault((id(tensor), 0), Weight(slot, fields))
        for weight in found.values():
            if (master := self._masters.get(weight.key, lambda: None)()) is not None:
                weight.slot.master = Stretch(master, weight.slot.parameter.layout)
        return list(found.values())

    def _collect(
        self,
        modules: list[Placed],
        twins: dict[str, int],
        sharded: dict[int, dict[str, Slot]],
        found: dict[tuple[int, int], Weight],
    ) -> None:
        own, mesh_ranks = [], set[int]()
        for prefix, module, wrapper in modules:
            slots = {slot.attribute: slot for slot in _own_slots(module)} | sharded.get(id(module), {})
            for slot in slots.values():
                name, layout = f"{prefix}.{slot.attribute}".lstrip("."), slot.values.layout
                identity = id(slot.parameter.tensor), slot.number
                if (tied := found.get(identity)) is not None:
                    tied.fields["aliases"] = (*tied.fields.get("aliases", ()), name)
                    continue
                if name not in twins:
                    twins[name] = self._twins[name]
                    self._twins[name] += 1
                fields = {
                    "name": name,
                    "twin": twins[name],
                    "owner": type(module).__name__.removeprefix("FSDP"),
                    "is_buffer": slot.is_buffer,
                    "is_trainable": slot.parameter.tensor.requires_grad and id(module) not in self._idle,
                    "is_idle": id(module) in self._idle,
                }
                own.append(Weight(slot, fields | _declared(wrapper, name, slot)))
                found[identity] = own[-1]
                if is_dtensor(slot.parameter.tensor) and layout["peers"] != layout.get("data_ranks"):
                    mesh_ranks.update(layout["peers"])
        for weight in own:
            weight.fields["mesh_ranks"] = tuple(sorted(mesh_ranks))

    def sort_optimized(self, optimized: Iterable[torch.Tensor]) -> None:
        """Tell what an optimizer's tensors outside the models are: master copies, or weights of their own."""
        self.forget_weights()
        tensors = {id(tensor): tensor for tensor in optimized}
        if not (free := self._free(tensors)):
            return
        self.discover(None, free.values())
        free, unheld = self._free(tensors), []
        for weight in self.weights():
            slot = weight.slot
            if not weight.fields["is_trainable"] or slot.master or id(slot.parameter.tensor) in tensors:
                continue
            if (master := outsiders.master_of(slot, free.values())) is not None:
                self._masters[weight.key] = weakref.ref(free.pop(id(master)))
            elif not weight.fields["twin"]:
                unheld.append(slot)
        for tensor in outsiders.loose_weights(list(free.values()), unheld):
            self._add_loose(tensor)

    def _add_loose(self, tensor: torch.Tensor) -> None:
        self.forget_weights()
        self._loose[outsiders.name_of(tensor, self.roots(), self._loose)] = weakref.ref(tensor)

    def discover_forgotten(self, optimized: Iterable[torch.Tensor]) -> None:
        """Parameters with a gradient that are in no model and no optimizer, as in a plain list of layers."""
        slots = [weight.slot for weight in self.weights()]
        known = {id(own.tensor) for slot in slots for own in (slot.values, slot.parameter)}
        known = known.union(map(id, optimized), *map(tensor_ids, self.roots()))
        for tensor in Census().parameters:
            if id(tensor) not in known and outsiders.has_numbers_and_gradient(tensor):
                self._add_loose(tensor)

    def _free(self, tensors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        stepped = {id(weight.slot.stepped.tensor) for weight in self.weights()}
        return {key: tensor for key, tensor in tensors.items() if key not in stepped}
