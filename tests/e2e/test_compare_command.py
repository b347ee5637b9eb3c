"""`autotest compare` as a command: its references, what it refuses, and what it leaves behind."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from script_runs import autotest, first_finding, python, write_loop

from autotest._runs import recordings

KEPT = Path(__file__).parents[1] / "fixtures" / "script-recording-1"
COMPARE = ("compare", "--ranks", 2, "--")


def test_the_recording_of_format_1_opens_and_judges(tmp_path):
    line = ["compare", "--ranks", 2, "--reference", KEPT, "--"]
    sound = autotest(tmp_path, *line, python(), KEPT / "train.py")
    assert (sound.status, sound.entry["run"]["steps"]) == (0, 2), sound.output
    finding = first_finding(autotest(tmp_path, *line, "BUG=scale", python(), KEPT / "train.py"))
    assert (finding["kind"], finding["step"], finding["factor"]) == ("gradient", 2, pytest.approx(1.01))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def with_format(folder, number):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"script_recording_format": number}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip_a_bit(min(folder.glob("*.safetensors"))), "is damaged"),
        (lambda folder: min(folder.glob("*.safetensors")).write_bytes(b"\xff" * 9), "cut short or damaged"),
        (lambda folder: [path.unlink() for path in folder.glob("*.safetensors")], "is missing"),
        (lambda folder: flip_a_bit(folder / "rank-1.jsonl"), "rank-1.jsonl is cut short or damaged"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "manifest is damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "holds no recording"),
        (lambda folder: with_format(folder, 2), "upgrade autotest"),
    ],
)
def test_a_damaged_recording_is_refused(tmp_path, damage, message):
    damage(shutil.copytree(KEPT / "recording", tmp_path / "recording"))
    with pytest.raises(ValueError, match=message):
        recordings.load(tmp_path)


def test_against_a_recording_dropout_stays_on_and_must_match(tmp_path):
    script = write_loop(
        tmp_path, first="net.insert(1, torch.nn.Dropout(0.3)); torch.manual_seed(int(os.environ['SEED']))"
    )
    assert autotest(tmp_path, "watch", "--record", "--", "SEED=1", *script).status == 0
    line = ["compare", "--reference", "autotest-report", "--"]
    sound = autotest(tmp_path, *line, "SEED=1", *script)
    assert sound.status == 0 and "dropout" not in sound.output, sound.output
    assert first_finding(autotest(tmp_path, *line, "SEED=2", *script))["kind"] == "random"


def test_a_wrong_backward_is_found_at_its_module_and_no_tensor_stays(tmp_path):
    wrong = "if world > 1: net[1].forward = lambda x: x.tanh().detach() + x - x.detach()"
    run = autotest(tmp_path, *COMPARE, *write_loop(tmp_path, first=wrong))
    finding = first_finding(run)
    assert (finding["kind"], finding["op"], finding["step"]) == ("gradient", "1", 1)
    assert "several times" in run.output and "{tmp}" in run.output and "need about" in run.output
    assert not list(tmp_path.rglob("*.safetensors"))
    statuses = {
        row["name"]: row["status"] for row in run.entry["run"]["tensors"] if row["what"] == "gradient"
    }
    assert statuses == {"0.weight": "wrong", "0.bias": "wrong", "2.weight": "right", "2.bias": "right"}


def test_a_known_difference_hides_no_other(tmp_path):
    rate = (
        "optimizer.param_groups[0]['lr'] = 0.01 * world; loss = loss * (world if step == "
        "int(os.environ['AT']) else 1)"
    )
    script, known = write_loop(tmp_path, before=rate), ("compare", "--known=known.toml")
    assert (
        first_finding(autotest(tmp_path, *known, "--write-known", *COMPARE[1:], "AT=0", *script))["factor"]
        == 2
    )
    assert "test =" not in (tmp_path / "known.toml").read_text()  # so it holds in a search too
    run = autotest(tmp_path, *known, *COMPARE[1:], "AT=3", *script)
    found = [(finding["kind"], finding["step"], finding["known"]) for finding in run.entry["findings"]]
    assert found == [("gradient", 3, False), ("optimizer", 1, True)]


def test_models_that_do_not_fit_blame_no_weight(tmp_path):
    script = write_loop(tmp_path, first="net.extend([torch.nn.Linear(3, 3)] * (world - 1))")
    run = autotest(tmp_path, *COMPARE, *script)
    assert (run.status, run.entry["findings"]) == (5, []) and "trains 3.weight" in run.entry[
        "skipped_because"
    ]


def test_a_reference_that_fails_is_no_finding(tmp_path):
    script = write_loop(tmp_path, first="assert 'BROKEN' not in os.environ, 'its own words'")
    run = autotest(tmp_path, "compare", "--reference", shlex.join(["BROKEN=1", *script]), "--", *script)
    assert (run.status, run.entry["findings"]) == (5, []) and "its own words" in run.entry["skipped_because"]


def test_a_run_that_ends_before_its_reference_cannot_pass(tmp_path):
    run = autotest(tmp_path, *COMPARE, *write_loop(tmp_path, after="if world > 1 and step == 2: break"))
    assert run.status == 5 and "ended after 2 step(s), and the reference goes on" in run.output, run.output


def test_a_launcher_cannot_be_its_own_reference(tmp_path):
    write_loop(tmp_path)
    launcher = [f"PYTHON_EXEC={python()}", python(), "-m", "torch.distributed.run", "--standalone"]
    run = autotest(tmp_path, "compare", "--", *launcher, "--nproc_per_node=2", "train.py")
    assert run.status == 5 and "--reference" in run.entry["skipped_because"]


def test_it_stops_early_without_room(tmp_path):
    script = write_loop(tmp_path, steps=10**9)
    run = autotest(tmp_path, "compare", "--steps", 10**12, "--", *script)
    assert run.status == 5 and "Give fewer --steps" in run.entry["skipped_because"]


def test_a_reference_that_resumes_from_the_run_is_pointed_to_tmp(tmp_path):
    load = "if os.path.exists('saved'): net.load_state_dict(torch.load('saved'))"
    run = autotest(
        tmp_path,
        "compare",
        "--",
        *write_loop(tmp_path, first=load, after="torch.save(net.state_dict(), 'saved')"),
    )
    assert run.status == 5 and "{tmp}" in run.entry["skipped_because"]


def test_a_resume_that_begins_again_has_compared_nothing(tmp_path):
    script = write_loop(tmp_path)
    run = autotest(tmp_path, "compare", "--stop-after", 2, "--then", shlex.join(script), "--", *script)
    assert run.status == 5 and "began again from the start" in run.entry["skipped_because"]
