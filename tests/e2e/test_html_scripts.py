"""The pages of `watch`, `compare` and `search`, in a real browser."""

import pytest
from browser import ENTER
from reports import report
from script_reports import curves, found, run_report, search_report, tensors

HOSTILE = "</script><img src=x.png> $data"
WRONG = {(2, "gradient", 300), (2, "gradient", 350), (3, "output", 0)}
COMPARED = run_report(
    "compare",
    found("gradient", "model.layers.350.weight", 2, factor=2.0),
    steps=3,
    reference="python train.py --accum 1",
    forced=["dropout is off on both sides"],
    tensors=tensors(3, 400, WRONG),
)
WATCHED = run_report(
    "watch",
    found("replica", "head.weight", 4),
    found("crash", message=f"Traceback:\n  {HOSTILE}"),
    undecided=[HOSTILE],
)


def test_a_watched_run_has_curves_with_the_finding_marked(page):
    page.open(WATCHED)
    assert page.texts("#verdict") == ["Failed: replica finding in head.weight, step 4"]
    assert page.texts("#curves figcaption :is(b, li)") == [
        *("Loss by step", "rank 0", "rank 1"),
        *("Gradient norm by step", "ranks 0, 1"),
    ]
    mark, tick = page.one("line.finding"), page.browser.find_element("xpath", "//*[@y='100%' and .='4']")
    assert mark.get_attribute("x1") == tick.get_attribute("x")
    assert not any(page.one(part).is_displayed() for part in ("#grid", "#filters", "#tensors"))
    page.unfold()
    assert page.texts(".group > summary") == ["✕ replicahead.weightstep 4", "▲ crash"]
    assert page.texts(".message")[1] == f"Traceback:\n  {HOSTILE}"
    assert page.texts(".notes li") == [HOSTILE, "ranks 0 and 1 are replicas"]
    page.one("#curves .frame").click()
    assert page.texts(".readout")[0].startswith(("step 5 · rank 0: 2.36", "step 6 · rank 0: 2.30"))


def test_a_curve_breaks_where_it_is_not_finite(page):
    own = curves(5)
    own["loss"] = {0: [(1, 1.0), (2, 1.0), (3, None), (4, 1.0), (5, 1.0)]}
    own["gradient_norm"] = {0: [(1, float("nan")), (2, 0.0999999), (3, 0.1)]}
    page.open(run_report("watch", steps=5, curves=own))
    assert page.one("path.curve").get_attribute("d").count("M") == 2
    assert page.texts("li:has(.not-finite)") == ["not finite, first in step 3", "not finite, first in step 1"]
    assert page.texts("#curves figure + figure [text-anchor=end]") == [
        "0.0996",
        "0.0998",
        "0.1",
        "0.1002",
        "0.1004",
    ]
    assert page.texts("#verdict") == ["Passed: no finding in 5 steps."]


def test_a_run_without_a_verdict_does_not_look_passed(page):
    page.open(run_report("compare", steps=0, obstacle="the runs cannot be lined up"))
    assert page.texts("#verdict") == ["No verdict: the runs cannot be lined up"]
    for content in (run_report("watch"), report(command="watch"), report(command="search")):
        page.open(content | {"complete": False})
        assert page.one("#incomplete").is_displayed() and not page.texts("#verdict.right, #summary .right")


def test_a_comparison_opens_at_the_first_divergence(page):
    page.open(COMPARED)
    assert page.texts("#step :checked") == ["2: 2 wrong, 1,598 right"]
    assert page.texts("#forced li") == ["dropout is off on both sides"]
    assert page.texts("[aria-current]:has(+ .note .badge) th") == ["model.layers.350.weight"]
    assert page.one("#tensor-plots figure + figure path.is-wrong").get_attribute("d").count("M") == 2
    page.click("Show its step's tensors")
    assert page.is_in_view("[aria-current] + .note div")
    page.one(".gap button").send_keys(ENTER)
    assert len(page.texts("#tensor-table tbody th")) == 600


def test_the_address_keeps_the_step_and_the_search_of_tensors(page):
    page.open(COMPARED)
    page.one("#step option[value='3']").click()
    page.search("wrong", "#tensor")
    page.expect("#tensor-table tbody th", ["model.layers.0.weight"])
    page.visit(page.browser.current_url)
    assert page.texts("#tensor-count") == ["1 of 1,600 in step 3"]


def test_a_search_has_a_matrix_of_settings_against_settings(page):
    page.open(search_report(HOSTILE))
    names = page.texts("#matrix tbody th")

    def cell(row, column):
        return page.one(
            f"#matrix tbody tr:nth-child({names.index(row) + 1}) td:nth-of-type({names.index(column) + 1})"
        )

    pairs = {
        ("ranks=2", "ACCUM=4"): ("failed", "◆ ✕4"),
        ("ranks=2", "TP=1"): ("mixed", "✕2 ✓4"),
        ("ranks=1", "TP=1"): ("right", "✓6"),
        ("ranks=1", "TP=2"): ("unsupported", "⊘4"),
        ("TP=2", "ACCUM=2"): ("unrun", "·"),
        ("TP=1", "TP=2"): ("void", ""),
    }
    assert {
        pair: (cell(*pair).get_attribute("class").split()[0], cell(*pair).text) for pair in pairs
    } == pairs
    assert page.texts(".group .tag") == ["ranks=2", "ACCUM=4", "step 1"]
    assert page.texts(".command pre") == [HOSTILE]
    assert not page.one("#layout").is_displayed()
    cell("TP=2", "ACCUM=4").click()  # whose combinations only show the finding again
    page.expect("#all .why", ["it shows the gradient finding again"] * 2 + ["TP must divide the ranks"] * 2)
    assert page.texts(".group code:not([hidden])") == ["model.norm.weight"]
    page.search("ranks=2 TP=2 SMOOTHING=0.1")
    page.expect("#all tbody td:nth-child(3)", ["4", "1"])


def test_a_combination_that_was_not_compared_does_not_look_refused(page):
    content = search_report()
    content["tests"][0] |= {"outcome": "skipped", "skipped_because": "its reference fails"}
    content["tests"][0]["run"]["ranks"] = 0
    page.open(content)
    assert "19 of 24combinations tried" in page.texts("#summary div")
    assert {"? 1combination not compared", "⊘ 4combinations refused"} <= set(page.texts("#summary div"))


@pytest.mark.parametrize("content", [COMPARED, search_report()], ids=["compare", "search"])
def test_the_page_fits_a_phone(page, content):
    with page.sized(400):
        page.open(content)
        assert not page.is_too_wide
