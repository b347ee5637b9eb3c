"""Choices that depend on the device, tried without one."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from harness import clean_env
from one_process import run_here

import autotest
from autotest import Placement, random_tensor, sbp
from autotest._catalog.error_inputs import error_inputs
from autotest._cli import doctor
from autotest._cli.main import main
from autotest._core.world import world
from autotest._engine import parsing
from autotest._program.autocast import reference_autocast
from autotest._program.steps import Modes
from autotest._proxy.tensors.running import UsageError
from autotest._ranks import devices
from autotest._ranks.devices import Device
from autotest._report.scripts.frame import process_group_lines
from autotest._report.text.ranks import devices_text


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(world, "device", "cuda")


@pytest.mark.parametrize(
    ("kind", "identities", "backend", "says"),
    [
        ("cpu", [None, None], "gloo", "backend: gloo"),
        ("cuda", ["a", "b"], "cpu:gloo,cuda:nccl", "backend: nccl"),
        ("xpu", ["a", "b"], "cpu:gloo,xpu:xccl", "backend: xccl"),
        ("cuda", ["a", "b", "a"], "cpu:gloo,cuda:gloo", "because ranks share a device"),
        ("mtia", ["a", "b"], "cpu:gloo,mtia:gloo", "because torch has no other backend for mtia"),
    ],
)
def test_the_backend_is_torchs_unless_ranks_share(monkeypatch, kind, identities, backend, says):
    monkeypatch.setattr(dist, "is_backend_available", lambda _: True)
    chosen = devices.connection(kind, [Device(f"{kind}:0", each) for each in identities])
    assert devices.backend_string(chosen) == backend and devices_text(chosen).endswith(says)


def test_ranks_take_the_devices_in_turn(monkeypatch):
    current, about = [], lambda index: SimpleNamespace(name="stand-in", uuid=f"GPU-{index}")
    module = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, get_device_properties=about)
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch.accelerator, "set_device_index", current.append)
    monkeypatch.setattr(devices, "accelerator", lambda: "xpu")
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(devices, "full_precision", lambda: current.append("no TF32"))
    assert [devices.claim("xpu", place, "m").identity for place in (1, 2)] == ["GPU-1", "GPU-0"]
    assert current == [1, "no TF32", 0, "no TF32"] and os.environ["LOCAL_RANK"] == "0"


def test_ranks_that_each_see_their_own_device_as_number_0_do_not_share():
    own = [Device("xpu:0", "GPU-0"), Device("xpu:0", "GPU-1")]
    assert not devices.connection("xpu", own)["shared"]


def test_one_module_alone_names_cuda():
    """Prose may, and so may OneFlow's dialect, which has the word in the name of a function."""
    package, naming = Path(autotest.__file__).parent, set()
    for path in package.rglob("*.py"):
        if not re.search("cuda|cudnn", text := path.read_text()):
            continue
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None  # a docstring
        if re.search(r"\bcuda\b|\b(is|to)_cuda|cudnn", ast.unparse(tree)):
            naming.add(path.relative_to(package).as_posix())
    assert naming == {"_core/device_types.py"}


def test_a_placement_on_another_device_than_the_runs_says_what_it_needs():
    with pytest.raises(UsageError, match="needs a run with --autotest-device=xpu"):
        run_here(lambda: random_tensor(1, 2).to_global(Placement("xpu", [0]), sbp.broadcast))


def test_the_doctor_passes_over_an_accelerator_that_holds_no_mesh(monkeypatch):
    monkeypatch.setattr(doctor, "accelerator", lambda: "mps")
    monkeypatch.delattr(torch.mps, "is_initialized", raising=False)
    monkeypatch.setattr(doctor.Campaign, "__init__", lambda self, _: setattr(self, "ranks", 2))
    doctor.Doctor(arguments := SimpleNamespace(device=None))
    assert arguments.device == "cpu"
    parsing.check_device("mps", "torch")
    with pytest.raises(ValueError, match=r"DeviceMesh needs torch\.mps\.is_initialized"):
        parsing.check_device("mps", "dtensor")


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--import=no_such_back_end"], "--import=no_such_back_end: importing it raised ModuleNotFoundError"),
        (["--device=standin"], "if its back end must be imported, add --import"),
    ],
)
def test_a_back_end_that_is_not_there(monkeypatch, tmp_path, capsys, words, says):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["sweep", "sin", f"--out={tmp_path}", *words]) == 2 and says in capsys.readouterr().err


def test_tf32_is_off_whatever_the_environment_says():
    program = """
import torch
from autotest._core.device_types import full_precision
torch.backends.disable_global_flags()  # as importing op_db does
for _ in range(2):
    cudnn = torch.backends.cudnn
    print(torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.enabled)
    full_precision()
"""
    env = clean_env(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1")
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True, timeout=120)
    assert printed.splitlines() == ["True True True", "False False True"]


def test_a_script_sets_up_its_ranks_as_the_run_did(on_cuda, monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: "cuda")
    monkeypatch.setattr(world, "devices", {"type": "cuda", "backend": "nccl"})
    text = "\n".join(process_group_lines())
    assert "cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False" in text and "cuda:nccl" in text


def dtypes_under_autocast():
    low, full = torch.ones(2, 2, dtype=torch.bfloat16), torch.eye(2, requires_grad=True)
    with reference_autocast(torch.bfloat16), reference_autocast(torch.bfloat16):
        results = low.exp(), low.sum(), low.softmax(0), torch.trace(low), full @ full, full.double().exp()
    results[4].sum().backward()
    return [str(each.dtype).removeprefix("torch.") for each in (*results, full.grad)]


def test_the_reference_casts_as_the_device_does(monkeypatch):
    on_cpu = ["bfloat16", "bfloat16", "bfloat16", "float32", "bfloat16", "float64", "float32"]
    assert dtypes_under_autocast() == on_cpu
    with monkeypatch.context() as patch:
        patch.setattr(world, "device", "cuda")
        assert dtypes_under_autocast() == ["float32"] * 3 + ["bfloat16"] * 2 + ["float64", "float32"]
    assert dtypes_under_autocast() == on_cpu


def test_autocast_for_the_device_is_seen(on_cuda):
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` switches itself off without a GPU
    try:
        assert Modes.now().autocast is torch.float16
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert Modes.now().autocast is None


def test_error_inputs_are_those_of_the_device(on_cuda):
    def wrong_calls(device):
        sample = SimpleNamespace(input=torch.ones(1), args=(device,), kwargs={})
        return [SimpleNamespace(sample_input=sample, error_type=IndexError, error_regex="")]

    info = SimpleNamespace(name="op", error_inputs_func=wrong_calls, error_inputs=wrong_calls)
    assert [args[1] for args, *_ in error_inputs(info)] == ["cuda"]
