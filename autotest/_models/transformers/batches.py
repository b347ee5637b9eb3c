"""The batches of a tiny model, with the lengths, padding and tokens on which parallel plans go wrong."""

from dataclasses import dataclass
from typing import Any

import torch

from autotest._models.transformers.building import MICRO_BATCHES, inputs_of, random_ids, vocabulary

NEW_TOKENS = 4  # one from the prefill, and the others from a decoding step each
_ODD_LENGTH, _PROMPT_LENGTH = 13, 11  # the tiny model's windows are at most 8 tokens long
_PADDING = 4
_IGNORED = -100


def _edge_tokens(model: Any, ranks: int) -> list[int]:
    """The first and the last of each rank's rows of the vocabulary, however the shards are rounded."""
    rows, valid = model.get_input_embeddings().weight.shape[0], vocabulary(model)
    starts = [rank * size for size in (rows // ranks, -(-rows // ranks)) for rank in range(1, ranks)]
    edges = [*(edge for start in starts for edge in (start - 1, start)), valid - 1, 0]
    return [token for token in dict.fromkeys(edges) if 0 <= token < valid]


def _tokens(model: Any, shape: tuple[int, int], ranks: int, seed: int) -> torch.Tensor:
    """Every second token is at the edge of a shard."""
    ids = torch.randint(vocabulary(model), shape, generator=torch.Generator().manual_seed(seed))
    edges, places = torch.tensor(_edge_tokens(model, ranks)), ids[:, 1::2]
    places.copy_(edges[torch.arange(places.numel()) % len(edges)].view_as(places))
    return ids


def plain_batch(model: Any, parts: int, seed: int) -> dict[str, Any]:
    """`parts` ranks share it."""
    return inputs_of(random_ids(model, MICRO_BATCHES * parts, seed))


def ragged_batch(model: Any, parts: int, ranks: int, seed: int) -> dict[str, Any]:
    """Each micro-batch has as many labels as any other, so the mean of their means is the batch's mean."""
    ids = _tokens(model, (2 * MICRO_BATCHES * parts, _ODD_LENGTH), ranks, seed)
    mask = torch.ones_like(ids)
    mask[1::2, -_PADDING:] = 0
    labels = ids.masked_fill(mask == 0, _IGNORED)
    labels[::2, :_PADDING] = _IGNORED  # as a prompt's are
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}


@dataclass(frozen=True)
class Generation:
    """One call of `generate`. Its new tokens are given, so that both sides are fed the same ones."""

    text: torch.Tensor  # the prompts, and then the new tokens
    mask: torch.Tensor  # of the prompts
    options: dict[str, Any]

    @property
    def batch(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def cache(self) -> str:
        cache = f"the {self.options.get('cache_implementation', 'dynamic')} cache"
        return f"{cache} and a prefill in chunks" if "prefill_chunk_size" in self.options else cache

    def __str__(self) -> str:
        padding = "" if self.mask.all() else ", padded on the left"
        return f"{self.cache}, on prompts of {self.mask.shape[1]} tokens{padding}"


def generations(model: Any, parts: int, ranks: int, seed: int) -> list[Generation]:
    """Long prompts overflow a sliding window at once, and short ones while decoding."""
    text = _tokens(model, (2 * parts, _PROMPT_LENGTH + NEW_TOKENS), ranks, seed)
    mask = torch.ones_like(text[:, :_PROMPT_LENGTH])
    mask[1::2, :_PADDING] = 0
    window = model.config.get_text_config().to_dict().get("sliding_window")
    length = window - 1 if isinstance(window, int) and 4 <= window < _PROMPT_LENGTH else 3
    short = text[::2, : length + NEW_TOKENS].clone(), mask[::2, :length].clone()
    static = {"cache_implementation": "static"}
    return [
        Generation(text, mask, {}),
        Generation(text, mask, static),
        Generation(*short, {}),
        # Only then does transformers size the cache ahead of the first call, from the config and the plan.
        Generation(*short, static | {"prefill_chunk_size": (length + 1) // 2}),
    ]


GENERATE_OPTIONS = {
    "max_new_tokens": NEW_TOKENS,
    "do_sample": False,
    "eos_token_id": None,
    "use_cache": True,
    "disable_compile": True,
}


def generate(model: Any, batch: dict[str, Any], **options: Any) -> Any:
    """A finding's script generates in the same way."""
    text, mask = batch["text"], batch["mask"]

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.one_hot(text[:, ids.shape[1]], scores.shape[1]).to(scores)

    options |= GENERATE_OPTIONS | batch["options"]
    return model.generate(text[:, : mask.shape[1]], attention_mask=mask, logits_processor=[force], **options)
