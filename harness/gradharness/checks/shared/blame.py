"""Pointing a wrong gradient at the hand-written rule that most likely made it."""

from dataclasses import replace
from pathlib import Path

from gradharness.core.findings import finding
from gradharness.core.results import Finding
from gradharness.run.trial import Trial


def blame_rule(trial: Trial, found: Finding) -> Finding:
    sites, site = trial.recorder.rule_sites, trial.problem.subject.site
    if (found.file, found.line) != (site or (None, None)):
        return found  # It has a line of its own, where something was raised.
    if (compiled := trial.recorder.compiled_rules) or len(sites) > 1:
        rules = [*compiled, *(f"{Path(site.file).name}:{site.line}" for site in sites)]
        suspects = f"hand-written rules that ran: {', '.join(rules[:8])}"
        return replace(found, message=f"{found.message}\n{suspects}")
    if not sites:
        return found
    details = {"leaf": found.leaf, "error_map": found.error_map}
    return finding(found.check, found.phase, found.message, sites[0], **details)
