"""The report in a real browser."""

from dataclasses import replace

import pytest

from gradharness.core.results import (
    ArrayInfo,
    DriverCounts,
    ErrorMap,
    Event,
    Finding,
    FuzzReport,
    Growth,
    LeafReport,
    Remark,
)
from gradharness.report.text import explain
from tests.report.samples import BLAMED_LINE, case_info, environment, result, run

FILE = "cases/wrong.yaml"
WRONG = result(
    "wrong",
    outcome="failed",
    failing=["gradient", "scaling", "host_read"],
    findings=[
        Finding(
            "gradient",
            "backward",
            "twice the right value",
            FILE,
            BLAMED_LINE,
            leaf="x",
            error_map=ErrorMap([[0.1, 0.2], [40.0, None]], (1, 4, 6)),
        ),
        Finding("scaling", "forward", "a loop", growth=Growth("n", [4, 8], [13, 25])),
        Finding("host_read", "forward", "item", "mylib/ops.py", 7, "if x.item():"),
    ],
    leaves=[LeafReport("x", ArrayInfo((3,), "float32", "sim"), ArrayInfo((3,), "float32", "cpu"))],
    events=[Event("host_read", "forward", "item", count=3), Event("transfer", "backward", "to")],
    audit={"forward": DriverCounts(kernels=5, device_to_host=3)},
    rerun="pytest 'cases/wrong.yaml::wrong[torch]'",
)
FUZZ = FuzzReport(9, {"n": [1, 5]}, ["strided"], ["float32"], shrunk_case="title: smallest")
RUN = run(
    result("good", device="cuda", backend="jax"),
    result("good"),
    result("good", kind="bug", bug="loop", failing=["scalar_index"]),
    result("old", outcome="known"),
    result("undecided", outcome="inconclusive", kind="fuzz", reason="a kink"),
    result("undecided", "cupy", "skipped", device="none", reason="cupy is not installed"),
    WRONG,
    result("wrong", outcome="failed", kind="fuzz", fuzz=FUZZ),
    result("wrong", device="cuda", backend="jax"),
)
RUN.cases["old"] = case_info("old", file="cases/upstream/old.yaml", tags=["linear algebra"])
RUN.cases["wrong"] = case_info("wrong", source="https://example.org/issues/1")
BASELINE = run(
    *(r for r in RUN.results if r is not WRONG),
    result("wrong"),
    result("dropped"),
    environment=environment(packages={"torch": "2.12.0+cpu"}),
)


def shown(page):
    return [text.split()[0] for text in page.locator("tr.case:visible th").all_inner_texts()]


def cell(page, address):
    return page.locator(f'a.cell[href="#result={address}"]')


def opened(page):
    return page.locator("#detail:visible h2").all_inner_texts()


def test_without_scripts_the_matrix_and_the_findings_can_be_read(visit):
    page = visit(RUN, java_script_enabled=False)
    assert page.locator("h1").inner_text() == "Failed: 2 of 9 items"
    assert shown(page) == ["good", "undecided", "wrong", "old"]
    assert page.locator(".folder").last.inner_text().startswith("cases/upstream/")
    assert page.locator("#filters").is_hidden()
    cell(page, "wrong[torch]@sim").click()
    assert "twice the right value" in page.locator(".result:target").inner_text()


def test_outcomes_and_simulation_differ_in_words_not_only_in_colour(visit):
    page = visit(RUN)
    expected = {
        "good[jax]@cuda": "✓ passed",
        "good[torch]@sim": "✓ passed sim bug ✓",
        "old[torch]@sim": "▲ known sim gradient",
        "undecided[torch-fuzz]@sim": "? inconclusive sim fuzz ?",
        "undecided[cupy]@none": "∅ skipped",
    }
    assert {key: " ".join(cell(page, key).inner_text().split()) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "value", "cases"),
    [
        ("failing", True, ["wrong"]),
        ("disagree", True, ["wrong"]),
        ("changed", True, ["wrong"]),
        ("check", "gradient", ["wrong", "old"]),
        ("check", "caught:scalar_index", ["good"]),
        ("tag", "linear algebra", ["old"]),
        ("q", "KINK undec", ["undecided"]),
        ("q", "absent", []),
    ],
)
def test_a_filter_narrows_the_matrix_and_lives_in_the_url(visit, name, value, cases):
    page = visit(RUN, BASELINE)
    control = page.locator(f"[name={name}]")
    if value is True:
        control.check()
    else:
        (control.fill if name == "q" else control.select_option)(value)
    assert shown(page) == cases
    assert shown(visit(RUN, BASELINE, "#" + page.url.partition("#")[2])) == cases


def test_a_cell_opens_on_the_cause(visit):
    page = visit(RUN, permissions=["clipboard-read", "clipboard-write"])
    cell(page, "wrong[torch]@sim").click()
    detail = page.locator("#detail")
    blamed = detail.locator("article .listing mark")
    assert [text.strip() for text in blamed.all_inner_texts()] == [
        "return x[0] * x",
        "if x.item():",
    ]
    assert blamed.first.get_attribute("data-line") == str(BLAMED_LINE)
    assert (
        detail.locator(".heat .wrong").get_attribute("title")
        == "x[1, 5, 6]: 40 times the tolerance"
    )
    assert detail.locator(".heat .unjudged").count() == 1
    assert detail.locator(".growth").inner_text().split("\n") == ["n = 4", "13", "n = 8", "25"]
    assert detail.locator(".plain mark").all_inner_texts() == ["x", "≠ cpu"]
    assert detail.locator(".timeline .blamed").inner_text().startswith("● host_read item, 3 times")
    assert "5 kernels, 3 to the host" in detail.locator(".timeline").inner_text()
    assert detail.locator("dd a").get_attribute("href") == "https://example.org/issues/1"

    detail.get_by_label("Copy the command").click()
    detail.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == WRONG.rerun


def test_a_deep_link_opens_its_result_and_back_returns_to_it(visit):
    page = visit(RUN, fragment="#failing=1&result=wrong[torch-fuzz]@sim")
    assert (shown(page), opened(page)) == (["wrong"], ["wrong[torch-fuzz]"])
    assert "title: smallest" in page.locator("#detail").inner_text()
    page.locator("#detail nav a").first.click()
    assert opened(page) == ["wrong[torch]"]
    page.go_back()
    page.get_by_role("heading", name="wrong[torch-fuzz]").wait_for()


def test_a_stale_link_shows_the_matrix(visit):
    page = visit(RUN, fragment="#result=absent%&constructor=1")
    assert (len(shown(page)), opened(page)) == (4, [])


def test_the_first_screen_has_what_regressed_beside_the_versions_that_changed(visit):
    page = visit(RUN, BASELINE)
    assert "1 regressed, 1 gone" in page.locator("body > header").inner_text()
    assert "regressed" in cell(page, "wrong[torch]@sim").inner_text()
    versions, regressed = page.locator("#overview section").all_inner_texts()[:2]
    assert "torch 2.12.0+cpu → 2.13.0" in versions
    assert "wrong[torch] on sim · was passed" in regressed
    cell(page, "wrong[torch]@sim").click()
    assert "--package torch --good 2.12.0 --bad 2.13.0" in page.locator("#detail").inner_text()


def test_the_keyboard_is_enough(visit):
    page = visit(RUN)
    for key, expected in [("j", "torch"), ("j", "torch-fuzz"), ("k", "torch")]:
        page.keyboard.press(key)
        assert opened(page) == [f"wrong[{expected}]"]
    page.keyboard.press("Escape")
    assert opened(page) == []
    for key in ("ArrowRight", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    assert opened(page) == ["good[jax]"]
    page.keyboard.type("/kink")
    assert shown(page) == ["undecided"]


def test_in_a_long_report_a_far_row_is_found_under_its_folder(visit):
    page = visit(run(*(result(f"case{i:03}") for i in range(150))), fragment="#q=case149")
    page.get_by_role("rowheader", name="case149").wait_for()
    assert page.locator("tr.case:not([hidden])").count() == 1
    assert page.locator(".folder").is_visible()


def test_a_narrow_screen_does_not_scroll_sideways(visit):
    page = visit(RUN, BASELINE, viewport={"width": 360, "height": 700})
    cell(page, "wrong[torch]@sim").click()
    widths = "[document.documentElement.scrollWidth, document.getElementById('detail').scrollWidth]"
    assert max(page.evaluate(widths)) <= 360


def test_it_follows_the_colour_scheme(visit):
    page = visit(RUN, color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(background)
    page.emulate_media(color_scheme="light")
    assert dark != page.evaluate(background) == "rgb(255, 255, 255)"


def test_users_text_stays_text(visit):
    text = '</script><u id="x">a & b</u> 100% #1 +\'<!--'
    found = Finding("error", "forward", text, text, 1, text, text)
    odd = result(
        text,
        text,
        "failed",
        device=text,
        kind="bug",
        bug=text,
        reason=text,
        rerun=text,
        findings=[found],
        remarks=[Remark("error", "note", text)],
        events=[Event("transfer", "forward", text)],
        fuzz=replace(FUZZ, shrunk_case=text, sizes={text: [1]}),
    )
    info = case_info(text, title=text, text=text, tags=[text], source="javascript:void(0)")
    machine = environment(gpu=text, packages={text: text})
    page = visit(
        run(odd, cases={text: info}, problems=[text], notices=[text], environment=machine), RUN
    )
    page.locator("a.cell").click()
    page.reload()
    assert page.locator("#detail .message").inner_text() == text
    assert page.locator(".case small").first.inner_text() == text
    assert "javascript:void(0)" in page.locator("#detail").inner_text()
    assert page.locator('u, a:not([href^="#"])').count() == 0


def test_an_empty_run_says_so(visit):
    assert visit(run()).locator("h1").inner_text() == "Nothing was verified"


def test_a_fault_of_gradharness_is_not_put_at_the_users_line(visit):
    found = Finding("error", "forward", "no hook", FILE, BLAMED_LINE, "x[0] * x", fault="harness")
    ours = result("wrong", outcome="failed", failing=["error"], findings=[found])
    page = visit(run(ours), fragment="#result=wrong[torch]@sim")
    detail = page.locator("#detail article").inner_text()
    overview = page.locator("#overview .finding").text_content()
    for text in (explain(ours), detail, overview):
        assert "gradharness" in text
        assert not any(part in text for part in ("mend the line", FILE, "x[0] * x"))
    assert page.locator("#detail mark").count() == 0
    assert "not in your code" in detail
    assert "not in your code" in explain(ours)
