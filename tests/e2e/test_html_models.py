"""The page for models, in a real browser. With more than eight plans, the tables are shortened."""

import pytest
from reports import entry, finding, report

from autotest._report.text.layers import shortened

NOTE = "it is one rank's term of a sum, so an all-reduce is missing"
CAUSE = {"id": "ab12cd34", "summary": "a norm's gradient is not reduced"}


def layer_name(number):
    return f"model.language_model.layers.{number}.self_attn.query_key_value_layernorm.weight"


def model_test(name, *wrong, **fields):
    """Its findings are at the layers `wrong`, of 139. Layers 5 and 6 are not compared."""
    rows = [
        {
            "name": layer_name(number),
            "what": "gradient",
            "step": 1,
            "layout": "micro-batches: P(sum), tp: S(0)",
        }
        | {"status": "right", "error": 1.5e-7, "allowed": 1e-6, "note": ""}
        for number in range(139)
    ]
    for number in (5, 6):
        rows[number] |= {"status": "not compared", "error": None, "allowed": None}
    for number in wrong:
        rows[number] |= {"status": "wrong", "error": 0.71, "note": NOTE}
    model = {"model": "Net", "mesh": {"tp": 2}, "passed": not wrong, "layers": rows, "batch_axes": []}
    model |= dict.fromkeys(("trainable_elements", "compared_elements", "elements", "split_elements"), 61760)
    model |= {"parameters": 21, "split_parameters": 16, **fields}
    findings = [finding(layer_name(number), "gradient", "none", inputs=[], cause=CAUSE) for number in wrong]
    calls = {layer_name(number): {"none": {"silent": 1}} for number in wrong}
    return entry(name, *findings) | {"calls": calls, "models": [shortened(model)]}


MODELS = report(
    *(model_test(f"{name}[{plan}]") for name in ("llama", "mistral", "phi3") for plan in ("fsdp", "tp")),
    model_test("llama[tp,mlp_bias=True]"),
    model_test("llama[tp,generate,cache=static]", compared_elements=0, layers=[]),
    model_test("glm4_moe[tp]"),
    model_test("glm4_moe[tp,use_qk_norm=True]", 60, 90),
    entry("glm4_moe[ep]", finding("Net", "crash", "none", inputs=[])),
    entry("emu3[tp]", outcome="skipped") | {"skipped_because": "the plain model does not load"},
    command="models",
)


def test_the_matrix_has_architectures_by_plan_and_task_with_the_passes(page):
    page.open(MODELS)
    assert page.texts("#matrix thead th")[1:] == ["tp\ntrain", "tp\ngenerate", "ep\ntrain", "fsdp\ntrain"]
    assert page.texts("#matrix tbody th") == ["glm4_moe", "llama", "mistral", "phi3", "emu3"]
    assert page.texts("#matrix tr:nth-child(-n + 2) td") == ["✕1 ✓1", "·", "▲1", "·", "✓2", "✓1", "·", "✓1"]
    assert page.texts("#summary div") == [
        *("✕ 1test silently wrong", "▲ 1test with a loud error", "✓ 9tests passed", "⊘ 1test not checked"),
        *("3new findings, 0 known", "9tests with a model's gradients compared"),
    ]
    assert not page.one("#layout").is_displayed() and not page.one("#exact").is_displayed()
    page.one("#matrix td.silent").click()
    page.expect("#selection li button", ["glm4_moe[tp,use_qk_norm=True]", "glm4_moe[tp]"])
    assert page.texts(".model b") == page.texts("#selection li button")
    page.one("option[value=crash]").click()
    page.expect("#matrix tbody td", ["…", "·", "▲1", "·"])
    assert page.texts(".model b") == ["glm4_moe[ep]"]


def test_a_model_that_passed_shows_its_options_and_what_was_compared(page):
    page.open(MODELS)
    assert page.texts(".model:last-child .about") == ["the plain model does not load"]
    page.search("llama")
    options = ["fsdp", "tp", "tp,mlp_bias=True", "tp,generate,cache=static"]
    page.expect(".model b", [f"llama[{option}]" for option in options])
    about = page.texts(".about")[0]
    assert "137 tensors compared: 137 right; 2 not compared" in about
    assert "the gradients of all 61,760 trainable elements were compared" in about
    page.one(".model summary").click()
    page.expect(".gap", [f"{rows} right rows are left out of the report" for rows in (5, 132)])


@pytest.mark.parametrize("width", [800, 1366, 1920])
def test_a_table_of_layers_opens_at_the_first_wrong_row_with_nothing_over_it(page, width):
    with page.sized(width):
        page.open(MODELS)
        page.one(".cause summary").click()
        page.expect(".group[open] .buttons button", ["Copy link", "Show its layers"])
        page.click("Show its layers")
        assert page.texts(".tensors tr:has(+ .note .badge) th") == [layer_name(60)]
        assert page.is_in_view("[aria-current] + .note div") and not page.is_too_wide
        assert page.one(".tensors").size["width"] > 0.9 * page.one("main").size["width"]
        lines = """return [...document.querySelectorAll(".tensors tr:not(.note, .gap) > *")].map((cell) => {
            const range = document.createRange();
            range.selectNode(cell.firstChild ?? cell);
            return range.getClientRects().length;
        })"""
        assert max(page.browser.execute_script(lines)) == 1


def test_a_cause_names_the_plan_and_the_task_but_no_option(page):
    names = "a[tp,bias=True]", "b[tp,generate]", "b[tp,generate,bias=True]"
    page.open(report(*(model_test(name, 9) for name in names), command="models"))
    assert page.texts(".cause > summary code:last-child") == ["a[tp], b[tp,generate]"]


def test_the_first_divergence_of_a_generation_is_in_the_cache_that_the_layer_wrote(page):
    test = model_test("llama[tp,generate]", 9, 20)
    cache = next(row for row in test["models"][0]["layers"] if row["row"] == 20)
    cache |= {"name": "Net", "what": "keys", "decoding_step": 2, "written_by": layer_name(9)}
    page.open(report(test, command="models"))
    assert page.texts("tr:has(+ .note .badge) > *")[:3] == ["Net", "keys", "decoding 2"]


def test_a_users_own_tests_have_a_matrix_of_models_by_mesh(page):
    page.open(report(model_test("test_a.py::test_tp"), model_test("test_a.py::test_dp", 9, mesh={"dp": 2})))
    assert page.texts("#matrix :is(th, td)") == ["architecture", "tp=2", "dp=2", "Net", "✓1", "✕1"]
