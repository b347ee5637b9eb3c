"""Tensors on disk, as safetensors files. A large one has a file of its own that is named after its digest.

So replicas, and weights that a step has left as they were, are written once. The script's environment may
lack the safetensors package, which would also copy each tensor in memory, so this module does without it.
"""

import ctypes
import json
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

_SMALL = 1 << 18  # bytes; tensors below that share a file
_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous CPU tensor, which must outlive it."""
    return memoryview(
        (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.numel() else b""
    )


def can_store(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _CODES


def _write(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    header, end = {}, 0
    for key, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[key] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    try:
        file = path.open("xb")
    except FileExistsError:  # a replica is at it
        return
    with file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(memory_of(tensor))


class Store:
    """It writes to the first of its folders, and reads from all."""

    def __init__(self, folders: Sequence[str | Path]) -> None:
        self.folders = [Path(folder) for folder in folders]
        self._small: dict[str, str] = {}
        self._waiting: dict[str, torch.Tensor] = {}
        self._pack = uuid.uuid4().hex
        self._header: tuple[Path, int, dict[str, dict[str, list[int]]]] | None = None

    def put(self, tensor: torch.Tensor, digest: str) -> str:
        """Returns the name to `get` it by, which others can do after `flush`."""
        if tensor.nbytes < _SMALL:
            if digest not in self._small:
                self._waiting[digest] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
                self._small[digest] = f"{self._pack}/{digest}"
            return self._small[digest]
        if self._path(digest) is None:
            _write(self.folders[0] / f"{digest}.safetensors", {digest: tensor.cpu().contiguous()})
        return f"{digest}/{digest}"

    def flush(self) -> None:
        if self._waiting:
            waiting, pack, self._waiting, self._pack = self._waiting, self._pack, {}, uuid.uuid4().hex
            _write(self.folders[0] / f"{pack}.safetensors", waiting)

    def _path(self, file: str) -> Path | None:
        paths = (folder / f"{os.path.basename(file)}.safetensors" for folder in self.folders)
        return next((path for path in paths if path.exists()), None)

    def get(self, name: str) -> torch.Tensor:
        """Raises `ValueError` if its file is missing or damaged."""
        file, _, key = name.partition("/")
        if (path := self._path(file)) is None:
            raise ValueError(f"{self.folders[-1] / file}.safetensors is missing")
        try:
            with path.open("rb") as source:
                if self._header is None or self._header[0] != path:
                    length = min(int.from_bytes(source.read(8), "little"), path.stat().st_size)
                    self._header = path, 8 + length, json.loads(source.read(length))
                entry = self._header[2][key]
                dtype = _DTYPES[str(entry["dtype"])]
                source.seek(start := self._header[1] + entry["data_offsets"][0])
                if start + math.prod(entry["shape"]) * dtype.itemsize > path.stat().st_size:
                    raise ValueError("it ends too soon")
                tensor = torch.empty(entry["shape"], dtype=dtype, device="cpu")
                if tensor.numel():
                    source.readinto(memory_of(tensor))
                return tensor
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from error
