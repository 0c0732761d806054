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

from gradharness.discovery import bundled_cases
from gradharness.report.publish import publish
from gradharness.report.storage import load_run
from gradharness.report.text import explain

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
    """The median of five visits: to the first frame after `ready`, and for a click on `then`."""
    frame = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
    loads, clicks = [], []
    for _ in range(5):
        page = browser.new_page()
        started = time.perf_counter()
        page.goto(file.as_uri(), timeout=0)
        while not page.evaluate(f"{frame}.then(() => !!document.querySelector({ready!r}))"):
            pass
        loads.append(time.perf_counter() - started)
        started = time.perf_counter()
        if then:
            page.evaluate(f"document.querySelector({then!r}).click(); {frame}")
        clicks.append(time.perf_counter() - started)
        page.close()
    return statistics.median(loads), statistics.median(clicks)


def peer_report(run, folder):
    texts = [(result.outcome == "failed", explain(result)) for result in run.results]
    (folder / "results.txt").write_text(json.dumps(texts))
    (folder / "test_peer.py").write_text(PEER_TEST.format(count=len(texts)))
    command = [sys.executable, "-m", "pytest", "--html=peer.html", "--self-contained-html"]
    subprocess.run(command, cwd=folder, capture_output=True)
    return folder / "peer.html"


def main():
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        small = real_run(folder)
        print(f"{'':32}{'MB':>6}{'usable, s':>11}{'filter, s':>11}{'written, s':>12}")
        for title, layout in LAYOUTS.items():
            run = enlarged(small, *layout)
            started = time.process_time()
            publish(run, folder)
            writing, page = time.process_time() - started, folder / "index.html"
            load, click = seconds_until(browser, page, "#filters:not([hidden])", "[name=failing]")
            size = page.stat().st_size / 1e6
            print(f"{title:32}{size:6.1f}{load:11.2f}{click:11.2f}{writing:12.2f}", flush=True)
        if find_spec("pytest_html"):
            page = peer_report(enlarged(small, ["torch"], 20), folder)
            load, _ = seconds_until(browser, page, ".results-table-row")
            print(f"{'pytest-html, 5% failing':32}{page.stat().st_size / 1e6:6.1f}{load:11.2f}")
        else:
            print("pytest-html is not installed, so there is no peer")


if __name__ == "__main__":
    main()
