"""The HTML report, in a real browser."""

import json

from browser import DOWN, ENTER, RIGHT, TAB
from harness import run_pytest
from reports import RELEASED, entry, finding, report

HOSTILE = "</script><!-- <script> <img src=x.png onerror=\"document.title='taken'\"> &lt; $data \u2028 é"
MIXED = report(
    entry("abs", finding("torch.abs", "error", "empty"), op="torch.abs", empty={"loud": 1}),
    entry("add", finding(), finding(kind="shape", layout="partial"), even={"silent": 1}, uneven={"right": 3}),
    entry("cos", op="torch.cos", even={"unsupported": 2}),
)


def test_it_lists_the_ops_for_which_torch_stood_in(page):
    fields = {"reference": "numpy", "with_numpy": {"torch.max": 4}}
    page.open(report(entry() | fields | {"without_numpy": {"torch.max": {"it has no counterpart": 2}}}))
    page.expect(
        "#references tbody :is(th, td)", ["torch.max", "4", "2 \N{MULTIPLICATION SIGN} it has no counterpart"]
    )
    assert "NumPy" in page.texts("#facts dd")


def test_it_counts_the_compiled_cases(page):
    never = {"compiled": {"inductor": 0}, "not_compiled_because": {"no single graph": 2}}
    page.open(report(*[entry() | {"compiled": {"eager": 3}}] * 2, entry("sub") | never))
    assert page.texts("#summary div")[-2:] == ["6cases compiled with eager", "0cases compiled with inductor"]
    page.unfold()
    why = "not compiled: 2 \N{MULTIPLICATION SIGN} no single graph"
    page.expect("#all tbody tr:last-child td", ["passed", "5", "0", "0", "0 with inductor", "0", why])


def test_it_shows_a_models_error_layer_by_layer(page):
    row = {"what": "output", "step": 1, "layout": "tp: B", "note": "", "allowed": 1e-6}
    rows = [
        row | {"name": "<b>up", "status": "right", "error": 0.0},
        row | {"name": "down", "status": "wrong", "error": "inf"},
        row | {"name": "rope", "status": "not compared", "error": None, "allowed": None},
    ]
    page.open(report(entry() | {"models": [{"model": "Net", "mesh": {"tp": 2}, "layers": rows}]}))
    page.expect("#models tbody th", ["<b>up", "down", "rope"])
    page.expect("#models td.silent", ["wrong"])


def test_a_models_pass_says_what_was_split(page):
    counts = {"trainable_elements": 1200, "compared_elements": 1200, "elements": 1200, "split_elements": 60}
    row = {
        "name": "up",
        "what": "output",
        "step": 1,
        "layout": "",
        "note": "",
        "status": "right",
        "error": None,
    }
    model = {"model": "Net", "mesh": {"tp": 2}, "layers": [row], "passed": True, "batch_axes": []}
    page.open(report(entry() | {"models": [model | counts | {"parameters": 37, "split_parameters": 2}]}))
    assert "2 of 37 parameters were split (5% of the elements)" in page.texts("#models .about")[0]


def test_matrix_search_and_filters(page):
    page.open(MIXED)
    assert page.texts("#matrix tbody th") == ["torch.add", "torch.abs", "torch.cos"]
    assert page.texts("#matrix tbody tr:first-child td") == ["✕1", "✓3", "·", "✕", "·"]
    assert page.texts(".group .badge") == ["✕ value", "✕ shape", "▲ error"]
    assert not page.one("#incomplete").is_displayed()
    page.one("#search").send_keys("ABS")
    page.expect("#matrix tbody th", ["torch.abs"])
    page.expect(".group .badge", ["▲ error"])
    page.one("[type=reset]").click()
    page.one("option[value=unsupported]").click()
    page.expect("#matrix tbody th", ["torch.cos"])
    page.one("[type=reset]").click()
    page.one("option[value=partial]").click()
    page.expect(".group .badge", ["✕ shape"])


def test_forward_and_backward_are_shown_apart(page):
    declined = entry("hardswish", op="hardswish", even={"right": 4}) | {
        "backward": {"checked": 0, "unsupported": 4},
        "backward_calls": {"hardswish": {"even": {"unsupported": 4}}},
        "backward_unchecked_because": {"the target declined it": 4},
        "without_gradient": ["hardswish"],
    }
    wrong = entry("add", finding(kind="gradient", in_backward=True), even={"right": 1, "silent": 2}) | {
        "backward": {"checked": 3},
        "backward_calls": {"torch.add": {"even": {"right": 1, "silent": 2}}},
    }
    page.open(report(declined, wrong))
    assert page.texts("#matrix tbody td:nth-child(2)") == ["✓3← ✕2 ✓1", "✓4← ⊘4"]
    tiles = page.texts("#summary div")
    assert {"✓ ← ⊘ 1op forward right, backward unsupported", "⊘ 0ops never supported"} <= set(tiles)
    assert "3cases with gradients compared, 4 unsupported" in tiles
    page.expect("#no-gradient tbody th", ["hardswish"])
    assert "the target declined it" in page.texts("#no-gradient .why")[0]
    page.one("#matrix td.right").click()
    assert "forward 4 right; backward 4 unsupported" in page.texts("#selection")[0]


def test_a_cell_shows_its_findings_by_mouse_and_by_keyboard(page):
    page.open(MIXED)
    page.one("#matrix td.silent").click()
    page.expect(".group .badge", ["✕ value"])
    page.one("#selection button").click()
    page.expect(".group .badge", ["✕ value", "✕ shape", "▲ error"])
    page.one("#exact").send_keys(TAB)
    for key in (DOWN, RIGHT, RIGHT, ENTER):
        page.browser.switch_to.active_element.send_keys(key)
    page.expect(".group .badge", ["▲ error"])


def test_text_stays_text(page, tmp_path):
    (tmp_path / "repro.py").write_text(HOSTILE, encoding="utf-8")
    text = f"{HOSTILE}\ud800"
    bad = finding(text, message=text, call=text, repro="repro.py")
    skipped = entry(text, outcome="skipped") | {"skipped_because": text}
    page.open(report(entry(text, bad), skipped, command=text, complete=False))
    page.unfold()
    for selector in (".message", "#matrix tbody th", "#skipped .why", "#facts div:last-child dd"):
        assert page.texts(selector) == [f"{HOSTILE}\ufffd"]
    assert page.texts(".script pre") == [HOSTILE]
    assert (page.browser.title, page.texts("img")) == ("autotest report", [])
    assert page.one("#incomplete").is_displayed()


def test_a_report_of_the_first_release_opens_whole(page):
    released = json.loads(RELEASED.read_text())
    page.open(released)
    page.unfold()
    findings = [each for test in released["tests"] for each in test["findings"]]
    assert {each["message"] for each in findings} <= set(page.texts(".message"))
    assert len(page.texts("figure:has(table)")) == sum(len(each["inputs"]) for each in findings)
    assert page.texts("#all tbody th") == [each["id"] for each in released["tests"]]
    assert page.one("#uncounted").is_displayed()


def test_a_full_sweep_fits_a_phone(page):
    tests = [
        entry(op, *[finding(op, layout=each) for each in ("even", "empty")], op=op, uneven={"right": 9})
        for op in (f"torch.nn.functional.op{number}" for number in range(750))
    ]
    page.browser.set_window_size(400, 800)
    page.open(report(*tests))
    overflow = page.browser.execute_script("return document.documentElement.scrollWidth - innerWidth")
    page.browser.set_window_size(1400, 1000)
    assert overflow <= 0
    assert (page.texts("#row-count"), len(page.texts(".group"))) == (["750"], 100)
    page.browser.execute_script("setInterval(() => document.querySelector('.scroller').scrollBy(0, 1e5), 20)")
    page.expect("#matrix tbody th", sorted(each["id"] for each in tests))
    page.one("#groups > button").click()
    assert (len(page.texts(".group")), len(page.texts("article"))) == (200, 1)


def test_pytest_writes_it_with_pictures_and_scripts(page, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nautotest_html = report.html\n")
    run = run_pytest(tmp_path, "counted", "-k", "large or replica or local_shape or skipped", launcher="bare")
    assert run.status == 1, run.output
    page.open()
    page.unfold()
    assert [text[-4:] for text in page.texts("td.wrong")] == ["✕nan"] * 2
    assert page.texts("td.wrong small") == ["r1"] * 2
    assert page.texts("li.wrong") == ["rank 1: ✕ holds (1, 3), due (2, 3)"]
    assert ["import torch" in each for each in page.texts(".script pre")] == [True] * 3
    assert page.texts("#skipped .why") == ["not today"]
    assert not page.one("#incomplete").is_displayed()


INTERRUPTED = """
from autotest import autotest, random_tensor

@autotest(n=1)
def test_first():
    return random_tensor(1, 2).sin()

def test_interrupt():
    raise KeyboardInterrupt
"""


def test_an_interrupted_run_says_so(page, tmp_path):
    run = run_pytest(tmp_path, INTERRUPTED, "--autotest-html=report.html")
    assert (run.status, run.report["complete"]) == (2, False)
    page.open()
    assert "torch.sin" in page.texts("#matrix tbody th")
    assert page.one("#incomplete").is_displayed()


def test_a_bad_path_is_a_usage_error(tmp_path):
    (tmp_path / "folder").mkdir()
    run = run_pytest(tmp_path, INTERRUPTED, "--autotest-html=folder", launcher="bare")
    assert run.status == 4
    assert "folder: Is a directory" in run.output
