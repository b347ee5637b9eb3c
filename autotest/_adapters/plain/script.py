"""Functions for repro scripts on plain torch. A script copies those that it uses, so they need only torch."""

from typing import Any

import torch
import torch.distributed as dist

IMPORTS = "import contextlib"
CONSTANTS = "contextlib.nullcontext()"  # the whole program runs with the device as torch's default


def mesh_source(device: str, ranks: Any) -> str:
    return f"torch.device({device!r})"


def sbp_source(kind: str, dim: int, reduction: str) -> str:
    return "'whole'"


def place(sharded: bool, value: torch.Tensor, mesh: Any, placements: Any) -> torch.Tensor:
    """`value`, or for the run under test a copy of it on the device."""
    if sharded and value.is_conj():
        return value.conj().to(mesh, copy=True).conj()
    return value.to(mesh, copy=True) if sharded else value


def writable(leaf: torch.Tensor) -> torch.Tensor:
    return leaf.conj().clone().conj() if leaf.is_conj() else leaf.clone()


def redistribute(sharded: bool, tensor: torch.Tensor, mesh: Any, placements: Any) -> torch.Tensor:
    return tensor.to(mesh, copy=True) if sharded else tensor.clone()


def gather(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu()


def check_shard(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Each rank holds the whole tensor, so there is no local shape to check."""


def check_replicas(actual: torch.Tensor) -> None:
    texts = [str(gather(actual).tolist())] * dist.get_world_size()
    dist.all_gather_object(texts, texts[0])
    assert len(set(texts)) == 1, f"the ranks' replicas differ: expected {texts[0]} on all, actual {texts}"
