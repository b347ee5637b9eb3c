"""The register of plans and their bugs, and the pieces that several plans share."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from training_plans.nets import both_ways, gathered, own_part, summed

from planted_plans.faults import Fault

_FAULTS_BY_MODULE, UNHARMED = defaultdict(list), {}


@dataclass(frozen=True)
class UnharmedPlan:
    kind: str
    run: Callable  # gets the dtype


def with_bugs(kind, **places):
    """Registers `plan(dtype, bug)`. A keyword names a bug, and its value the places, parted by spaces."""

    def register(plan):
        UNHARMED[plan.__name__] = UnharmedPlan(kind, functools.partial(plan, bug=None))
        for bug, names in places.items():
            run = functools.partial(plan, bug=bug)
            fault = Fault(f"{bug} in {plan.__name__}", kind, run, tuple(names.split()))
            _FAULTS_BY_MODULE[plan.__module__].append(fault)
        return plan

    return register


def faults_of(*modules):
    return [fault for module in modules for fault in _FAULTS_BY_MODULE[module.__name__]]


def become(module, parallel_class, bug):
    module.__class__, module.bug = parallel_class, bug


def shard(module, name, dim):
    setattr(module, name, nn.Parameter(own_part(getattr(module, name).detach(), dim)))


def largest(tensor):
    return gathered(tensor.detach()[None], 0).amax(0)


def averaged(tensor):
    return summed(tensor) / dist.get_world_size()


def average_gradients(model):
    for weight in model.parameters():
        weight.register_hook(averaged)


def entering(x):
    """A replica goes into work that the ranks share."""
    return both_ways(x, backward=summed)


def leaving(x):
    """The ranks' terms become a replica."""
    return both_ways(x, summed)


def gathered_for_own_use(x, dim):
    """Each rank does other work with the whole, so their gradients add up."""
    return both_ways(x, lambda own: gathered(own, dim), lambda whole: own_part(summed(whole), dim))


def gathered_as_replica(x, dim):
    """All ranks do the same work with the whole, so each has the whole gradient."""
    return both_ways(x, lambda own: gathered(own, dim), lambda whole: own_part(whole, dim))


def clip(gradients, norm, limit):
    for gradient in gradients:
        gradient.mul_((limit / norm).clamp(max=1))


def squared_norm(gradients):
    return torch.stack([gradient.float().square().sum() for gradient in gradients]).sum()


def is_plain(model, parameters):
    return parameters[0] is next(model.parameters())
