"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from gradharness.backends import get_backend
from gradharness.cases.loading import load_bytes
from gradharness.cases.schema.case import Case
from gradharness.core.errors import Unavailable
from gradharness.core.names import CHECK_NAMES
from gradharness.plugin.options import OPTIONS
from gradharness.suite.items import items_of, run_item
from gradharness.suite.settings import Settings
from tests.project import SOURCE_ROOT

ROOT = SOURCE_ROOT.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(page, language):
    pattern = rf"^(<!-- .{{1,60}} -->\n)?```{language}\n(.*?)^```"
    return [code for off, code in re.findall(pattern, page.read_text(), re.M | re.S) if not off]


def pages(having=lambda page: True):
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for page in PAGES if having(page)]


def cases_in(page):
    return [text for text in blocks(page, "yaml") if re.search("^title:", text, re.M)]


@pytest.mark.parametrize("page", pages(lambda page: blocks(page, "python")))
def test_python_examples_run(page, project):
    project.write("example.py", "\n".join(blocks(page, "python")))
    finished = project.python("example.py")
    assert finished.code == 0, finished.output


@pytest.mark.parametrize("page", pages(cases_in))
def test_example_cases_pass(page, tmp_path):
    settings, outcomes = Settings(fuzz=0), {}
    for text in cases_in(page):
        for case in load_bytes(text.encode(), tmp_path / "example.yaml"):
            assert isinstance(case, Case), str(case)
            for item in items_of(case, settings):
                try:
                    outcomes[item.name] = run_item(item, get_backend(item.backend), settings)
                except Unavailable:
                    assert item.backend == "cupy"
    assert outcomes
    assert not {n: r for n, r in outcomes.items() if r.outcome not in ("passed", "known")}


def test_the_tutorial_works_from_its_first_line_to_its_last(project):
    pattern = r"^(?:<!-- (\w+): (\S+) -->\n)?```(\w+)\n(.*?)^```"
    for action, argument, language, text in re.findall(pattern, TUTORIAL.read_text(), re.M | re.S):
        if action == "file":
            project.write(argument, text)
        elif action == "edit":
            old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", text, re.M)) for sign in "-+")
            code = (project.root / argument).read_text()
            assert old in code
            project.write(argument, code.replace(old, new))
        elif language == "sh":
            finished = project.gradharness(*text.split()[1:])
            assert finished.code == int(argument or 0), finished.output
        else:
            assert language == "text"
            assert [line for line in text.splitlines() if line not in finished.output] == []


@pytest.mark.parametrize("page", pages(lambda page: "](" in page.read_text()))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


def test_every_page_check_and_option_is_listed():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
    checks, running = ((ROOT / "docs" / name).read_text() for name in ("checks.md", "running.md"))
    assert [name for name in CHECK_NAMES if f"`{name}`" not in checks] == []
    assert [name for name in OPTIONS if f"`--grad-{name}" not in running] == ["run"]
