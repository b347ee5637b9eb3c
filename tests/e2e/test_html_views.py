"""The HTML report's causes, filters and address, in a real browser."""

import pytest
from browser import DOWN, ENTER, LEFT, RIGHT, TAB
from harness import run_pytest
from reports import entry, finding, report

F = "torch.nn.functional"


def cause(key, summary):
    return {
        "id": key * 8,
        "summary": summary,
        "op": "aten.x.default",
        "strategy": "(B) -> B",
        "source": "a.py:1",
    }


def failing(op, kind="value", why=None, **fields):
    result = "loud" if kind == "error" else "silent"
    return entry(
        op,
        finding(op, kind, cause=why, **fields),
        op=op,
        **{fields.get("seen_in", ["even"])[0]: {result: 2, "right": 1}},
    )


WIDE, NARROW, LOUD = cause("a", "wide"), cause("b", "narrow"), cause("c", "loud")
BACKWARD = {"backward": {"checked": 1}, "backward_calls": {"torch.mul": {"uneven": {"silent": 1}}}}
SWEEP = report(
    failing(f"{F}.conv_transpose1d", why=NARROW),
    *(failing(f"{F}.conv{ndim}d", why=WIDE) for ndim in (1, 2)),
    *(failing(f"{F}.conv_tbc{number}", "error", LOUD) for number in range(3)),
    failing("torch.to", message="cannot convert it", known=True, layout="even+broadcast", seen_in=["uneven"]),
    entry(
        "mul",
        finding("torch.mul"),
        finding("torch.mul", "gradient", "uneven", in_backward=True),
        op="torch.mul",
        even={"silent": 2},
        uneven={"silent": 1},
    )
    | BACKWARD,
    entry("cos", op="torch.cos", even={"unsupported": 2}) | {"unchecked_because": {"torch.cos: no rule": 2}},
)


def test_a_search_gives_a_few_causes_with_the_widest_first(page):
    page.open(SWEEP)
    page.search("functional.conv")
    page.expect("#groups > * > summary b", ["wide", "narrow", "loud"])
    page.expect("#finding-count", ["6 of 9: 3 silent, 3 loud; 3 causes"])
    assert f"{F}.conv1d, {F}.conv2d" in page.texts(".cause summary")[0]
    page.search("convert")
    page.expect("#matrix tbody th", ["torch.to"])
    page.search("conv")
    page.expect("#row-count", ["6 of 9"])


def test_the_address_brings_the_view_back(page):
    page.open(SWEEP)
    page.search("conv")
    page.expect("#row-count", ["6 of 9"])
    page.one(".cause:nth-of-type(2) summary").click()
    page.expect("article .message", ["wrong"])
    parts = ("#matrix tbody th", "#groups details[open] > summary", "#selection:not([hidden])")
    for step in (lambda: None, lambda: page.one("#matrix tr:nth-child(2) td.silent").click()):
        step()
        view, address = [page.texts(each) for each in parts], page.browser.current_url
        for leave in (page.browser.refresh, lambda: (page.browser.get("data:,"), page.browser.back())):
            leave()
            for part, texts in zip(parts, view, strict=True):
                page.expect(part, texts)
        page.browser.get("data:,")
        page.browser.get(address)
        assert [page.texts(each) for each in parts] == view and page.one("#search").get_property(
            "value"
        ) == "conv"
    assert view[2]


def test_cells_count_what_the_filters_keep(page):
    page.open(SWEEP)
    page.one("option[value=gradient]").click()
    page.expect("#matrix tbody :is(th, td.silent)", ["torch.mul", "…← ✕1"])
    page.one("#matrix td.silent").click()
    page.expect(".group .badge", ["✕ gradient"])
    page.one("[type=reset]").click()
    page.one("#new").click()
    page.search("torch.to")
    page.expect("#matrix td.silent", [])


def test_silent_and_loud_findings_are_counted_apart_and_listed_as_in_the_terminal(page):
    mixed = failing("torch.conv_error", "error", WIDE)
    page.open(
        report(
            *SWEEP["tests"], mixed, failing("torch.abs", "error"), failing("torch.Z", why=cause("0", "tie"))
        )
    )
    entries = page.texts(
        "#groups > :is(h3, h4), #groups > .cause > summary b, #groups > .group > summary code"
    )
    uncaused = "No cause is known for these"
    assert entries == [
        *("Silently wrong", "wide", "tie", "narrow", uncaused, "torch.mul", "torch.mul"),
        *("Loud", "loud", uncaused, "torch.abs"),
        *("Known", uncaused, "torch.to"),
    ]
    assert page.texts(".cause:first-of-type > summary .badge") == ["✕ 2 silent", "▲ 1 loud"]
    assert page.texts("#finding-count") == ["7 silent, 5 loud; 4 causes, and 4 findings without one"]


def test_a_link_leads_to_its_finding(page):
    page.open(report(*(failing(f"torch.op{number:03}") for number in range(130))))
    page.click("Show more")
    page.click("op120", "summary")
    page.expect(".group[open] > summary code", ["torch.op000", "torch.op120"])
    typed = page.browser.current_url
    page.browser.execute_script("navigator.clipboard.writeText = async (text) => { window.copied = text; }")
    page.one(".group:nth-of-type(121) .buttons button").click()
    page.expect(".group:nth-of-type(121) .buttons button", ["Copied"])
    for address in (typed, page.browser.execute_script("return copied")):
        page.visit(address)
        assert page.is_in_view(".group:nth-of-type(121) .message")


def test_a_cell_that_the_filters_empty_does_not_look_as_if_it_had_not_run(page):
    page.open(SWEEP)
    page.search("torch.mul")
    page.one("option[value=uneven]").click()
    page.expect("#matrix tbody td", ["…", "✓1← ✕1", "·", "·", "·"])
    assert page.one("#matrix td.filtered").get_attribute("title") == "even: hidden by the filters"


def test_a_tile_shows_as_a_filter_and_the_filters_reach_the_tests(page):
    page.open(SWEEP)
    page.unfold()
    page.click("never supported", "div[@role]")
    page.expect("#filters select.active :checked", ["never supported"])
    page.expect("#all tbody th", ["cos"])
    page.one("#worst option").click()
    page.expect("#summary [aria-pressed=true]", [])
    for choice, tests in (("gradient", ["mul"]), ("uneven", ["torch.to", "mul"]), ("unsupported", ["cos"])):
        page.one("[type=reset]").click()
        page.one(f"option[value={choice}]").click()
        page.expect("#all tbody th", tests)


def test_backward_is_no_op_and_a_reason_is_given_once(page):
    backward = entry("back", op="torch.autograd.backward", even={"right": 2})
    why = {"skipped_because": "torch.cos: no rule", "unchecked_because": {"torch.cos: no rule": 2}}
    unmet = entry("unmet", outcome="failed") | {"failed_because": "no gradient was compared"}
    page.open(report(backward, entry(even={"right": 1}), entry("cos", outcome="skipped") | why, unmet))
    assert page.texts("#matrix tbody th") == ["torch.add"]
    assert page.texts("#skipped .why") == ["torch.cos: no rule"]
    assert page.texts("#failed .why") == ["no gradient was compared"]


def test_an_entry_says_why_it_is_listed(page):
    page.open(SWEEP)
    page.one("option[value=uneven]").click()
    page.expect(".group:last-child .tag", ["even+broadcast", "also seen in uneven", "known"])


def test_an_unsupported_op_shows_the_reason(page):
    page.open(SWEEP)
    page.one("#matrix td.unsupported").click()
    page.expect("#selection .why", ["torch.cos: no rule"])


def test_a_builtin_behind_a_function_has_that_functions_row(page):
    ops = "torch.atleast_1d", "_VariableFunctionsClass.atleast_1d"
    page.open(report(*(entry(op, op=op, even={"right": 2}) for op in ops)))
    assert page.texts("#matrix tbody :is(th, td.right)") == ["torch.atleast_1d", "✓4"]


@pytest.mark.parametrize(
    ("tile", "selector", "texts"),
    [
        ("loud errors only", "#matrix tbody th", [f"{F}.conv_tbc{number}" for number in range(3)]),
        ("never supported", "#matrix tbody th", ["torch.cos"]),
        ("tests failed", "#failing[open] tbody tr:last-child th", ["mul"]),
    ],
)
def test_a_tile_leads_to_its_list(page, tile, selector, texts):
    page.open(SWEEP)
    page.browser.find_element("xpath", f"//*[@id='summary']/div[contains(., '{tile}')]").send_keys(ENTER)
    page.expect(selector, texts)


def test_the_focus_stays_in_view_in_a_narrow_window(page):
    mixtures = ["even", "uneven", "empty", "partial", "broadcast"]
    cells = {"+".join(mixtures[a:b]): {"right": 100, "loud": 100} for b in range(6) for a in range(b)}
    page.browser.set_window_size(800, 600)
    page.open(report(*(entry(f"op{at}", op=f"{F}.op{at}", **cells) for at in range(40))))
    page.one("#exact").click()
    page.one("#exact").send_keys(TAB)
    is_seen = """const box = document.activeElement.getBoundingClientRect();
        return [box.left + 2, box.right - 2].every((x) =>
          document.activeElement.contains(document.elementFromPoint(x, box.top + box.height / 2)))"""
    seen = []
    for key in [RIGHT] * 15 + [DOWN] * 15 + [LEFT] * 14 + [ENTER]:
        page.press(key)
        seen.append(page.browser.execute_script(is_seen))
    page.browser.set_window_size(1400, 1000)
    assert all(seen), seen


ON_FOUR_RANKS = """
import torch as plain
from autotest import Placement, check_model, globaltest, random_tensor, sbp

@globaltest
def test_fill():
    square = Placement("cpu", [[0, 1], [2, 3]])
    random_tensor(1, 2, requires_grad=False).to_global(square, sbp.partial_sum).fill_(5)

@globaltest
def test_norm():
    x = random_tensor(1, 8, low=1, high=2, requires_grad=False).to_global(sbp=sbp.partial_max)
    plain.linalg.vector_norm(x, float("inf"))

@globaltest
def test_lost_write():
    x = random_tensor(1, 8, low=1, requires_grad=False).to_global(sbp=sbp.split(0))
    x[:2].zero_()

@globaltest
def test_model():
    def parallelize(model, mesh):
        model.weight.register_hook(lambda gradient: gradient * 2)
        return model
    check_model(plain.nn.Linear(2, 2), parallelize, plain.ones(4, 2))
"""
KNOWN = '[[finding]]\nop = "torch.fill_"\nkind = "value"\nlayout = "*"\nreason = "each term"\n'


def test_a_real_run_with_known_findings_a_model_and_four_ranks(page, tmp_path):
    (tmp_path / "known.toml").write_text(KNOWN)
    options = "--autotest-html=report.html", "--autotest-known=known.toml"
    run = run_pytest(tmp_path, ON_FOUR_RANKS, *options, ranks=4)
    assert run.status == 1, run.output
    page.open()
    page.unfold()
    titles = set(page.texts("figcaption b"))
    assert {"The result", "A tensor that shares memory with an argument", "Input x0"} <= titles
    assert {"max", "Σ", "r3"} <= set(page.texts("td small"))
    assert page.one(".values small").value_of_css_property("font-size") == "11px"
    assert "weight" not in page.texts("#matrix tbody th")
    assert "rank 0" in page.texts("article dd") and "each term" in page.texts("article dd")
    assert page.texts("#models tbody .silent") and "known" in page.texts(".tag")
    [issue] = [each for each in page.texts(".issue pre") if "the view is a copy" in each]
    assert all(
        part in issue
        for part in ("aten.slice.Tensor", "```python\n# value finding", "\ntorch 2.", "on 4 ranks")
    )
