import msgspec
import pytest

from loadtest.engine.model import Profile
from loadtest.report import table
from loadtest.report.model import Report, Run
from loadtest.report.output import Threshold
from loadtest.report.page import render_page
from loadtest.report.scoring import Record
from loadtest.workloads.model import Workload
from loadtest.workloads.synthetic import BUILT_IN
from tests.support.browser import browser_page

# Colours as red, green and blue from 0 to 255, whatever notation the style sheet uses.
RGB = """(elements, property) => elements.map(element => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.fillStyle = getComputedStyle(element)[property];
    context.fillRect(0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data].slice(0, 3);
})"""
PIXELS_HIGH = """texts => texts.map(
    text => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a
)"""


def run(good=0, failed=0, name="a", load=1, seed=1, **fields):
    records = [Record(0, 1, 100, 1.5, 1.6, 2)] * good + [Record(0, 1, 100, ended_s=1, error="refused")] * failed
    made = Run.of(name, "measured", load, seed, Workload(users=[], scored_from_s=0, until_s=10), records, Profile())
    return msgspec.structs.replace(made, **fields)


def report_of(*runs):
    return Report.of(BUILT_IN["unique"], "setup", list(runs))


def cells(report):
    return [{column.figure: column.cell(row) for column in table.columns(report)} for row in report.rows]


def test_an_empty_run_is_unknown_and_neither_lowers_a_mean_nor_meets_a_threshold():
    assert cells(report_of(run(good=5), run(seed=2)))[0]["good_fraction"] == "100%"
    report = report_of(run(good=5), run(load=2))
    assert set(cells(report)[1].values()) == {"-"}
    assert report.capacity == {}
    assert Threshold.parse("error_fraction<1%").misses(report) == ["a at 2 missed error_fraction<0.01: it is unknown"]


def test_a_seed_in_which_nothing_was_answered_leaves_the_mean_latency_unknown():
    [row] = report_of(run(good=5), run(failed=5, seed=2)).rows
    assert (row.mean("p99_ttft_s"), row.mean("good_fraction")) == (None, 0.5)


def test_repeated_runs_are_not_averaged_and_the_worse_one_sets_capacity():
    report = report_of(run(good=10), run(good=10, load=2), run(good=8, failed=2, load=2, repeat=2))
    assert [(row.label, row.mean("good_fraction")) for row in report.rows] == [("a", 1), ("a", 1), ("a, run 2", 0.8)]
    assert report.capacity["a"].load == pytest.approx(1.5)


def test_rows_that_were_sampled_differently_say_how():
    assert table.subtitle(report_of(run(good=1), run(good=1, seed=2))).endswith("seeds 1, 2, scored from 0 to 10 s.")
    report = report_of(run(good=1), run(good=1, load=2, seed=7))
    assert "seed" not in table.subtitle(report).lower()
    assert table.notes(report)[1] == "a at 2: seed 7, scored from 0 to 10 s"


def test_one_failure_in_many_is_not_rounded_away():
    [shown] = cells(report_of(run(good=9999, failed=1)))
    assert (shown["good_fraction"], shown["error_fraction"]) == (">99%", "<0.1%")


def test_a_closed_loop_that_was_stuck_for_half_of_its_time_is_warned_of_although_nearly_all_was_good():
    def warnings(last):
        workload = BUILT_IN["chat"].workload(1, seconds=100).limited(scored_from_s=0)
        records = [*(Record(0, at_s, 100, at_s + 0.5, at_s + 1, 20) for at_s in range(50)), last]
        return Run.of("a", "measured", 1, 1, workload, records, Profile()).warnings

    assert warnings(Record(0, 50, 100, ended_s=51, error="refused")) == []
    [warning] = warnings(Record(0, 50, 100, ended_s=650, error="no end within 600 s"))
    assert "users spent 50% of the scored time" in warning


def contrast(one, other):
    """By WCAG's formula, with a plain gamma."""
    darker, lighter = sorted(
        sum(weight * (part / 255) ** 2.2 for weight, part in zip((0.2126, 0.7152, 0.0722), color, strict=True))
        for color in (one, other)
    )
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("loads", [(1,), (1, 2)], ids=["bars", "lines"])
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_fourteen_policies_can_be_read_and_told_apart_on_a_phone(scheme, loads):
    report = report_of(*(run(good=1 + n, name=f"policy-{n}", load=load) for n in range(14) for load in loads))
    with browser_page(viewport={"width": 390, "height": 844}, color_scheme=scheme) as page:
        page.set_content(render_page(report))
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        texts = page.locator("svg text:visible")
        assert min(texts.evaluate_all(PIXELS_HIGH)) >= 11

        [background] = page.locator("body").evaluate_all(RGB, "backgroundColor")
        assert (max(background) < 64) == (scheme == "dark")
        assert min(contrast(color, background) for color in texts.evaluate_all(RGB, "fill")) > 4.5

        keys = page.locator(".legend").first.locator("path").evaluate_all(RGB, "stroke")
        assert len(set(map(tuple, keys))) == 14
        assert min(contrast(color, background) for color in keys) > 2.5
        drawn = page.locator("svg[role=img]").first.locator("path")
        plotted = drawn.evaluate_all(RGB, "stroke" if len(loads) > 1 else "fill")
        assert all(color in plotted for color in keys)
