"""Events that are found while tracing, and recorded each time that the program runs.

JAX caches traces, so a hook that recorded while tracing would be silent from the second call on.
Instead it marks an array: an identity primitive, which compiles to nothing, carries the event.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradharness.backends.jax import _private
from gradharness.backends.jax.devices import concrete
from gradharness.backends.jax.hooks.fused_reads import Origin, fused, innermost_loop
from gradharness.backends.jax.jaxprs import Step, walk
from gradharness.backends.jax.stack_frames import current_phase, in_pallas_kernel, is_backward
from gradharness.core.names import GuardName
from gradharness.core.results import Finding, Remark
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array
from gradharness.hooking.recorder import record, report_rule, report_rule_site
from gradharness.hooking.scalar_index import COMPUTED

PERMIT = "gradharness.allow_scalar"  # the name scope of what is traced inside `allow_scalar`
CALLBACKS = {
    "pure_callback": "jax.pure_callback",
    "io_callback": "io_callback",
    "debug_callback": "jax.debug.callback",
    "debug_print": "jax.debug.print",
}
# On a GPU, XLA reads a predicate or a solver's status for these. No Python value comes of it.
_READ_BY_XLA = {
    "while": "lax.while_loop",
    "cond": "lax.cond",
    "eig": "linalg.eig",
    "eigh": "linalg.eigh",
    "svd": "linalg.svd",
}

mark_p = Primitive("gradharness_mark")


@dataclass(frozen=True)
class PendingEvent:
    """A guard event that has not been recorded yet."""

    check: GuardName
    operation: str
    site: Site | None = None
    note: bool = False
    backward: bool = False
    count: int = 1
    conditional: bool = False  # a callback in a branch, which may not be taken
    origin: Origin | None = None  # of an element read inside a trace of the user's

    def record(self) -> None:
        if self.check == "transfer" or not _is_permitted(_private._source_info_context.context):
            phase = "backward" if self.backward else current_phase()
            site, count = self.site, self.count
            record(self.check, self.operation, note=self.note, site=site, phase=phase, count=count)


@dataclass(frozen=True, eq=False)
class PendingRuleReport:
    report: Finding | Remark | Site  # A site says only that the rule there ran.

    def record(self) -> None:
        if isinstance(self.report, Site):
            report_rule_site(self.report)
        else:
            report_rule(self.report)


Pending: TypeAlias = PendingEvent | PendingRuleReport


def mark(array: Array, pending: Pending) -> Array:
    return mark_p.bind(array, pending=pending)


def with_reports(returned: Any, reports: Sequence[Finding | Remark | Site]) -> Any:
    """Record reports on a rule, and mark each traced array that it returned: JAX may drop any."""
    pending = [PendingRuleReport(report) for report in reports]
    for each in pending:
        each.record()
    if not pending or in_pallas_kernel():  # A kernel's compiler does not know our primitive.
        return returned
    leaves, structure = jax.tree.flatten(returned)
    if not any(map(_is_abstract, leaves)):
        functools.reduce(mark, pending, False)  # It returned constants, but may be in a trace.
        return returned
    return structure.unflatten(
        functools.reduce(mark, pending, leaf) if _is_abstract(leaf) else leaf for leaf in leaves
    )


def _is_abstract(value: object) -> bool:
    return isinstance(value, jax.Array) and concrete(value) is None


def pending_in(jaxpr: Any) -> Iterator[Pending]:
    """Yield what one run of a program should record: its marks, callbacks and reads by XLA."""
    steps = list(walk(jaxpr))
    if any(step.name in CALLBACKS for step in steps):
        # A pure callback whose result is not used never runs.
        live, _ = _private.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.jaxpr.outvars))
        steps = [step for step in steps if step.name not in CALLBACKS]
        steps += [step for step in walk(live) if step.name in CALLBACKS]
    for step, pending in _with_fused_reads_as_notes([(s, _pending_at(s)) for s in steps]):
        sources = [e.source_info for e in step.outwards]
        if isinstance(pending, PendingRuleReport):
            yield pending
        elif pending and not any(map(_is_permitted, sources)):
            yield replace(pending, backward=any(map(is_backward, sources)), count=step.runs)


def _with_fused_reads_as_notes(
    steps: Sequence[tuple[Step, Pending | None]],
) -> Iterator[tuple[Step, Pending | None]]:
    reads = [(s, p.origin, p.site) for s, p in steps if isinstance(p, PendingEvent) and p.origin]
    notes = {id(step) for step, _, _ in compress(reads, fused(reads))}
    for step, pending in steps:
        if isinstance(pending, PendingEvent) and id(step) in notes:
            # A compiled loop repeats its reads by itself, which is no sign of a walk.
            suffix = COMPUTED if innermost_loop(step) else ""
            pending = replace(pending, note=True, operation=pending.operation.removesuffix(suffix))
        yield step, pending


def _pending_at(step: Step) -> Pending | None:
    if step.name == mark_p.name:
        pending: Pending = step.equation.params["pending"]
        return pending
    if step.name in CALLBACKS and step.equation.invars:
        in_branch = any(equation.primitive.name == "cond" for equation in step.outwards)
        return PendingEvent("host_read", CALLBACKS[step.name], step.site, conditional=in_branch)
    if step.name in _READ_BY_XLA and step.equation.params.get("branches_platforms") is None:
        return PendingEvent("host_read", _READ_BY_XLA[step.name], step.site, note=True)
    return None


def _is_permitted(source_info: Any) -> bool:
    return any(entry.name == PERMIT for entry in source_info.name_stack.stack)


@contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """Stop JAX from giving the operations inside the caller's line and `allow_scalar` scope."""
    state = _private._source_info_context
    outer = state.context
    names = tuple(entry for entry in outer.name_stack.stack if entry.name != PERMIT)
    state.context = _private.SourceInfo(None, type(outer.name_stack)(names))
    try:
        yield
    finally:
        state.context = outer


def _batched(arrays: list[Array], axes: list[Any], *, pending: Pending) -> tuple[Array, Any]:
    # Under vmap, one element of each row is a whole column, and so no scalar index.
    return arrays[0] if isinstance(pending, PendingEvent) else mark(arrays[0], pending), axes[0]


def _transposed(g: Array, _array: Any, *, pending: Pending) -> list[Array]:
    """Mark the cotangent. Where a `custom_jvp` rule indexes a tangent, reverse mode indexes it."""
    return [g if isinstance(g, ad.Zero) else mark(g, pending)]


mark_p.def_impl(lambda array, pending: array)  # Under a guard, `executions` hooks this to record.
mark_p.def_abstract_eval(lambda aval, pending: aval)
ad.primitive_jvps[mark_p] = lambda xs, tangents, pending: (mark(xs[0], pending), tangents[0])
ad.primitive_transposes[mark_p] = _transposed
batching.primitive_batchers[mark_p] = _batched
mlir.register_lowering(mark_p, lambda _context, array, pending: [array])
