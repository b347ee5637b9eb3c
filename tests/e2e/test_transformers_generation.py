"""`autotest models --task generate` passes right plans, and names the layer and step of planted faults."""

import json
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import CASES, run_command, run_scripts

pytestmark = pytest.mark.skipif(version("transformers") != "5.27.1", reason="the faults fit into 5.27.1")

ATTENTION = "model.layers.1.self_attn"
FAULTS = {
    "stale": ("value", ATTENTION, r"^in decoding step 2, .* written to .*layers\[1\]\.values"),
    "shifted": ("value", ATTENTION, r"^in decoding step 2, .* written to .*layers\[1\]\.keys"),
    "all heads": (
        "desync",
        "model.layers.0.self_attn",
        "in the prefill\n.*static cache and a prefill in chunks",
    ),
    "positions": ("replica", "model.rotary_emb", "^in decoding step 1, "),
    "shared stale": ("value", f"{ATTENTION}.o_proj", "^in decoding step 2, the logits of row 0 differ"),
    "shared positions": ("value", "model.rotary_emb", "^in decoding step 1, the logits of row 1 differ"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    shutil.copy(CASES / "planted_caches.py", folder)
    for fault in FAULTS:
        (folder / f"{fault}.json").write_text(json.dumps({"model_type": "llama", "fault": fault}))
    names = "llama", "mistral", "mixtral", *(f"{fault}.json" for fault in FAULTS)
    options = "--plan=tp", "--task=generate", "--cases=1", "--import=planted_caches"
    return run_command(folder, "models", *names, *options)


def finding_of(run, fault):
    return run.finding(f"llama[tp,generate,config={fault}.json]")


@pytest.mark.parametrize("name", ["llama", "mistral", "mixtral"])
def test_a_right_plan_passes_with_every_cache_and_prompt(run, name):
    test = run.test(f"{name}[tp,generate]")
    [model] = test["models"]
    assert (test["outcome"], test["left_out"], model["steps"], model["decoding_steps"]) == (
        "passed",
        {},
        4,
        3,
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_at_its_layer_and_step(run, fault):
    kind, op, pattern = FAULTS[fault]
    finding = finding_of(run, fault)
    assert (finding["kind"], finding["op"]) == (kind, op)
    assert re.search(pattern, finding["message"], re.DOTALL), finding["message"]


def test_findings_are_grouped_by_cause(run):
    causes = {fault: (finding_of(run, fault)["cause"] or {}).get("summary") for fault in FAULTS}
    assert causes["stale"] == causes["shifted"] and causes["stale"].startswith("the cache of a module")
    assert "the dynamic cache changes the result" in causes["shared stale"]
    assert "padding on the left changes the result" in causes["shared positions"]


def test_a_script_fails_on_its_fault_and_passes_without_it(run):
    scripts = [Path(finding_of(run, fault)["repro"]) for fault in ("stale", "shared positions")]
    for script in list(scripts):
        scripts.append(script.with_stem(f"mended_{script.stem}"))
        scripts[-1].write_text(script.read_text().replace("'fault':", "'mended':"))
        assert "autotest" not in re.findall(r"^(?:import|from) (\w+)", script.read_text(), re.MULTILINE)
    stale, positions, *mended = run_scripts(scripts)
    assert "logits in decoding step 2" in stale and "row 1 has a relative error" in positions
    assert mended == [None, None]
