import os
import shutil

import pytest

from gradharness.report.writer import publish


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright  # GPU machines need not have it.

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a run's report. Whatever a test does there, it must cause no error and no request."""
    file, trouble, contexts = (tmp_path / "index.html").as_uri(), [], []

    def open_report(run, baseline=None, fragment="", **options):
        publish(run, tmp_path, baseline)
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda r: r.url.startswith(file) or trouble.append(r.url))
        page.goto(file + fragment)
        if options.get("java_script_enabled", True):
            page.locator("#filters:not([hidden])").wait_for(state="attached")
        return page

    yield open_report
    for context in contexts:
        context.close()
    assert trouble == []
