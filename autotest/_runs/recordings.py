"""A run with its tensors: as `compare` holds it, and as `watch --record` stores it.

On disk it is `manifest.json`, each rank's events as lines of JSON, and the tensors in safetensors files.
"""

import json
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotest._core.disk import write_whole
from autotest._recording.script.digests import digest_of
from autotest._recording.script.encoding import EventDecoder, EventEncoder
from autotest._recording.script.events import Event, Seen
from autotest._recording.script.store import Store
from autotest._runs.launching.logs import Attempt, ProcessLog
from autotest._runs.launching.run import Run
from autotest._runs.steps import Step

FORMAT = 1
FOLDER, MANIFEST, _VERSION = "recording", "manifest.json", "script_recording_format"


@dataclass
class Recorded:
    """`steps` has those that an optimizer ended. A script without one has all its calls in a single step."""

    command: str
    world: int
    store: Store
    steps: list[Step] = field(default_factory=list)
    is_whole: bool = True  # the script came to its own end
    resumes_at: int | None = None  # the first step of the `--then` command
    last_call: int | None = None  # of a script without an optimizer, if the later ones are left out

    @property
    def trains(self) -> bool:
        return any(step.has_stepped for step in self.steps)

    def add(self, step: Step) -> None:
        if step.has_stepped or not self.steps:
            self.steps.append(step)


def _is_recording(folder: Path) -> bool:
    return not folder.exists() or (folder / MANIFEST).exists() or not any(folder.iterdir())


def begin(out: Path) -> Path:
    """The folder to record into. An earlier recording stays until this one is whole."""
    if not _is_recording(out / FOLDER):
        raise ValueError(f"{out / FOLDER} is there already, and is no recording; give another --out")
    shutil.rmtree(draft := out / f".{FOLDER}", ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def finish(draft: Path, run: Run, command: str) -> int:
    """Returns how many steps it has kept; -1 if there was nothing to keep."""
    attempts, limit = run.logs.attempts, run.orders.recorded_steps
    logs = attempts[0].ranks if attempts else {}
    if not logs or len(logs) < attempts[0].world or run.logs.problem:
        shutil.rmtree(draft)
        return -1
    checksums = {}
    for rank, log in logs.items():
        encode = EventEncoder()
        data = "".join(f"{encode(event)}\n" for event in log.events).encode()
        (draft / f"rank-{rank}.jsonl").write_bytes(data)
        checksums[rank] = zlib.crc32(data)
    steps = min(limit, *(log.stepped for log in logs.values()))
    is_whole = not (run.is_halted or run.failure) and all(
        log.goodbye and log.stepped <= limit for log in logs.values()
    )
    manifest = {
        _VERSION: FORMAT,
        "command": command,
        "steps": steps,
        "is_whole": is_whole,
        "ranks": checksums,
    }
    write_whole(draft / MANIFEST, json.dumps(manifest, indent=1))
    shutil.rmtree(folder := draft.with_name(FOLDER), ignore_errors=True)
    draft.replace(folder)
    return steps


def _stored_tensors(node: Any) -> Iterator[Seen]:
    if isinstance(node, Seen):
        yield node
    elif isinstance(node, list | dict) or hasattr(node, "__dataclass_fields__"):
        fields = node if isinstance(node, list | dict) else vars(node)
        for child in fields.values() if isinstance(fields, dict) else fields:
            yield from _stored_tensors(child)


def _events(folder: Path, rank: str, checksum: int) -> list[Event]:
    data = (path := folder / f"rank-{int(rank)}.jsonl").read_bytes().replace(b"\r\n", b"\n")
    if zlib.crc32(data) != checksum:
        raise ValueError(f"{path} is cut short or damaged")
    return list(map(EventDecoder(), data.splitlines()))


def load(path: Path) -> Recorded:
    """`path` is the `--out` of `watch --record`, or the recording in it. Raises `ValueError`."""
    folder = path if (path / MANIFEST).exists() else path / FOLDER
    if not (folder / MANIFEST).exists():
        raise ValueError(f"{path} holds no recording; `autotest watch --record --out {path}` makes one")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (version := manifest[_VERSION]) > FORMAT:
            raise ValueError(
                f"it has format {version}, and this autotest reads up to format {FORMAT}; upgrade autotest"
            )
        recorded = Recorded(
            manifest["command"], len(manifest["ranks"]), Store([folder]), [], manifest["is_whole"]
        )
        attempt, checked = Attempt(recorded.world, "", 0), set[str]()
        for rank, checksum in manifest["ranks"].items():
            attempt.ranks[int(rank)] = log = ProcessLog()
            for event in _events(folder, rank, checksum):
                log.take(event)
                for file in {seen.file for seen in _stored_tensors(event) if seen.file} - checked:
                    if digest_of(recorded.store.get(file)) != file.partition("/")[2]:
                        raise ValueError(f"a tensor in {file.partition('/')[0]}.safetensors is damaged")
                    checked.add(file)
        for step in attempt.complete_steps(is_over=True):
            if step.number <= max(manifest["steps"], 1):
                recorded.add(step)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot use the recording in {folder}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"cannot use the recording in {folder}: its manifest is damaged ({error!r})"
        ) from None
    return recorded
