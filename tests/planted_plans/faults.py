"""Kinds of fault that fit into any plan, at a module or a weight that a seed picks."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from training_plans.nets import batch, both_ways

from planted_plans.plans import SOUND, initialised

MODULES = [
    "embed",
    "blocks.0.norm1",
    "blocks.0.attention.q",
    "blocks.0.attention.v",
    "blocks.0.attention.out",
    "blocks.0.norm2",
    "blocks.0.mlp",
    "head",
]
WEIGHTS = [
    "embed.weight",
    "blocks.0.norm1.weight",
    "blocks.0.attention.v.weight",
    "blocks.0.attention.out.bias",
    "blocks.0.norm2.bias",
    "norm.weight",
    "head.weight",
]


@dataclass(frozen=True)
class Fault:
    name: str
    kind: str  # of parallelism
    run: Callable  # gets the dtype
    places: tuple[str, ...]  # the finding should be at one of these


def last_row_lost(tensor):
    return tensor * (torch.arange(len(tensor)) < len(tensor) - 1).view(-1, *[1] * (tensor.ndim - 1))


def largest_element_flipped(tensor):
    return torch.where(tensor.abs() == tensor.abs().max(), -tensor, tensor)


def one_precision_lower(tensor):
    low = torch.bfloat16 if tensor.dtype == torch.float32 else torch.float8_e5m2
    scale = tensor.detach().abs().max().clamp(min=1e-20)
    return tensor + ((tensor / scale).to(low).to(tensor.dtype) * scale - tensor).detach()


CHANGES = {
    "doubled": lambda tensor: tensor * 2,
    "a_quarter_more": lambda tensor: tensor * 1.25,
    "last_row_lost": last_row_lost,
    "shifted_by_one": lambda tensor: tensor.roll(1, -1),
    "largest_element_flipped": largest_element_flipped,
    "one_precision_lower": one_precision_lower,
}
SETTINGS = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.0, "lr": 2e-3}


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def found(model, name):
    return dict([*model.named_modules(), *model.named_parameters()]).get(name)


def in_a_module(change, is_backward):
    def plant(site, is_here):
        def hook(_, __, output):
            return both_ways(output, backward=change) if is_backward else change(output)

        def spoil(model):
            if is_here() and (module := found(model, site)) is not None:
                module.register_forward_hook(hook)

        return spoil, {}

    return plant


def at_a_weight(option):
    """`option` gets a function that returns this rank's parallel weight, and gives further options."""

    def plant(site, is_here):
        models = []
        return models.append, option(lambda: found(models[-1], site) if is_here() else None)

    return plant


def in_a_gradient(change):
    def option(weight):
        def before_step(model):
            parts = model if isinstance(model, list) else [model]
            if any(own is weight() for part in parts for own in part.parameters()):
                local(weight().grad).copy_(change(local(weight().grad)))

        return {"before_step": before_step}

    return at_a_weight(option)


def in_the_optimizer(settings=(), after_step=None):
    def option(weight):
        def optimizer(parameters):
            parameters = list(parameters)
            odd = [own for own in parameters if own is weight()]
            groups = [{"params": [own for own in parameters if own is not weight()]}]
            made = torch.optim.AdamW(
                [*groups, *([{"params": odd, **dict(settings)}] if odd else [])], foreach=False
            )
            if odd and after_step:
                made.register_step_post_hook(
                    lambda *_: after_step(odd[0], made.state[odd[0]]) is None or None
                )
            return made

        return {"optimizer": optimizer}

    return at_a_weight(option)


def update_undone(weight, state):
    local(weight.data).add_(local(state["exp_avg"]).sign(), alpha=1e-3)


KINDS = {
    **{f"output_{name}": (MODULES, in_a_module(change, False)) for name, change in CHANGES.items()},
    **{f"backward_{name}": (MODULES, in_a_module(change, True)) for name, change in CHANGES.items()},
    **{f"gradient_{name}": (WEIGHTS, in_a_gradient(change)) for name, change in CHANGES.items()},
    **{f"other_{name}": (WEIGHTS, in_the_optimizer({name: value})) for name, value in SETTINGS.items()},
    "moment_lost": (WEIGHTS, in_the_optimizer(after_step=lambda _, state: state["exp_avg"].zero_())),
    "update_undone": (WEIGHTS[2:5], in_the_optimizer(after_step=update_undone)),
}


def planted(number, name, kind):
    generator, (sites, plant) = random.Random(f"{name} {kind}"), KINDS[name]
    plan_name = generator.choice([key for key, plan in SOUND.items() if plan.kind == kind])
    site, start = generator.choice(sites), generator.choice(["default", "default", "zeros"])
    on_one_rank = kind != "pipeline" and number % 3 == 0

    def run(dtype):
        plan = SOUND[plan_name]
        spoil, options = plant(site, lambda: not on_one_rank or dist.get_rank() == 1)
        plan.check(
            initialised(plan.model(), start).to(dtype),
            spoil,
            **{"batches": [batch()], "optimizer": None} | options,
        )

    label = f"{name} at {site} of {plan_name} from {start}{' on rank 1' if on_one_rank else ''}"
    owner = site.rpartition(".")[0] if sites is MODULES else site
    return Fault(label, kind, run, (site, owner, f"{site}.weight", f"{site}.down", f"{site}.down.weight"))


PARALLELISMS = list(dict.fromkeys(plan.kind for plan in SOUND.values()))
FAULTS = [planted(number, *pair) for number, pair in enumerate(itertools.product(KINDS, PARALLELISMS))]
