"""Steps that generate, with a model and a loop that are written by hand."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from autotest import check_model
from training_plans.nets import DP, HEAD, VOCABULARY, WIDTH
from training_plans.registry import fault, mistake, right


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def store(self, cache, name, new):
        cache[name] = torch.cat([cache[name], new], 2) if name in cache else new.clone()
        return cache[name]

    def forward(self, x, cache):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k, v = self.store(cache, "keys", k), self.store(cache, "values", v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape == k.shape)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList([Attention(), Attention()])

    def forward(self, ids, caches):
        x = self.embed(ids)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = x + layer(x, cache)
        return self.head(x)


def greedy(logits):
    return logits.argmax(-1, keepdim=True)


def sample(logits, temperature=1.0):
    """From the smallest set of tokens that has most of the probability."""
    chances, order = (logits / temperature).softmax(-1).sort(descending=True)
    return order.gather(-1, torch.multinomial(chances * (chances.cumsum(-1) - chances < 0.9), 1))


def generating(choose=greedy, tokens=3, returns=True, ends=lambda text: False):
    @torch.inference_mode()
    def step(model, text):
        new, caches = text, [{}, {}]
        for _ in range(tokens):
            new = choose(model(new, caches)[:, -1])
            text = torch.cat([text, new], 1)
            if ends(text):
                break
        return text if returns else None

    return step


def check(dtype, change=None, step=None, model=None, rows=4, **options):
    def plan(model, mesh):
        if "data_parallel" not in options:
            parallelize_module(
                model, mesh, {"layers.*.[qkv]": ColwiseParallel(), "layers.*.out": RowwiseParallel()}
            )
        if change:
            change(model)

    prompt = torch.arange(24).view(rows, -1) % VOCABULARY  # with all tokens, so that no step is added
    check_model((model or Decoder()).to(dtype), plan, prompt, step=step or generating(), **options)


def own_seeds(_):
    torch.manual_seed(dist.get_rank())


@right(words="tp: S(1)")
def greedy_search(dtype):
    check(dtype)


@right()
def tokens_in_a_near_tie(dtype):
    model = Decoder().requires_grad_(False)
    model.head.bias[:2] = 5.0
    model.head.weight[1] = model.head.weight[0]

    def round_up(model):
        def hook(_, args, logits):
            logits[..., 1] = logits[..., 1].nextafter(logits[..., 1] + 1)

        model.head.register_forward_hook(hook)

    check(dtype, round_up, model=model)


@fault("value", "step", "the return value of step")
def second_best_token(dtype):
    check(
        dtype,
        parallel_step=generating(lambda logits: logits.topk(2).indices[:, 1:], 1),
        step=generating(tokens=1),
    )


@right()
def sampling(dtype):
    check(dtype, step=generating(sample))


@right()
def sampling_until_some_token_comes(dtype):
    check(
        dtype, lambda _: torch.manual_seed(1), generating(sample, 8, ends=lambda text: text[0, -1] % 3 == 0)
    )


@right(words="dp: S(0)")
def sampling_for_other_prompts(dtype):
    check(dtype, own_seeds, generating(sample), **DP)


@fault("replica", "Decoder", "in the prefill, the draw of multinomial(1 of 23) is the first to diverge")
def replicas_sample_by_themselves(dtype):
    check(dtype, own_seeds, generating(sample), rows=12)


@fault("replica", "Decoder", "they need one seed")
def replicas_sample_one_token_and_return_nothing(dtype):
    @torch.no_grad()
    def step(model, text):
        model(text[:, :1], caches := [{}, {}])
        sample(model(text[:, 1:], caches)[:, -1])

    check(dtype, own_seeds, step, rows=12)


def broadcast_sample(logits):
    dist.broadcast(token := sample(logits), 0)
    return token


@right(words="the ranks hold replicas, but sampled")
def replicas_take_the_first_sample(dtype):
    check(dtype, own_seeds, generating(sample), rows=12, parallel_step=generating(broadcast_sample))


@fault("value", "Decoder", "the scores for")
def sampling_at_another_temperature(dtype):
    check(dtype, step=generating(sample), parallel_step=generating(lambda logits: sample(logits, 0.7)))


def spoiling(store):
    """Rank 1 stores the second layer's keys in its own way, once it has `since` of them."""

    def change(model, since=7):
        def faulty(cache, name, new):
            if dist.get_rank() == 1 and name == "keys" and name in cache and cache[name].shape[2] >= since:
                cache[name] = store(cache[name], new)
                return cache[name]
            return Attention.store(model.layers[1], cache, name, new)

        model.layers[1].store = faulty

    return change


IN_THE_CACHE = "in decoding step 2, what layers.1 has written to the argument[1][1]['keys'] of Decoder"


@fault("value", "layers.1", IN_THE_CACHE)
def stale_cache(dtype):
    check(dtype, spoiling(lambda old, new: torch.cat([old, old[:, :, -1:]], 2)))


@fault("value", "layers.1", IN_THE_CACHE)
def shifted_cache(dtype):
    check(dtype, spoiling(lambda old, new: torch.cat([new, old], 2)))


@fault("desync", "layers.1", "that was after 2 call(s) of the model")
def cache_that_raises(dtype):
    check(dtype, spoiling(lambda old, new: torch.cat([old, new.repeat(1, 2, 1, 1)], 2)))


@mistake("have generated different numbers of tokens")
def ranks_end_at_other_tokens(dtype):
    check(dtype, step=generating(ends=lambda text: bool((text[:, 0] > 0).all())), **DP)


@mistake("step runs no backward pass, so leave out optimizer")
def generating_with_an_optimizer(dtype):
    check(dtype, optimizer=torch.optim.AdamW)


@mistake("step must return the loss as one number, or None, got {'loss'")
def step_that_only_forgets_backward(dtype):
    check(dtype, step=lambda model, text: {"loss": model(text, [{}, {}]).mean().item()})
