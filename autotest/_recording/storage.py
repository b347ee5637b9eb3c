"""A recording on disk: `manifest.json`, and one safetensors file for each step and rank. Nothing is pickled.

The manifest is written last, so a folder without one holds no recording.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from autotest._core.disk import write_whole
from autotest._program.replay import dtype_name
from autotest._recording.format import (
    Driver,
    Flow,
    Followed,
    GroupSettings,
    Node,
    Noise,
    Observation,
    OptimizerSettings,
    Phase,
    Pieces,
    Recording,
    Size,
    Status,
    Step,
    TensorId,
)
from autotest._recording.mesh import Axis, Mesh, Role

FORMAT = 1
MANIFEST = "manifest.json"
_DTYPES = {dtype_name(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

Json = dict[str, Any]


class RecordingError(ValueError):
    """A recording cannot be used. The message says why."""


def _file_name(step: int, rank: int) -> str:
    return f"step-{step}.rank-{rank}.safetensors"


def save(recording: Recording, folder: Path) -> None:
    (folder / MANIFEST).unlink(missing_ok=True)
    manifest = {
        "recording_format": FORMAT,
        "title": recording.title,
        "mesh": [[axis.name, axis.size, axis.role.name] for axis in recording.mesh.axes],
        "driver": recording.driver.name,
        "first_names": recording.first_names,
        "steps": [_save_step(step, number, folder) for number, step in enumerate(recording.steps)],
    }
    write_whole(folder / MANIFEST, json.dumps(manifest))


def _save_step(step: Step, number: int, folder: Path) -> Json:
    files: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)

    def filed(pieces: Pieces, label: str) -> Json:
        """For each rank, the name of each piece in its file, and whether the piece is complex."""
        entries: dict[str, list[Any]] = {str(rank): [] for rank in pieces}
        for rank, tensors in pieces.items():
            for index, tensor in enumerate(tensors):
                real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
                files[rank][f"{label}/{index}"] = real.clone(memory_format=torch.contiguous_format)
                entries[str(rank)].append([f"{label}/{index}", tensor.is_complex()])
        return entries

    tensors = {
        phase.name: [
            {
                "key": key,
                "pieces": filed(seen.pieces, f"{phase.name}/{json.dumps(key)}"),
                "positions": filed(seen.positions, f"{phase.name}/{json.dumps(key)}/positions"),
                "is_whole": seen.is_whole,
                "stored": seen.stored,
                "calls": seen.calls,
            }
            for key, seen in observations.items()
        ]
        for phase, observations in step.tensors.items()
    }
    for rank, content in files.items():
        write_whole(folder / _file_name(number, rank), safetensors.torch.save(content))
    return {
        "ranks": list(files),
        "tensors": tensors,
        "optimizers": {rank: asdict(settings) for rank, settings in step.optimizers.items()},
        "arguments": step.arguments,
        "model_calls": step.model_calls,
        "noise": {
            phase.name: [[tensor, _noise_to_json(noise)] for tensor, noise in noises.items()]
            for phase, noises in step.noise.items()
        },
        "nodes": [
            [tensor, _without_unset(vars(node)) | {"parents": sorted(node.parents)}]
            for tensor, node in step.flow.nodes.items()
        ],
        "calls": list(step.flow.calls.items()),
        "followed": [
            _without_unset(vars(followed)) | {"status": followed.status.name} for followed in step.followed
        ],
        "trained": step.trained,
        "changed": step.changed,
        **_without_unset({"generates": step.generates}),
    }


def _without_unset(fields: Json) -> Json:
    """The fields of generation are optional, and a recording of training has none of them."""
    unset: Json = {"generates": False, "is_sample": False, "decoding_step": None, "writer": None}
    return {name: value for name, value in fields.items() if name not in unset or value is not unset[name]}


def _noise_to_json(noise: Noise) -> Json:
    return {
        "dtype": dtype_name(noise.dtype),
        "own": vars(noise.own),
        "perturbed": vars(noise.perturbed),
        "usual": noise.usual,
        "other_dtypes": [dtype_name(dtype) for dtype in noise.other_dtypes],
    }


def _read(path: Path, decode: Callable[[bytes], Any]) -> Any:
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise RecordingError(f"cannot read the recording's {path}: {error.strerror}") from error
    except (ValueError, safetensors.SafetensorError) as error:
        raise RecordingError(f"the recording's {path} is cut short or damaged: {error}") from error


def load(folder: Path) -> Recording:
    manifest = _read(folder / MANIFEST, json.loads)
    version = manifest.get("recording_format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise RecordingError(f"{folder / MANIFEST} is not the manifest of a recording")
    if version > FORMAT:
        raise RecordingError(
            f"the recording in {folder} has format {version}, and this autotest reads up to format {FORMAT}; "
            "upgrade autotest"
        )
    try:
        return Recording(
            manifest["title"],
            Mesh([Axis(name, size, Role[role]) for name, size, role in manifest["mesh"]]),
            Driver[manifest["driver"]],
            manifest["first_names"],
            [_load_step(step, number, folder) for number, step in enumerate(manifest["steps"])],
        )
    except RecordingError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RecordingError(f"the recording in {folder} is damaged: {error!r}") from error


def _load_step(data: Json, number: int, folder: Path) -> Step:
    files = {
        int(rank): _read(folder / _file_name(number, int(rank)), safetensors.torch.load)
        for rank in data["ranks"]
    }

    def pieces(entries: Json) -> Pieces:
        found: Pieces = {int(rank): [] for rank in entries}
        for rank, tensors in found.items():
            for name, is_complex in entries[str(rank)]:
                tensors.append(torch.view_as_complex(files[rank][name]) if is_complex else files[rank][name])
        return found

    def observation(entry: Json) -> Observation:
        stored = {int(rank): count for rank, count in entry["stored"].items()}
        return Observation(
            pieces(entry["pieces"]), entry["is_whole"], pieces(entry["positions"]), stored, entry["calls"]
        )

    nodes = {
        TensorId(*tensor): Node(**node | {"parents": {TensorId(*parent) for parent in node["parents"]}})
        for tensor, node in data["nodes"]
    }
    return Step(
        {
            Phase[phase]: {tuple(entry["key"]): observation(entry) for entry in entries}
            for phase, entries in data["tensors"].items()
        },
        {int(rank): settings_from_json(settings) for rank, settings in data["optimizers"].items()},
        data["arguments"],
        data["model_calls"],
        {
            Phase[phase]: {TensorId(*tensor): _noise_from_json(noise) for tensor, noise in entries}
            for phase, entries in data["noise"].items()
        },
        Flow(defaultdict(Node, nodes), Counter({tuple(key): count for key, count in data["calls"]})),
        [
            Followed(**entry | {"tensor": TensorId(*entry["tensor"]), "status": Status[entry["status"]]})
            for entry in data["followed"]
        ],
        data["trained"],
        data["changed"],
        data.get("generates", False),
    )


def _noise_from_json(data: Json) -> Noise:
    others = [_DTYPES[name] for name in data["other_dtypes"]]
    return Noise(
        _DTYPES[data["dtype"]], Size(**data["own"]), Size(**data["perturbed"]), data["usual"], others
    )


def settings_from_json(data: Json) -> OptimizerSettings:
    weights = {name: [GroupSettings(**group) for group in groups] for name, groups in data["weights"].items()}
    return OptimizerSettings(
        weights, [GroupSettings(**group) for group in data["foreign"]], data["scheduler"]
    )
