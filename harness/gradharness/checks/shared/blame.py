"""Pointing a wrong gradient at the hand-written rule that most likely made it."""

from dataclasses import replace
from pathlib import Path

from gradharness.findings import finding
from gradharness.results import Finding
from gradharness.trial import Trial


def blame_rule(trial: Trial, found: Finding) -> Finding:
    sites = getattr(trial.recorder, "rule_sites", [])
    if len(sites) > 1:
        lines = ", ".join(f"{Path(site.file).name}:{site.line}" for site in sites[:8])
        return replace(found, message=f"{found.message}\nhand-written rules that ran: {lines}")
    if not sites:
        return found
    details = {"leaf": found.leaf, "error_map": found.error_map}
    return finding(found.check, found.phase, found.message, sites[0], **details)
