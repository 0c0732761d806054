"""Finding one's way in the report: filters, the view by line, links and scrolling."""

from dataclasses import replace

import pytest

from gradharness.core.results import ErrorMap, Finding, RelatedLine
from gradharness.report.summary import render_summary
from tests.report.samples import BLAMED_LINE, case_info, result, run
from tests.report.test_page import BASELINE, RUN, cell, opened, shown

READ = Finding("host_read", "forward", "item() reads", "lib/check.py", 7, "if x.item():")
COPY = Finding("transfer", "forward", "copied", "lib/kernel.py", 3, "tensor(k)", accepted="old")
NARROW = {"viewport": {"width": 900, "height": 500}}


def call(test, *findings, outcome="failed"):
    name = f"tests/test_a.py::{test}"
    failing = [found.check for found in findings]
    made = result(name, outcome=outcome, failing=failing, findings=list(findings))
    return replace(made, id=name, kind="drop-in", rerun=f"pytest {name} --grad-adopt")


def adopted(*results):
    cases = {r.case: case_info(r.case, file="tests/test_a.py") for r in results}
    return run(*results, cases=cases)


ADOPTED = adopted(
    call("one", replace(READ, related=RelatedLine("called from", "tests/test_a.py", BLAMED_LINE))),
    call("two", COPY, READ),
    *(call(f"old{number}", COPY, outcome="known") for number in range(4)),
    call("fine", outcome="passed"),
)
LONG = run(*(result(f"case{i:02}", outcome="failed" if i == 59 else "passed") for i in range(60)))


def lines(page):
    return [" ".join(text.split()) for text in page.locator("#lines summary").all_inner_texts()]


def listed(page):
    return page.locator("#overview .result:visible a").all_inner_texts()


def test_findings_read_as_a_list_of_lines_with_the_new_ones_first(visit):
    page = visit(ADOPTED)
    page.get_by_role("radio", name="By line").check()
    assert page.locator("#matrix").is_hidden()
    assert lines(page) == [
        "2 tests lib/check.py:7 ✕ host_read if x.item():",
        "5 tests lib/kernel.py:3 ▲ transfer tensor(k)",
    ]
    page.locator("[name=q]").fill("old")
    page.reload()
    page.locator("#lines summary").click()
    assert lines(page) == ["4 tests lib/kernel.py:3 ▲ transfer tensor(k)"]
    page.locator("#lines a").first.click()
    assert opened(page) == ["tests/test_a.py::old0"]
    assert len(lines(visit(ADOPTED, fragment="#view=lines&failing=1"))) == 1
    assert "| 2 | `lib/check.py:7` | `host_read` |" in render_summary(ADOPTED, None)


def test_a_call_opens_with_both_lines_and_its_new_findings_first(visit):
    page = visit(ADOPTED, fragment="#result=tests/test_a.py::one@sim")
    marked = page.locator("#detail article mark").all_inner_texts()
    assert [text.strip() for text in marked] == ["if x.item():", "return x[0] * x"]
    assert "allow:" not in page.locator("#detail").inner_text()
    page.keyboard.press("j")
    new, old = page.locator("#detail article h3").all_inner_texts()
    assert (new.startswith("host_read"), old.endswith("accepted: old")) == (True, True)


def test_a_new_finding_beside_a_known_one_is_a_regression(visit):
    before, after = (
        call("t", *f, outcome="known") for f in ([COPY], [COPY, replace(COPY, text="2")])
    )
    page = visit(adopted(after), adopted(before))
    page.locator("#overview section", has_text="Regressed").locator("a").click()
    assert [h.endswith("new") for h in page.locator("article h3").all_inner_texts()] == [
        False,
        True,
    ]
    assert "git bisect run pytest tests/test_a.py::t" in page.locator("#detail").inner_text()


def test_backend_and_outcome_filter_the_same_result_in_the_matrix_and_the_list(visit):
    mixed = run(
        *(result(name, "jax", "known") for name in "abcd"),
        result("a", "torch", "failed"),
        result("e", "jax"),
        result("e", "torch", "known"),
    )
    page = visit(mixed)
    assert listed(page) == ["a[torch]"]  # A long list of known failures starts folded.
    page.locator("[name=backend]").select_option("jax")
    page.locator("[name=outcome]").select_option("known")
    assert (shown(page), listed(page)) == ([*"abcd"], [f"{name}[jax]" for name in "abcd"])
    assert shown(visit(mixed, fragment="#q=jax+known")) == [*"abcd"]


@pytest.mark.parametrize(
    ("fragment", "cases"),
    [
        (f"#q=wrong.yaml:{BLAMED_LINE}", ["wrong"]),
        ("#q=regressed", ["wrong"]),
        ("#failing=0", ["good", "undecided", "wrong", "old"]),
    ],
)
def test_what_people_type(visit, fragment, cases):
    assert shown(visit(RUN, BASELINE, fragment)) == cases


def test_a_link_to_a_result_of_another_run_says_so_and_opens_the_nearest(visit):
    page = visit(RUN, fragment="#result=wrong[torch]@cuda")
    assert opened(page) == ["wrong[torch]"]
    assert "no result wrong[torch]@cuda" in page.get_by_role("alert").inner_text()
    page = visit(RUN, fragment="#result=chunk[torch]@cuda")
    assert "no result chunk[torch]@cuda" in page.get_by_role("alert").inner_text()


@pytest.mark.parametrize(
    ("rerun", "target"),
    [
        ("gradharness run 'my dir/w.yaml::wrong[torch]'", "'my dir/w.yaml::wrong'"),
        ("pytest /far/away --grad-case=wrong", "/far/away::wrong"),
        ("gradharness run --grad-case=wrong", "wrong"),
    ],
)
def test_the_bisect_command_names_the_cases_file(visit, rerun, target):
    after = run(result("wrong", outcome="failed", rerun=rerun))
    page = visit(after, run(result("wrong")), "#result=wrong[torch]@sim")
    assert f"gradharness bisect {target} --grad" in page.locator("#detail").inner_text()


def test_the_headings_stay_on_a_narrow_screen(visit):
    page = visit(LONG, **NARROW)
    cell(page, "case59[torch]@sim").scroll_into_view_if_needed()
    assert page.locator("#matrix thead").bounding_box()["y"] == 0


@pytest.mark.parametrize("options", [{}, NARROW])
def test_closing_a_result_returns_to_the_link_that_opened_it(visit, options):
    long_case = case_info("case59", text="a: b\n" * 200)
    page = visit(replace(LONG, cases=LONG.cases | {"case59": long_case}), **options)
    page.locator("#overview .result a").click()
    page.get_by_role("button", name="Source").click()
    assert page.evaluate("document.getElementById('detail').scrollTop") > 0
    assert 0 <= page.locator("#close").bounding_box()["y"] < 50
    page.locator("#close").click()
    assert page.evaluate("[scrollY, document.activeElement.text]") == [0, "case59[torch]"]


def test_the_legend_and_the_keys_are_one_click_from_the_first_screen(visit):
    page = visit(LONG)
    page.get_by_text("Legend and keys").click()
    assert page.get_by_text("Keys:").bounding_box()["y"] < 400


def test_the_heat_map_names_the_wrong_elements(visit):
    errors = ErrorMap([[None] * 23 + [40.0]], (9,))
    found = Finding("gradient", "backward", "wrong", leaf="x", error_map=errors)
    page = visit(run(result(outcome="failed", findings=[found])), fragment="#result=square")
    assert page.locator("figcaption").inner_text().startswith("Wrong: x[32]; the worst is 40 times")
