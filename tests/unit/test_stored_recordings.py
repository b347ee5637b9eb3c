"""A recording on disk is judged with no rank, and a damaged or newer one is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from autotest._compare.comparison import Stage, compare
from autotest._compare.symptoms import MissingReduction
from autotest._compare.thresholds import RecordedThresholds
from autotest._recording.format import Phase
from autotest._recording.storage import MANIFEST, RecordingError, load, save

STORED = Path(__file__).parents[1] / "fixtures" / "recording-1"


def last_result(expected, actual):
    return list(compare(expected, actual, RecordedThresholds(expected)))[-1]


def test_a_faulty_plans_recording_in_format_1_is_judged():
    result = last_result(load(STORED / "expected"), load(STORED / "actual"))
    [found] = result.divergences
    assert (result.stage, found.step, found.kind, found.op) == (Stage.BACKWARD, 1, "gradient", "up")
    assert found.symptom == MissingReduction("sum", ["tp"])


def test_comparing_changes_neither_recording_and_saving_loses_nothing(tmp_path):
    recordings = {side: load(STORED / side) for side in ("expected", "actual")}
    last_result(*recordings.values())
    for side, recording in recordings.items():
        save(recording, tmp_path / side)
        assert (tmp_path / side / MANIFEST).read_text() == (STORED / side / MANIFEST).read_text()
        for file in (STORED / side).glob("*.safetensors"):
            torch.testing.assert_close(
                load_file(tmp_path / side / file.name), load_file(file), rtol=0, atol=0
            )


def test_a_change_to_one_stored_element_is_found():
    expected, actual = load(STORED / "expected"), load(STORED / "actual")
    actual.steps[1].tensors[Phase.OUTPUT]["", "[1]"].pieces[1][0][2] += torch.tensor(1e-3j)
    [found] = last_result(expected, actual).divergences
    assert (found.op, found.kind, found.ranks) == ("Tiny", "replica", [1])


def test_a_recording_that_ends_early_is_no_pass():
    expected, actual = load(STORED / "expected"), load(STORED / "actual")
    del actual.steps[1]
    assert last_result(expected, actual).obstacle == "the recording of the run under test ends in step 1"


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        (MANIFEST, halve, "manifest.json is cut short or damaged"),
        ("step-1.rank-1.safetensors", halve, "step-1.rank-1.safetensors is cut short or damaged"),
        ("step-1.rank-1.safetensors", Path.unlink, "step-1.rank-1.safetensors: No such file"),
        (MANIFEST, Path.unlink, "manifest.json: No such file"),
        (MANIFEST, edit(recording_format=2), "has format 2, and this autotest reads up to format 1"),
        (MANIFEST, edit(recording_format=None), "is not the manifest of a recording"),
        (MANIFEST, edit(steps=[{}]), "is damaged"),
    ],
)
def test_a_recording_that_cannot_be_read_gets_a_clear_error(tmp_path, file, damage, words):
    folder = shutil.copytree(STORED / "actual", tmp_path / "actual")
    damage(folder / file)
    with pytest.raises(RecordingError, match=words):
        load(folder)
