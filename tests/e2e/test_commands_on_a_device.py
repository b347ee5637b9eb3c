"""The commands on the stand-in accelerator: sound work passes, and a wrong kernel is found."""

from harness import BIN, finish, run_command, run_script, stand_in_env, start

IMPORT = "--import=stand_in"
ON_DEVICE = (IMPORT, "--device=standin")


def kinds(run):
    return {test["id"]: [found["kind"] for found in test["findings"]] for test in run.report["tests"]}


def test_a_sweep(tmp_path):
    env = stand_in_env(STAND_IN_WRONG="sin", STAND_IN_MISSING="cos")
    options = ("--target=torch", "--ranks=1", "--jobs=1", "--cases=8")
    run = run_command(tmp_path, "sweep", "sin", "cos", "tensor_split", *ON_DEVICE, *options, env=env)
    assert run.status == 1 and set(kinds(run)["sin"]) >= {"value"}, run.output
    assert [run.test(name)["outcome"] for name in ("cos", "tensor_split")] == ["skipped", "passed"]
    assert "--device=standin --import=stand_in" in run.output  # in the command that replays it
    finding = next(found for found in run.findings("sin") if found["kind"] == "value")
    assert "AssertionError" in run_script(finding["repro"], 1, STAND_IN_WRONG="sin").output


def doctor(folder, **variables):
    line = [BIN / "autotest", "doctor", IMPORT, "--timeout=2"]
    return finish(start(line, folder, env=stand_in_env(**variables)), folder, 300)


def test_the_doctor(tmp_path):
    run = doctor(tmp_path, STAND_IN_MISSING="float64")
    assert run.status == 0 and "standin:1 (stand-in) for rank 1" in run.output, run.output


def test_the_doctor_with_a_wrong_kernel(tmp_path):
    run = doctor(tmp_path, STAND_IN_WRONG="mm:1")
    assert run.status == 1 and "FAILED a sound program passes" in run.output, run.output
    assert "value finding in" in run.output and "What to do: A collective or a kernel" in run.output
    assert "do not rely on autotest here yet" in run.output


def test_models(tmp_path):
    """Both ranks are on device 0. Gemma has `gelu`, and Llama has not."""
    env = stand_in_env(STAND_IN_WRONG="gelu", STAND_IN_MISSING="float64", STAND_IN_VISIBLE_DEVICES="0")
    run = run_command(tmp_path, "models", "llama", "gemma", "--plan=tp", "--cases=1", *ON_DEVICE, env=env)
    for task in ("[tp]", "[tp,generate]"):
        assert run.test(f"llama{task}")["outcome"] == "passed", run.output
        assert run.finding(f"gemma{task}")["op"] == "model.layers.0.mlp.act_fn"


def test_models_stay_on_the_cpu_beside_an_accelerator(tmp_path):
    env = stand_in_env(STAND_IN_WRONG="mm")
    run = run_command(tmp_path, "models", "llama", "--plan=tp", "--cases=1", "--task=train", IMPORT, env=env)
    assert run.status == 0 and run.report["devices"]["type"] == "cpu", run.output
