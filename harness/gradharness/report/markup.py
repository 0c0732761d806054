"""Building HTML. Every string is escaped, unless it is already `Markup`."""

from collections.abc import Iterable
from typing import TypeAlias

from markupsafe import Markup, escape

from gradharness.core.results import Outcome
from gradharness.report.verdict import MARKS

Content: TypeAlias = "str | Iterable[Content] | None"

_VOID = frozenset({"input", "link", "meta"})


def tag(selector: str, *children: Content, **attributes: str | int | None) -> Markup:
    """Return an element: `tag("a.cell", "text", aria_label=...)`. None attributes are left out."""
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{escape(value)}"'
        for key, value in pairs.items()
        if value is not None
    )
    start = f"<{name}{written}>"
    return Markup(start if name in _VOID else f"{start}{_joined(children)}</{name}>")


def badge(outcome: Outcome, text: str | None = None) -> Markup:
    return tag(f"span.badge.{outcome}", f"{MARKS[outcome]} {text or outcome}")


def _joined(content: Content) -> str:
    """Join children with spaces, so that the page is readable if a server strips its styles."""
    if isinstance(content, str):
        return escape(content)
    return " ".join(filter(None, map(_joined, content or ())))
