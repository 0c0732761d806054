"""Checking that a gradient has its input's device, shape and dtype."""

from collections.abc import Iterator

from gradharness.core.findings import finding
from gradharness.core.names import CheckName
from gradharness.core.results import ArrayInfo, Finding, LeafReport, Remark
from gradharness.core.source_lines import Site
from gradharness.hooking.recorder import report_rule, report_rule_site


def mismatches(
    subject: str, path: str, expected: ArrayInfo, found: ArrayInfo, site: Site | None
) -> Iterator[Finding | Remark]:
    """Yield how `found`, which the message calls `subject`, differs from the leaf `path`."""
    message = f"{subject} is {found}, but {path} is {expected}"
    both = LeafReport(path, expected, found)
    differs: dict[CheckName, bool] = {
        "device": None not in (found.device, expected.device) and found.device != expected.device,
        "shape": found.shape != expected.shape,
        "dtype": found.dtype != expected.dtype,
    }
    for check in filter(differs.get, differs):
        if check == "device" and not found.committed:
            yield Remark(check, "note", f"{message}; it is uncommitted, and follows the data")
        else:
            yield finding(check, "backward", message, site, leaf=path, mismatch=both)


def inspect_cotangent(
    rule: str, path: str, expected: ArrayInfo, found: ArrayInfo, site: Site | None
) -> set[CheckName]:
    """Report what a hand-written rule returned for one input; return the checks that it fails."""
    report_rule_site(site)
    reports = list(mismatches(f"what {rule} returns for {path}", path, expected, found, site))
    for report in reports:
        report_rule(report)
    return {report.check for report in reports if isinstance(report, Finding)}
