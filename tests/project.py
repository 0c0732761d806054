"""A user's project in a folder of its own, run in a process of its own."""

import json
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import gradharness

SOURCE_ROOT = Path(gradharness.__file__).parents[1]
# Where pytest sees CI or BUILD_NUMBER, its summary repeats each failure in full.
PYTEST_READS = re.compile(r"PYTEST_.*|CI|BUILD_NUMBER")


def case(name, body="return x * x", *, backends="numpy", keys="", setup=""):
    """The text of a case. With no `setup`, the body of f is on line 8."""
    code = f"{textwrap.dedent(setup)}def f(x):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    return (
        f"name: {name}\ntitle: About {name}\nbackends: [{backends}]\ndims: {{n: 3}}\n"
        f"inputs: {{x: {{shape: [n]}}}}\ncode: |\n{textwrap.indent(code, '  ')}\n"
        f"{textwrap.dedent(keys)}\n"
    )


@dataclass
class Finished:
    code: int
    output: str
    report: Path

    @property
    def run(self):
        return json.loads((self.report / "results.json").read_text())

    @property
    def results(self):
        return {result["id"].partition("::")[2]: result for result in self.run["results"]}

    @property
    def outcomes(self):
        return {name: result["outcome"] for name, result in self.results.items()}


class Project:
    def __init__(self, root):
        self.root = root
        inherited = {k: v for k, v in os.environ.items() if not PYTEST_READS.fullmatch(k)}
        path = os.pathsep.join(filter(None, [str(SOURCE_ROOT), os.environ.get("PYTHONPATH")]))
        self.env = inherited | {"PYTHONPATH": path, "COLUMNS": "120"}

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, encoding="utf-8")

    def add(self, *texts, file="cases/a.yaml"):
        self.write("pytest.ini", "[pytest]\ngrad_cases = cases\n")
        self.write(file, "---\n".join(texts))

    def pytest(self, *arguments):
        return self.python("-m", "pytest", "-p", "gradharness.plugin", *arguments)

    def gradharness(self, *arguments):
        return self.python("-m", "gradharness", *arguments)

    def python(self, *arguments):
        process = self.start(*arguments)
        output, _ = process.communicate(timeout=600)
        return Finished(process.returncode, output, self.root / "reports")

    def start(self, *arguments):
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.root,
            env=self.env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
