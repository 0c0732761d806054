"""A result as the terminal shows it."""

import textwrap
from collections.abc import Iterator, Sequence

from gradharness.core.results import Finding, Kind, LeafReport, Result
from gradharness.report.advice import ADVICE
from gradharness.report.verdict import counted, unaccepted

_FINDINGS_PER_CHECK = 5
_LEAVES = 20


def explain(result: Result) -> str:
    """Return the full text of a result. Its first line is a summary."""
    paragraphs = [headline(result)]
    new = unaccepted(result) or result.findings
    for topic in dict.fromkeys(map(_topic, new)):
        paragraphs.append("\n".join(_findings([f for f in new if _topic(f) == topic], result.kind)))
    if old := len(result.findings) - len(new):
        paragraphs.append(f"beside {counted(old, 'accepted finding')}")
    if notes := [r for r in result.remarks if r.status in ("note", "inconclusive")]:
        lines = dict.fromkeys(f"{r.status} ({r.check}): {r.message}" for r in notes)
        paragraphs.append("\n".join(lines))
    if result.leaves:
        paragraphs.append("\n".join(_leaves(result.leaves, {f.leaf for f in result.findings})))
    if result.fuzz and result.fuzz.shrunk_file:
        paragraphs.append(f"smallest failing draw, as a case: {result.fuzz.shrunk_file}")
    if result.rerun:
        paragraphs.append(f"rerun: {result.rerun}")
    return "\n\n".join(paragraphs)


def headline(result: Result) -> str:
    failed = ", ".join(dict.fromkeys(map(_topic, unaccepted(result))))
    verdict = f"{failed} failed" if failed and result.outcome == "failed" else result.outcome
    reason = f": {result.reason}" if result.reason else ""
    return f"{verdict} on {result.backend} ({result.device}){reason}"


def location(finding: Finding) -> str:
    """Return where the fault is. A fault of gradharness is never put at the user's line."""
    if finding.fault == "harness":
        return "gradharness itself"
    return f"{finding.file}:{finding.line or ''}".rstrip(":") if finding.file else ""


def _topic(finding: Finding) -> str:
    return "gradharness" if finding.fault == "harness" else finding.check


def _findings(findings: Sequence[Finding], kind: Kind) -> Iterator[str]:
    """Yield the lines for the findings of one topic, and then its advice."""
    is_ours = findings[0].fault == "harness"
    for finding in findings[:_FINDINGS_PER_CHECK]:
        leaf = f", leaf {finding.leaf}" if finding.leaf else ""
        yield f"{finding.check}: {finding.phase} pass{leaf}"
        yield textwrap.indent(finding.message, "  ")
        if place := location(finding):
            yield f"  at {place}"
        if finding.text and not is_ours:
            yield f"    > {finding.text}"
        if (related := finding.related) and not is_ours:
            yield f"  {related.role} {related.file}:{related.line}"
            yield from [f"    > {related.text}"] if related.text else []
    if (more := len(findings) - _FINDINGS_PER_CHECK) > 0:
        yield f"  ... and {more} more"
    advice = ADVICE["harness" if is_ours else findings[0].check]
    for label, text in (("usual cause", advice.cause), ("way out", advice.way_out(kind))):
        yield from textwrap.wrap(
            f"{label}: {text}", 98, initial_indent="  ", subsequent_indent=" " * 4
        )


def _leaves(leaves: Sequence[LeafReport], blamed: set[str | None]) -> Iterator[str]:
    """Yield a table of inputs and gradients, with their devices, as a wrong one is easy to miss."""
    shown = sorted(leaves, key=lambda x: (x.path not in blamed, x.verdict != "unverified"))[
        :_LEAVES
    ]
    rows = [("leaf", "input", "gradient", "numbers" * any(leaf.verdict for leaf in shown))]
    rows += [(x.path, str(x.input), str(x.gradient or "-"), x.verdict or "") for x in shown]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    if len(leaves) > len(shown):
        yield f"... and {len(leaves) - len(shown)} more"
