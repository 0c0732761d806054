"""A report of 10,000 results: its size, and how soon it answers in Chromium.

The targets are 10 MB and 2 s. The results are real ones, from the bugs of the five reported cases,
copied under new names. The peer is pytest-html, if it is installed, given the same results as text.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

from playwright.sync_api import sync_playwright

from gradharness.cases.discovery import bundled_cases
from gradharness.report.storage import load_run
from gradharness.report.text import explain
from gradharness.report.writer import publish

RESULTS = 10_000
LAYOUTS = {  # backends in a row, and one result in how many fails
    "2,500 cases x 4, 5% failing": (["numpy", "cupy", "torch", "jax"], 20),
    "2,500 cases x 4, all failing": (["numpy", "cupy", "torch", "jax"], 1),
    "10,000 cases x 1, 5% failing": (["torch"], 20),
}
PEER_TEST = """
import json, pytest
@pytest.mark.parametrize("index", range({count}))
def test(index, results=json.load(open("results.txt"))):
    failed, text = results[index]
    pytest.fail(text, pytrace=False) if failed else print(text)
"""


def real_run(folder):
    files = sorted(bundled_cases().glob("*.yaml"))
    options = ["--grad-backend=numpy", "--grad-fuzz=0", f"--grad-report={folder}", "-n0"]
    command = [sys.executable, "-m", "gradharness", "run", *files, *options]
    subprocess.run(command, check=True, capture_output=True)
    return load_run(folder)


def enlarged(run, backends, failing_every):
    clean = cycle(result for result in run.results if result.kind == "example")
    broken = cycle(replace(r, outcome="failed") for r in run.results if r.findings)
    results, cases = [], {}
    for index in range(RESULTS):
        row, column = divmod(index, len(backends))
        model = next(clean if index % failing_every else broken)
        name, file = f"case_{row}", f"cases/folder_{row // 250}/file_{row // 10}.yaml"
        cases[name] = replace(run.cases[model.case], name=name, file=file)
        item = f"{file}::{name}[{backends[column]}]"
        own = {"id": item, "case": name, "backend": backends[column], "rerun": f"pytest '{item}'"}
        results.append(replace(model, kind="example", bug=None, seconds=index / 997, **own))
    return replace(run, results=results, cases=cases)


def seconds_until(browser, file, ready, then=None):
    """Medians: until the first frame after `ready`, the page's CPU time by then, and a click."""
    frame = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
    visits = []
    for _ in range(3):
        page = browser.new_page()
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")
        started = time.perf_counter()
        page.goto(file.as_uri(), timeout=0)
        while not page.evaluate(f"{frame}.then(() => !!document.querySelector({ready!r}))"):
            pass
        load = time.perf_counter() - started
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        cpu = next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")
        started = time.perf_counter()
        if then:
            page.evaluate(f"document.querySelector({then!r}).click(); {frame}")
        visits.append((load, cpu, time.perf_counter() - started))
        page.close()
    return [statistics.median(times) for times in zip(*visits, strict=True)]


def peer_report(run, folder):
    texts = [(result.outcome == "failed", explain(result)) for result in run.results]
    (folder / "results.txt").write_text(json.dumps(texts))
    (folder / "test_peer.py").write_text(PEER_TEST.format(count=len(texts)))
    command = [sys.executable, "-m", "pytest", "--html=peer.html", "--self-contained-html"]
    subprocess.run(command, cwd=folder, capture_output=True)
    return folder / "peer.html"


def show(title, *cells):
    texts = (cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells)
    print(f"{title:30}", *(f"{text:>11}" for text in texts), flush=True)


def main():
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        small = real_run(folder)
        show("", "MB", "usable, s", "its CPU, s", "filter, s", "writing, s")
        for title, layout in LAYOUTS.items():
            run = enlarged(small, *layout)
            started = time.process_time()
            publish(run, folder)
            writing, page = time.process_time() - started, folder / "index.html"
            times = seconds_until(browser, page, "#filters:not([hidden])", "[name=failing]")
            show(title, page.stat().st_size / 1e6, *times, writing)
        if find_spec("pytest_html"):
            page = peer_report(enlarged(small, ["torch"], 20), folder)
            times = seconds_until(browser, page, ".results-table-row")
            show("pytest-html, 5% failing", page.stat().st_size / 1e6, *times[:2])
        else:
            print("pytest-html is not installed, so there is no peer")


if __name__ == "__main__":
    main()
