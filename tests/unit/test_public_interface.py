"""The public interface. What stands here is supported for good: add to it with care, and take nothing out."""

import dataclasses
import importlib
import inspect
import json
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from pages import PAGES

import autotest
from autotest._adapters import registered_target
from autotest._cli.main import _parsers
from autotest._core.findings import CALL_KEYS, KINDS, Conclusion, Finding, Input, Tally
from autotest._engine.known import entries as known
from autotest._engine.settings import INTERNAL, Options
from autotest._plugin import hooks
from autotest._proxy.tensors.tensor import DualTensor
from autotest._report.stored.json_file import JsonReport
from autotest.targets.protocol import with_defaults

# Each module without an underscore, with its `__all__`. A name with brackets is called so.
MODULES = {
    "autotest": """
        autotest globaltest torch sbp Target
        dual(reference=None, target=None, *, compare=None)
        raises(expected, match=None)
        random_tensor(ndim=None, dim0=None, dim1=None, dim2=None, dim3=None, dim4=None, low=None, high=None,
            dtype=float, requires_grad=True, *, shape=None, nonfinite=False, structure=None)
        choice_tensor(a, size=None, replace=True, p=None, dtype=None, requires_grad=False)
        random(low=1, high=6) random_or_nothing(low=1, high=6) random_bool() random_device()
        random_dtype(kinds=('float', 'half', 'int', 'bool', 'complex'))
        oneof(*options, possibility=None) constant(value) nothing()
        Placement(type, ranks) all_placement() random_placement()
        all_sbp(placement, max_dim=0, *, except_split=False, except_broadcast=False, except_partial_sum=False,
            valid_split_axis=None)
        random_sbp(placement, max_dim=0, **options)
        check_model(model, parallelize, inputs=None, *, mesh=None, data_parallel=None, loss=None,
            optimizer=None, before_step=None, steps=1, layouts=None, batches=None, micro_batches=1, step=None,
            parallel_step=None, context_parallel=None, compute_dtype=None)
    """,
    "autotest.sbp": "split(dim, stripes=1) broadcast partial_sum partial_avg partial_max partial_min",
    "autotest.placement": "Placement Layout(placement, sbp, balanced=False)",
    "autotest.targets": "",
    "autotest.targets.protocol": "Target Piece(local, shape, dtype, layout)",
    "autotest.targets.arrays": "to_array(tensor) from_array(array, dtype)",
    "autotest.targets.mapping": """
        CallMap(framework, namespace, table, dtypes)
        entries(names, signature, call, when='True', home='torch') merged(*tables)
    """,
    "autotest.compat": "",
    "autotest.compat.oneflow": """
        autotest(n=20, auto_backward=True, rtol=0.0001, atol=1e-05, check_graph=True, check_allclose=True,
            check_dtype=False, check_grad_use_random_data=True, include_complex=False, **others)
        globaltest profile(op) torch flow oneflow os
        random_tensor(ndim=None, dim0=1, dim1=None, dim2=None, dim3=None, dim4=None, low=None, high=None,
            dtype=float, requires_grad=True, pin_memory=False)
        choice_tensor(a, size=None, replace=True, p=None, dtype=int, requires_grad=False)
        random random_or_nothing random_bool oneof constant nothing
        random_dtype(seq_names) random_device() cpu_device() gpu_device()
        all_placement() all_cpu_placement() all_cuda_placement()
        random_placement() random_cpu_placement() random_gpu_placement()
        all_sbp(placement=None, dim=1, max_dim=0, except_split=False, except_broadcast=False,
            except_partial_sum=False, valid_split_axis=None)
        random_sbp GenArgDict(arg_dict) GenArgList(arg_dict) GenCartesianProduct(sets)
        _size_1_t _size_2_t _size_3_t _size_4_t _size_6_t _size_any_t
    """,
    # These are for `pytest --pyargs autotest.conformance`, and have nothing to import.
    "autotest.conformance": "",
    "autotest.conformance.test_calls": "",
    "autotest.conformance.test_scripts": "",
    "autotest.conformance.test_tensors": "",
}
AUTOTEST_OPTIONS = {
    "n": 50,
    "auto_backward": "auto",
    "rtol": None,
    "atol": None,
    "pcc": None,
    "check_dtype": True,
    "check_graph": None,
    "check_errors": False,
    "include_complex": False,
    "target": None,
    "reference": "torch",
    "min_ranks": 1,
}
GLOBALTEST_OPTIONS = {"min_ranks": 1}

GENERATOR = "to(annotation) value()"
GENERATOR_OPERATORS = "add radd sub rsub mul rmul or ror neg index float bool"
PLACEMENT = "type ranks"
DUAL_TENSOR = "reference target placement sbp to_global(placement=None, sbp=None)"  # beyond torch.Tensor's
TARGET = """
    name script version() prepare(placement) place(piece, stride, requires_grad) read(tensor)
    copy(tensor, local=None) redistribute(tensor, layout) call(function, args, kwargs) allowing_constants()
    adopt(result, placement) refuses(error)
"""
TARGET_OPTIONAL = """
    shards partials empty_shards balanced stripes calls sharding_rules reset() work() end_case() seed(seed)
    on_one_rank(function)
    requires_grad(tensor) gradient(tensor) on_gradient(tensor, report)
"""

ENTRY_POINTS = {("console_scripts", "autotest"), ("pytest11", "autotest")}
TARGET_GROUP, TARGETS = "autotest.targets", "dtensor torch paddle oneflow"
# Each is `--autotest-NAME`, and `autotest_NAME` in an ini file.
PYTEST_OPTIONS = (
    "ranks mesh seed cases target device graph graph-cases timeout known write-known replay json html pdb"
)
MARKER = "single_rank"
SHARED_FLAGS = (
    "ops --ops-from --ranks --jobs --seed --target --device --timeout --known --write-known --replay --out"
    " --resume --import"
)
SCRIPT_FLAGS = "--import --ranks --steps --timeout --known --write-known --seed --out"
COMMANDS = {
    "watch": f"{SCRIPT_FLAGS} --record",
    "compare": f"{SCRIPT_FLAGS} --reference --reference-ranks --then --then-ranks --stop-after",
    "search": f"{SCRIPT_FLAGS} --vary --both --time --jobs --resume",
    "": "--version command",
    "sweep": f"""
        {SHARED_FLAGS} --mesh --dtype --cases --reference --rules --errors --graph --graph-cases --modules
        --shard
    """,
    "fuzz": f"{SHARED_FLAGS} --mesh --time",
    "models": f"{SHARED_FLAGS.replace('ops --ops-from', 'names')} --plan --task --dtype --cases --shard",
    "diff": "old new",
    "merge": "reports --out",
    "doctor": "--ranks --device --import --timeout",
}

REPORT_FORMAT = 1
REPORT = {  # a run adds `complete` and `devices` at the top, and the commands add more
    "top": "format seed world_size target versions tests",
    "test": """
        id outcome cases layouts findings unchecked_because skipped_because shapes_only calls models compiled
        not_compiled_because reference with_numpy without_numpy backward backward_unchecked_because
        backward_calls without_gradient never_compared left_out stopped_because strategies split_cases
        compared failed_because run
    """,
    "cases": "checked rejected unsupported",
    "layouts": "even uneven empty partial broadcast striped",
    "finding": """
        kind op ranks known message inputs repro replay call layout_class seen_in reproduces no_repro_because
        reason backend picture in_backward of_model cause input_names repro_ranks step factor settings command
    """,
    "input": "shape dtype sbp placement",
    "kinds": "value shape dtype replica gradient random accepted optimizer data error desync hang crash",
    "calls": "right with_gradient unsupported loud silent",
}
KNOWN_FORMAT = 1
KNOWN_REQUIRED = "op kind layout reason"
KNOWN_OPTIONAL = "target versions message backend test error dtype cause intermittent"


def members(text):
    """The names in a piece of the specification, each with its parameters or None."""
    found, word = {}, ""
    for part in text.split():
        word = f"{word} {part}".strip()
        if word.count("(") == word.count(")"):
            name, bracket, rest = word.partition("(")
            found[name], word = bracket + rest or None, ""
    return found


def parameters(function):
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(bare)).replace("<class '", "").replace("'>", "")


def public(names):
    return {name for name in names if not name.startswith("_")}


def assert_has(owner, names, text):
    due = members(text)
    assert set(names) == set(due)
    called = {name: each for name, each in due.items() if each}
    assert {name: parameters(getattr(owner, name)) for name in called} == called


def test_modules():
    root = Path(autotest.__file__).parent
    paths = [path.relative_to(root.parent).with_suffix("").parts for path in root.rglob("*.py")]
    names = {".".join(parts).removesuffix(".__init__") for parts in paths}
    assert {name for name in names if "._" not in name} == set(MODULES)


@pytest.mark.parametrize("name", [name for name in MODULES if ".test_" not in name])
def test_names_and_signatures(name):
    module = importlib.import_module(name)
    names = getattr(module, "__all__", [])
    assert_has(module, names, MODULES[name])
    assert all(hasattr(module, each) for each in names)


def test_dir_has_no_strays():
    assert set(dir(autotest)) == {*autotest.__all__, "__version__"}


def test_the_package_and_the_plugin_import_no_torch():
    code = "import sys, autotest._plugin.hooks, autotest._cli.main; dir(autotest); print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"torch", "numpy"} & set(run.stdout.split())


@pytest.mark.parametrize(
    ("name", "options"), [("autotest", AUTOTEST_OPTIONS), ("globaltest", GLOBALTEST_OPTIONS)]
)
def test_the_decorators_options(name, options):
    decorator, fields = getattr(autotest, name), dataclasses.fields(Options)
    assert {each.name: each.default for each in fields if INTERNAL not in each.metadata} == AUTOTEST_OPTIONS
    decorator(**options)
    for other in (each for each in fields if each.name not in options):
        with pytest.raises(TypeError, match=other.name):
            decorator(**{other.name: other.default})


def test_attributes():
    generator, placement = autotest.random(), autotest.Placement("cpu", [0, 1])
    assert_has(generator, public(dir(generator)), GENERATOR)
    assert all(f"__{name}__" in vars(type(generator)) for name in GENERATOR_OPERATORS.split())
    assert_has(placement, public(dir(placement)), PLACEMENT)
    assert_has(DualTensor, public(dir(DualTensor)) - set(dir(torch.Tensor)), DUAL_TENSOR)


def test_the_target_protocol():
    target = autotest.Target
    assert_has(target, public([*dir(target), *target.__annotations__]), TARGET + TARGET_OPTIONAL)
    assert set(dir(with_defaults(SimpleNamespace()))) >= set(members(TARGET_OPTIONAL))


def test_entry_points_and_targets():
    assert {(each.group, each.name) for each in distribution("tensor-autotest").entry_points} == ENTRY_POINTS
    assert {registered_target(name).group for name in TARGETS.split()} == {TARGET_GROUP}
    with pytest.raises(ValueError, match=f"choose from {', '.join(TARGETS.split())}"):
        registered_target("none")


def test_pytests_options_and_marker(pytestconfig):
    parser = mock.Mock()
    hooks.pytest_addoption(parser)
    flags = {call.args[0] for call in parser.getgroup().addoption.call_args_list}
    assert flags == {f"--autotest-{name}" for name in PYTEST_OPTIONS.split()}
    settings = {call.args[0] for call in parser.addini.call_args_list}
    assert settings == {f"autotest_{name}" for name in PYTEST_OPTIONS.replace("-", "_").split()}
    assert any(line.startswith(f"{MARKER}:") for line in pytestconfig.getini("markers"))


def test_commands():
    found = {
        name: {(each.option_strings or [each.dest])[-1] for each in parser._actions} - {"--help"}
        for name, parser in _parsers().items()
    }
    assert found == {name: set(flags.split()) for name, flags in COMMANDS.items()}


def test_the_report(tmp_path):
    found = Finding("value", "torch.add", [0], "wrong", [Input([2], "float32", ["B"], [0, 1], ["broadcast"])])
    JsonReport(tmp_path / "report.json", 0, 2, "dtensor").add(
        "test", Conclusion("failed"), Tally(findings=[found])
    )
    top = json.loads((tmp_path / "report.json").read_text())
    [test] = top["tests"]
    [finding] = test["findings"]
    parts = {"top": top, "test": test, "cases": test["cases"], "layouts": test["layouts"], "finding": finding}
    parts |= {"input": finding["inputs"][0], "kinds": KINDS, "calls": CALL_KEYS}
    assert {name: set(each) for name, each in parts.items()} == {
        name: set(text.split()) for name, text in REPORT.items()
    }
    assert top["format"] == REPORT_FORMAT


def test_the_known_findings_file():
    assert known.FORMAT == KNOWN_FORMAT
    assert set(known._REQUIRED) == set(KNOWN_REQUIRED.split())
    assert set(known._OPTIONAL) == set(KNOWN_OPTIONAL.split())


def test_the_manual_names_the_interface():
    manual = " ".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "architecture.md")
    lists = [MODULES["autotest"], MODULES["autotest.sbp"], TARGET, TARGET_OPTIONAL, MARKER]
    lists += [*AUTOTEST_OPTIONS, *REPORT.values(), KNOWN_REQUIRED, KNOWN_OPTIONAL]
    due = {name for text in lists for name in members(text)}
    due |= {f"--autotest-{name}" for name in PYTEST_OPTIONS.split()}
    due |= {flag for command, flags in COMMANDS.items() if command for flag in re.findall(r"--\S+", flags)}
    assert not due - set(re.findall(r"[\w-]+", manual))
