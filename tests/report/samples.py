"""Hand-made results for the report's tests."""

from pathlib import Path

from gradharness.core.results import CaseInfo, Environment, Finding, Result, Run

# Written by commit f7ec12a, with the page cut short. Do not regenerate these.
RELEASED = Path(__file__).parent / "released"

CASE_TEXT = """\
title: A square
inputs: {x: {shape: [n]}}
code: |
  def f(x):
      return x[0] * x
"""
CASE_LINE, BLAMED_LINE = 11, 15


def environment(**changes):
    usual = {"python": "3.11.7", "packages": {"torch": "2.13.0"}, "gpu": None, "seed": 0}
    return Environment(**usual | changes)


def result(case="square", backend="torch", outcome="passed", *, failing=None, **details):
    """A failed or known result fails `gradient`, unless `failing` names other checks."""
    failing = failing or (["gradient"] if outcome in ("failed", "known") else [])
    kind, bug = details.get("kind", "example"), details.get("bug")
    variant = {"example": "", "fuzz": "-fuzz", "bug": f"-bug-{bug}"}[kind]
    file = f"cases/{case}.yaml"
    checks = dict.fromkeys(["host_read", "gradient"], "passed") | dict.fromkeys(failing, "failed")
    usual = {
        "id": f"{file}::{case}[{backend}{variant}]",
        "device": "sim",
        "checks": {} if outcome == "skipped" else checks,
        "findings": [Finding(c, "backward", f"{c} went wrong", file, BLAMED_LINE) for c in failing],
    }
    return Result(case=case, backend=backend, outcome=outcome, **usual | details)


def case_info(name="square", **changes):
    usual = {"title": f"The {name} case", "file": f"cases/{name}.yaml", "text": CASE_TEXT}
    return CaseInfo(name=name, line=CASE_LINE, **usual | changes)


def run(*results, **changes):
    usual = {"environment": environment(), "cases": {r.case: case_info(r.case) for r in results}}
    return Run(results=list(results), **usual | changes)
