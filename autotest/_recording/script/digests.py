"""Sum a tensor up in a few bytes, on its own device. Many such sums then reach the host in one copy."""

import functools
import hashlib
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from autotest._recording.script.events import Seen
from autotest._recording.script.store import memory_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS, _SAMPLES, _CHUNK = 128, 32, 1 << 18
_NORM_ROW = 2048
LARGE, _TURNS = 1 << 16, 8
_MOST_ROWS, _ROW_SAMPLES = 1024, 512
_WIDEST, SKETCH_WIDTH = 128, 32


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _hashed(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=10).hexdigest()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def norm_of(tensor: torch.Tensor) -> torch.Tensor:
    """Row by row, since torch's one sum over a large tensor loses digits.

    A narrow dtype is widened in chunks.
    """
    flat, norm = _flat(tensor), torch.linalg.vector_norm
    if flat.dtype not in (torch.float32, torch.float64):
        return norm(torch.stack([norm_of(chunk.float()) for chunk in flat.split(_CHUNK)]))
    if (count := flat.numel()) <= _NORM_ROW:
        return norm(flat)
    body = count - count % _NORM_ROW
    return norm_of(torch.cat([norm(flat[:body].view(-1, _NORM_ROW), dim=1), flat[body:]]))


@dataclass
class Summary:
    """The bytes that complete a `Seen`: the norm, a sum for each sample, some elements, and the checksums."""

    seen: Seen
    data: torch.Tensor
    norm_bytes: int
    row_count: int
    sample_count: int
    width: int  # of an element

    def finish(self, data: bytes) -> None:
        seen, rows_end = self.seen, self.norm_bytes + 8 * self.row_count
        if self.norm_bytes:
            [seen.norm] = struct.unpack_from("d" if self.norm_bytes == 8 else "f", data)
        if self.row_count:
            seen.rows = [_hashed(data[at : at + 8])[:10] for at in range(self.norm_bytes, rows_end, 8)]
        ends = rows_end, rows_end + self.sample_count * self.width
        distinct = len(set(struct.iter_unpack(f"{self.width}s", data[slice(*ends)])))
        seen.variety = 0 if distinct < 2 else 1 if distinct * 2 <= self.sample_count else 2
        seen.digest = _hashed(f"{seen.shape}{seen.dtype}".encode(), data[rows_end:])


def summary_of(
    tensor: torch.Tensor,
    has_norm: bool = False,
    has_rows: bool = False,
    is_name: bool = False,
    turn: int | None = None,
) -> Summary:
    """The bits are summed as integers, column by column, so any one changed bit shows.

    With `is_name` the digest is to stand for the tensor in a `Store`, and the rows are summed too. With a
    `turn`, only that part of a large tensor is summed.
    """
    flat = _flat(tensor)
    bits, count = flat.view(_INTEGERS[flat.element_size()]), flat.numel()
    parts = [bits[:: count // _SAMPLES | 1][:_SAMPLES]] if count > _SAMPLES else [bits]
    if count > 4 * _COLUMNS:
        body = count - count % _COLUMNS
        table = bits[:body].view(-1, _COLUMNS)
        if turn is not None and count >= LARGE:
            table = table.tensor_split(_TURNS)[turn % _TURNS]
        parts += [table.sum(0, dtype=bits.dtype), bits[body:]]
        if is_name:
            parts.append(table.sum(1, dtype=bits.dtype))
    elif count > _SAMPLES:
        parts.append(bits)
    head, norm_bytes, rows = [], 0, len(tensor) if has_rows and count and tensor.ndim else 0
    if has_norm and flat.is_floating_point():
        head.append(norm_of(flat).reshape(1).view(torch.uint8))
        norm_bytes = head[0].numel()
    if rows := rows if rows <= _MOST_ROWS else 0:
        columns = bits.view(rows, -1)[:, :: count // rows // _ROW_SAMPLES + 1]
        head.append((columns * _multipliers(bits.device)[: columns.shape[1]]).sum(1).view(torch.uint8))
    data = torch.cat(parts).view(torch.uint8)
    seen = Seen(tuple(tensor.shape), dtype_text(tensor.dtype))
    return Summary(
        seen,
        torch.cat([*head, data]) if head else data,
        norm_bytes,
        rows,
        parts[0].numel(),
        flat.element_size(),
    )


@dataclass
class Number:
    """One number, such as a loss, that is on a device for now."""

    data: torch.Tensor
    take: Callable[[float], None]

    @classmethod
    def of(cls, tensor: torch.Tensor, take: Callable[[float], None]) -> "Number":
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        return cls(tensor.to(dtype, copy=True).reshape(1).view(torch.uint8), take)

    def finish(self, data: bytes) -> None:
        self.take(struct.unpack("d" if len(data) == 8 else "f", data)[0])


def finish(summaries: Sequence[Summary | Number]) -> None:
    """Each device is waited for once."""
    for device in {summary.data.device for summary in summaries}:
        own = [summary for summary in summaries if summary.data.device == device]
        joined = torch.cat([summary.data for summary in own]).cpu()
        data, end = bytes(memory_of(joined)), 0
        for summary in own:
            summary.finish(data[end : (end := end + summary.data.numel())])


def digest_of(tensor: torch.Tensor) -> str:
    finish([summary := summary_of(tensor, is_name=True)])
    return summary.seen.digest


@functools.cache
def _multipliers(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    odd = torch.randint(1 << 62, (_ROW_SAMPLES,), generator=generator, device="cpu") | 1
    return odd.to(device, non_blocking=True)  # a blocking copy would wait for the device


@functools.lru_cache(maxsize=16)
def _directions(width: int) -> torch.Tensor:
    """Made from whole numbers, so that every release of torch and every device has the same."""
    mixed = torch.arange(width * SKETCH_WIDTH, device="cpu") * 2654435761 % (1 << 31)
    mixed = (mixed ^ (mixed >> 15)) * 1597334677 % (1 << 31)
    return (((mixed ^ (mixed >> 13)) >> 7 & 1) * 2 - 1).view(width, SKETCH_WIDTH) / math.sqrt(SKETCH_WIDTH)


def is_wide(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.ndim > 1 and tensor.shape[-1] > _WIDEST


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A random projection of the last dimension. It is linear, and keeps distances nearly as they are."""
    return tensor.float() @ _directions(tensor.shape[-1]).to(tensor.device, torch.float32)
