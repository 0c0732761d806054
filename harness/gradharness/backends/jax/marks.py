"""Writing what a guard saw during tracing into the program, to be told each time that it runs.

JAX caches traces, so a hook that reported while tracing would be silent from the second call on.
A mark is an identity that compiles to nothing.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax._src import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradharness.backends.jax.callers import in_a_kernel
from gradharness.backends.jax.calls import current_phase
from gradharness.backends.jax.devices import concrete
from gradharness.core.names import GuardName
from gradharness.core.results import Finding, Remark
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array
from gradharness.hooking.recorder import record, report_rule, report_rule_site

PERMIT = "gradharness.allow_scalar"  # the name scope of what is traced inside `allow_scalar`

mark_p = Primitive("gradharness_mark")


@dataclass(frozen=True)
class Sighting:
    """An event, less what is known only when it happens."""

    check: GuardName
    operation: str
    site: Site | None = None
    note: bool = False
    backward: bool = False
    count: int = 1
    conditional: bool = False  # a callback in a branch, which may not be taken

    def tell(self) -> None:
        context = source_info_util.current_name_stack()
        if self.check != "transfer" and any(entry.name == PERMIT for entry in context.stack):
            return
        phase = "backward" if self.backward else current_phase()
        record(
            self.check,
            self.operation,
            note=self.note,
            site=self.site,
            phase=phase,
            count=self.count,
        )


@dataclass(frozen=True, eq=False)
class RuleReport:
    report: Finding | Remark | Site  # A site says only that the rule there ran.

    def tell(self) -> None:
        if isinstance(self.report, Site):
            report_rule_site(self.report)
        else:
            report_rule(self.report)


News: TypeAlias = Sighting | RuleReport


def mark(array: Array, news: News) -> Array:
    return mark_p.bind(array, news=news)


def with_rule_site(returned: Any, site: Site) -> Any:
    """A rule gets more checks than other code does, so even a cached trace has to own to it."""
    report_rule_site(site)
    return with_reports(returned, [site])


def with_reports(returned: Any, reports: Sequence[Finding | Remark | Site]) -> Any:
    """What a rule returned, marked on every traced array, since JAX may drop any one of them."""
    if not reports or in_a_kernel():
        return returned

    def marked(array: Array) -> Array:
        return functools.reduce(mark, map(RuleReport, reports), array)

    leaves, structure = jax.tree.flatten(returned)
    if not any(map(_is_traced, leaves)):
        marked(False)  # The rule returned only constants, or None, and may still be in a trace.
        return returned
    return structure.unflatten(marked(leaf) if _is_traced(leaf) else leaf for leaf in leaves)


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.Array) and concrete(value) is None


def _batched(arrays: list[Array], axes: list[Any], *, news: News) -> tuple[Array, Any]:
    # Under vmap, one element of each row is a whole column.
    return arrays[0] if isinstance(news, Sighting) else mark(arrays[0], news), axes[0]


def _differentiated(primals: list[Array], tangents: list[Array], *, news: News) -> Any:
    return mark(primals[0], news), tangents[0]


def _transposed(g: Array, _array: Any, *, news: News) -> list[Array]:
    """A custom_jvp rule has indexed a tangent, which reverse mode does to a cotangent instead."""
    return [g if isinstance(g, ad.Zero) else mark(g, news)]


mark_p.def_impl(lambda array, **_: array)  # `executions` replaces this with one that tells
mark_p.def_abstract_eval(lambda aval, **_: aval)
ad.primitive_jvps[mark_p] = _differentiated
ad.primitive_transposes[mark_p] = _transposed
batching.primitive_batchers[mark_p] = _batched
mlir.register_lowering(mark_p, lambda _context, array, **_: [array])
