"""Short programs as they occur in real models, for `missed_faults.py`.

Each gets a `Draw` for its tensors. Most are written op by op. Those that call `dual` are one fused step.
They have few shapes, because a new shape costs DTensor far more time than new values do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotest import dual, random_tensor, torch

F = torch.nn.functional
Tensor = Any
BATCH, LENGTH, WIDTH, HIDDEN, EXPERTS, WORDS = 2, 6, 12, 18, 6, 7
PROGRAMS: dict[str, Callable[["Draw"], Any]] = {}


@dataclass(frozen=True)
class Draw:
    dtype: Any
    magnitude: float
    names_range: bool = True  # if not, the tool chooses how large the activations are

    def activation(self, *shape: int, **options: Any) -> Tensor:
        is_named = self.names_range or "low" in options or "high" in options
        bounds = {"low": -self.magnitude, "high": self.magnitude} if is_named else {}
        options = {**bounds, "dtype": self.dtype, **options}
        return random_tensor(shape=shape or (LENGTH, WIDTH), **options)

    def weight(self, *shape: int, **options: Any) -> Tensor:
        return random_tensor(shape=shape, **{"low": -0.5, "high": 0.5, "dtype": self.dtype, **options})

    def state(self, **options: Any) -> Tensor:
        return self.activation(requires_grad=False, **options)

    def heads(self) -> list[Tensor]:
        return [self.activation(BATCH, LENGTH, WIDTH) for _ in range(3)]


def program(function: Callable[[Draw], Any]) -> Callable[[Draw], Any]:
    PROGRAMS[function.__name__] = function
    return function


def future() -> Tensor:
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def labels() -> Tensor:
    return F.one_hot(torch.randint(WORDS, (LENGTH,)), WORDS)


# Attention


@program
def causal_attention(draw: Draw) -> Tensor:
    q, k, v = draw.heads()
    return (q @ k.transpose(1, 2) / WIDTH**0.5).masked_fill(future(), -math.inf).softmax(-1) @ v


@program
def padded_attention(draw: Draw) -> Tensor:
    q, k, v = draw.heads()
    hidden = future() | (torch.arange(LENGTH) == LENGTH - 1)
    scores = (q * WIDTH**-0.5 @ k.mT).masked_fill(hidden, torch.finfo(draw.dtype).min)
    return scores.float().softmax(-1).to(draw.dtype) @ v


@program
def alibi_scores(draw: Draw) -> Tensor:
    distances = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
    bias = (distances / 4).masked_fill(future(), -1e4).to(draw.dtype)
    return (draw.activation(BATCH, LENGTH, LENGTH) + bias).softmax(-1)


@program
def sliding_window_with_soft_cap(draw: Draw) -> Tensor:
    seen = ~future() & torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(-2)
    capped = (draw.activation(BATCH, LENGTH, LENGTH) / 30).tanh() * 30
    return torch.where(seen, capped, -3e4).softmax(-1)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return (q @ k.mT * WIDTH**-0.5).masked_fill(mask, -math.inf).softmax(-1) @ v


@program
def fused_attention(draw: Draw) -> Tensor:
    q = draw.activation(BATCH, LENGTH, WIDTH)
    k, v = draw.weight(BATCH, LENGTH, WIDTH), draw.activation(BATCH, LENGTH, WIDTH)
    return dual(attend)(q, k, v, future())


@program
def linear_attention(draw: Draw) -> Tensor:
    q, k = (F.elu(draw.weight(LENGTH, WIDTH)) + 1 for _ in range(2))
    return q @ (k.T @ draw.activation()) / (q * k.sum(0)).sum(-1, keepdim=True)


# Norms


@program
def rms_norm(draw: Draw) -> Tensor:
    x = draw.activation().float()
    return draw.weight(WIDTH) * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(draw.dtype)


def normalise(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) / WIDTH + 1e-6)).type_as(x) * (1 + weight)


@program
def fused_rms_norm_after_a_residual(draw: Draw) -> Tensor:
    stream = draw.activation() + draw.activation()
    return dual(normalise)(stream, draw.weight(WIDTH)), stream


@program
def layer_norm(draw: Draw) -> Tensor:
    return F.layer_norm(draw.activation(), [WIDTH], draw.weight(WIDTH), draw.weight(WIDTH))


@program
def batch_statistics(draw: Draw) -> Tensor:
    x = draw.activation().float()
    centred = x - x.sum(0) / LENGTH
    return (centred / ((centred * centred).sum(0) / LENGTH + 1e-5).sqrt()).to(draw.dtype)


@program
def cosine_similarities(draw: Draw) -> Tensor:
    a, b = (draw.activation().float() for _ in range(2))
    a, b = (each * (each.square().sum(-1, keepdim=True) + 1e-12).rsqrt() for each in (a, b))
    return a.to(draw.dtype) @ b.to(draw.dtype).T


# Positions


def angles() -> Tensor:
    return torch.arange(LENGTH)[:, None] * 10_000 ** (-torch.arange(0, WIDTH, 2) / WIDTH)


@program
def rotary_by_halves(draw: Draw) -> Tensor:
    x, turns = draw.activation(), torch.cat([angles()] * 2, -1)
    rotated = torch.cat([-x[:, WIDTH // 2 :], x[:, : WIDTH // 2]], -1)
    return x * turns.cos().to(draw.dtype) + rotated * turns.sin().to(draw.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[:, 0::2].float(), x[:, 1::2].float()
    return torch.cat([even * cos - odd * sin, even * sin + odd * cos], -1).type_as(x)


@program
def fused_rotary_by_pairs(draw: Draw) -> Tensor:
    q, k = (dual(rotate)(draw.activation(), angles().cos(), angles().sin()) for _ in range(2))
    return q @ k.T


@program
def scaled_embedding(draw: Draw) -> Tensor:
    return labels().to(draw.dtype) @ draw.activation(WORDS, WIDTH) * WIDTH**0.5 + draw.weight(LENGTH, WIDTH)


# Feed-forward layers


@program
def swiglu(draw: Draw) -> Tensor:
    x = draw.activation()
    gate, up = x @ draw.weight(WIDTH, HIDDEN), x @ draw.weight(WIDTH, HIDDEN)
    return (F.silu(gate) * up) @ draw.weight(HIDDEN, WIDTH)


@program
def gelu_layer_with_a_residual(draw: Draw) -> Tensor:
    x = draw.activation()
    hidden = F.gelu(F.linear(x, draw.weight(HIDDEN, WIDTH), draw.weight(HIDDEN)))
    return x + F.linear(hidden, draw.weight(WIDTH, HIDDEN))


def two_layers(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return (x @ first).relu() @ second


@program
def fused_relu_layers(draw: Draw) -> Tensor:
    return dual(two_layers)(draw.activation(), draw.weight(WIDTH, HIDDEN), draw.weight(HIDDEN, WIDTH))


@program
def low_rank_adapter(draw: Draw) -> Tensor:
    x, frozen = draw.activation(), draw.weight(WIDTH, HIDDEN, requires_grad=False)
    return x @ frozen + x @ draw.weight(WIDTH, 3) @ draw.weight(3, HIDDEN) * 0.01


@program
def float32_weights_under_autocast(draw: Draw) -> Tensor:
    x, weight = draw.activation(dtype=torch.float32), draw.weight(WIDTH, HIDDEN, dtype=torch.float32)
    with torch.autocast("cpu", draw.dtype, enabled=draw.dtype is not torch.float32):
        return (x @ weight).float().relu()


# Routing


@program
def top_two_routing(draw: Draw) -> Tensor:
    chances = (draw.activation() @ draw.weight(WIDTH, EXPERTS)).float().softmax(-1)
    chosen = chances >= chances.detach().topk(2).values[:, 1:]
    kept = chances * chosen
    return (kept / kept.sum(-1, keepdim=True)).to(draw.dtype)


@program
def sigmoid_routing_with_a_bias(draw: Draw) -> Tensor:
    scores = (draw.activation() @ draw.weight(WIDTH, EXPERTS)).float().sigmoid()
    biased = scores.detach() + draw.weight(EXPERTS, requires_grad=False)
    return scores * (biased == biased.amax(-1, keepdim=True)) * 2.5


@program
def load_balancing_loss(draw: Draw) -> Tensor:
    chances = draw.activation(LENGTH, EXPERTS).softmax(-1)
    shares = (chances == chances.detach().amax(-1, keepdim=True)).to(draw.dtype).sum(0) / LENGTH
    return (shares * chances.sum(0)).sum() * (EXPERTS / LENGTH)


@program
def mixing_the_experts(draw: Draw) -> Tensor:
    gates = draw.weight(EXPERTS, LENGTH, 1).softmax(0)
    return (gates * draw.activation(EXPERTS, LENGTH, WIDTH)).sum(0)


# Quantisation


@program
def absmax_quantisation(draw: Draw) -> Tensor:
    x = draw.activation()
    scale = (x.detach().abs().amax(-1, keepdim=True) / 127).clamp(min=1e-4)
    return x + ((x / scale).round().clamp(-127, 127) * scale - x).detach()


@program
def four_bit_weights(draw: Draw) -> Tensor:
    codes = (draw.weight(WIDTH, HIDDEN, requires_grad=False) * 15 + 7.5).round().clamp(0, 15)
    return draw.activation() @ ((codes - 8) * draw.weight(HIDDEN, low=0.01, high=0.1))


def quantise(x: Tensor, scale: Tensor) -> Tensor:
    return ((x.float() / scale).round().clamp(-128, 127) * scale).type_as(x)


@program
def fused_fake_quantisation(draw: Draw) -> Tensor:
    scale = torch.full((WIDTH,), draw.magnitude / 100)
    return dual(quantise)(draw.state(), scale) @ draw.weight(WIDTH, HIDDEN)


# Losses


@program
def smoothed_cross_entropy(draw: Draw) -> Tensor:
    logs = draw.activation(LENGTH, WORDS).float().log_softmax(-1)
    counted = torch.arange(LENGTH) % 3 > 0
    losses = -(logs * (labels() * 0.9 + 0.1 / WORDS)).sum(-1)
    return (losses * counted).sum() / counted.sum()


def entropy_and_z_loss(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.float()
    normaliser = wide.logsumexp(-1)
    return normaliser - (wide * targets).sum(-1), normaliser.square() * 1e-4


@program
def fused_loss_with_a_z_term(draw: Draw) -> Tensor:
    return dual(entropy_and_z_loss)(draw.activation() @ draw.weight(WIDTH, WORDS), labels().float())


@program
def distillation(draw: Draw) -> Tensor:
    teacher = (draw.activation(LENGTH, WORDS, requires_grad=False) / 2).log_softmax(-1)
    student = (draw.activation(LENGTH, WORDS) / 2).log_softmax(-1)
    return (teacher.exp() * (teacher - student)).sum() * (4 / LENGTH)


@program
def preference_loss(draw: Draw) -> Tensor:
    chosen, rejected = (draw.activation().sum(-1) for _ in range(2))
    return F.softplus(-0.1 * (chosen - rejected)).sum() / LENGTH


@program
def scaled_squared_error(draw: Draw) -> Tensor:
    return (draw.activation() - draw.state()).float().square().sum() * (1024 / (LENGTH * WIDTH))


# Optimizers


@program
def adamw_with_master_weights(draw: Draw) -> Tensor:
    gradient = draw.state().float()
    first = draw.state(dtype=torch.float32) * 0.9 + gradient * 0.1
    second = draw.state(dtype=torch.float32).square() * 0.999 + gradient * gradient * 0.001
    master = draw.weight(LENGTH, WIDTH, dtype=torch.float32, requires_grad=False)
    return (master * 0.999 - 0.01 * first / (second.sqrt() + 1e-8)).to(draw.dtype)


@program
def nesterov_momentum_in_place(draw: Draw) -> Tensor:
    gradient, momentum, weight = draw.state(), draw.state(), draw.state()
    momentum.mul_(0.9).add_(gradient)
    return weight.add(gradient.add(momentum, alpha=0.9), alpha=-0.1)


def lion(weight: Tensor, momentum: Tensor, gradient: Tensor) -> Tensor:
    stepped = weight * 0.99 - 0.01 * (momentum * 0.9 + gradient.float() * 0.1).sign()
    return stepped, momentum * 0.99 + gradient.float() * 0.01, stepped.to(gradient.dtype)


@program
def fused_lion(draw: Draw) -> Tensor:
    master = draw.weight(LENGTH, WIDTH, dtype=torch.float32, requires_grad=False)
    return dual(lion)(master, draw.state(dtype=torch.float32), draw.state())


@program
def clipping_by_the_global_norm(draw: Draw) -> Tensor:
    gradients = [draw.state(), draw.activation(WIDTH, requires_grad=False)]
    norm = (gradients[0].float().square().sum() + gradients[1].float().square().sum()).sqrt()
    return [each * (1 / (norm + 1e-6)).clamp(max=1).to(draw.dtype) for each in gradients]
