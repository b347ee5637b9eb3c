"""`autotest watch` as a command: it never changes the run, and it ends cleanly whatever the script does."""

import signal
import socket
import time

import psutil
import pytest
from harness import BIN, clean_env, finish, start
from script_runs import autotest, begin, ended, first_finding, python, write_loop

ASTRAY = "if rank and step == 2: net[2].bias.data += 1"
WATCH = ("watch", "--ranks", 2, "--")


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_numbers_and_the_generators_stay_as_they_are(tmp_path):
    """In new interpreters, where the probe has to wait for torch, and the user has a sitecustomize too."""
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN_SITE'] = 'ran'")
    told = (
        "print('told', os.environ['OWN_SITE'], [p.tolist() for p in net.parameters()], torch.rand(1).item())"
    )
    write_loop(tmp_path, first="net.insert(1, torch.nn.Dropout(0.3))", after=told)
    line, env = [BIN / "python", "train.py"], clean_env(PYTHONPATH=str(tmp_path))
    plain = finish(start(line, tmp_path, cold=True, env=env), tmp_path).output.splitlines()
    watched = autotest(tmp_path, "watch", "--record", "--", *line, env=env)
    assert watched.status == 0, watched.output
    [log] = (tmp_path / "autotest-report").rglob("output.log")
    assert len(plain) == 3 and log.read_text().splitlines() == plain
    assert watched.output.count("told") == 3


def test_no_tensor_is_kept_and_the_report_has_curves(tmp_path):
    run = autotest(tmp_path, *WATCH, *write_loop(tmp_path, after=ASTRAY))
    finding = first_finding(run)
    assert [finding[name] for name in ("kind", "op", "step", "ranks")] == ["replica", "2.bias", 3, [0, 1]]
    files = {path.name for path in (tmp_path / "autotest-report").rglob("*") if path.is_file()}
    assert files == {".lock", "report.json", "report.html", "rank-0.log", "rank-1.log"}
    assert [step for step, _ in run.entry["run"]["curves"]["gradient_norm"]["1"]] == [1, 2, 3]


def test_ctrl_c_keeps_what_was_found_while_the_script_ran(tmp_path):
    pause = f"{ASTRAY}\n    if step == 3: open(f'pid{{rank}}', 'w').write(str(os.getpid())); time.sleep(200)"
    process, report = (
        begin(tmp_path, *WATCH, *write_loop(tmp_path, after=pause)),
        tmp_path / "autotest-report",
    )
    wait_for(lambda: (report / "report.json").exists() and (tmp_path / "pid1").exists())
    process.send_signal(signal.SIGINT)
    run = ended(process, tmp_path)
    assert run.status == 130 and [finding["kind"] for finding in run.entry["findings"]] == ["replica"]
    ranks = [int(path.read_text()) for path in tmp_path.glob("pid*")]
    wait_for(lambda: not any(map(psutil.pid_exists, ranks)))


@pytest.mark.parametrize(
    ("failure", "kind", "text"),
    [
        ("raise KeyError('its own words')", "error", "KeyError: 'its own words'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "crash", "rank 1"),
        ("os._exit(0)", "crash", "while the others still needed it"),
    ],
)
def test_the_first_rank_to_fail_is_named(tmp_path, failure, kind, text):
    finding = first_finding(
        autotest(tmp_path, *WATCH, *write_loop(tmp_path, before=f"if rank and step == 2: {failure}"))
    )
    assert [finding[name] for name in ("kind", "op", "step", "ranks")] == [kind, None, 2, [1]]
    assert text in finding["message"]


def test_under_torchrun_the_ranks_own_traceback_is_shown(tmp_path):
    write_loop(tmp_path, before="if rank and step == 2: 1 / 0")
    launcher = [f"PYTHON_EXEC={python()}", python(), "-m", "torch.distributed.run", "--standalone"]
    finding = first_finding(autotest(tmp_path, "watch", "--", *launcher, "--nproc_per_node=2", "train.py"))
    assert finding["ranks"] == [1] and finding["message"].endswith("ZeroDivisionError: division by zero")


def test_a_hang_says_where_each_rank_is(tmp_path):
    script = write_loop(tmp_path, before="if rank and step == 2: time.sleep(200)")
    finding = first_finding(autotest(tmp_path, "watch", "--timeout", 12, *WATCH[1:], *script))
    assert finding["kind"] == "hang" and 'train.py", line 16' in finding["message"]


def test_steps_ends_a_run_that_would_go_on(tmp_path):
    run = autotest(tmp_path, "watch", "--steps", 2, *WATCH[1:], *write_loop(tmp_path, steps=10**9))
    assert (run.status, run.entry["run"]["steps"]) == (0, 2), run.output


def test_a_script_without_a_step_cannot_pass(tmp_path):
    run = autotest(tmp_path, "watch", "--", *write_loop(tmp_path, steps=0))
    assert run.status == 5 and "took no step" in run.entry["skipped_because"]


def test_a_rank_that_never_reports_cannot_pass(tmp_path):
    script = write_loop(
        tmp_path,
        first="if rank: from autotest._recording.script import channel; channel.Channel.send = print",
    )
    run = autotest(tmp_path, *WATCH, *script)
    assert run.status == 5 and "rank 1 of 2 never reported" in run.entry["skipped_because"]


def test_a_fault_of_the_probe_ends_only_the_watching(tmp_path):
    broken = "from autotest._recording.script import digests; digests.finish = None"
    run = autotest(tmp_path, "watch", "--", *write_loop(tmp_path, before=broken, after="print('step', step)"))
    assert run.status == 5 and "step 3" in run.output and "autotest failed on rank 0" in run.output


def test_two_machines_share_one_folder(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    script = [
        "WORLD_SIZE=2",
        "MASTER_ADDR=127.0.0.1",
        f"MASTER_PORT={port}",
        *write_loop(tmp_path, after=ASTRAY),
    ]
    processes = [begin(tmp_path, "watch", "--", f"RANK={rank}", *script) for rank in range(2)]
    for run in [ended(process, tmp_path) for process in processes]:
        assert first_finding(run)["op"] == "2.bias"


def test_after_a_known_finding_another_is_still_found(tmp_path):
    (tmp_path / "known.toml").write_text(
        '[[finding]]\nop = "2.bias"\nkind = "replica"\nlayout = "none"\nreason = "Each rank has its own."'
    )
    script = write_loop(
        tmp_path, after=f"{ASTRAY}\n    if rank and step == 3: net[0].bias.data += 1", steps=4
    )
    run = autotest(tmp_path, "watch", "--known=known.toml", *WATCH[1:], *script)
    assert [(finding["op"], finding["known"]) for finding in run.entry["findings"]] == [
        ("0.bias", False),
        ("2.bias", True),
    ]


def test_import_takes_a_file_and_refuses_a_wrong_name(tmp_path):
    (tmp_path / "back_end.py").write_text("import torch; torch.is_brought_up = True")
    script = write_loop(tmp_path, first="assert torch.is_brought_up")
    assert autotest(tmp_path, "watch", "--import=back_end.py", "--", *script).status == 0
    run = autotest(tmp_path, "watch", "--import=bakc_end", "--", *script)
    assert run.status == 2 and "No module named 'bakc_end'" in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["python", "train.py"], "give the command after --"),
        (["--", "A=1"], "names no program"),
        (["--", "train.py"], "put its interpreter first"),
        (["--", "python train.py"], "separate words"),
    ],
)
def test_a_wrong_command_line_is_refused(tmp_path, arguments, message):
    run = autotest(tmp_path, "watch", *arguments)
    assert run.status == 2 and message in run.output
