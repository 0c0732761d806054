"""The drop-ins: each turns its original's options into ours, and gives its original's answer."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from gradharness.api import session
from gradharness.api.check import one_at_a_time
from gradharness.api.drop_ins import originals
from gradharness.api.drop_ins.accuracy import Accuracy
from gradharness.api.drop_ins.attempts import examine, with_findings
from gradharness.backends import backend_named
from gradharness.backends.protocol import Backend
from gradharness.core.dtypes import WIDE
from gradharness.core.findings import finding
from gradharness.core.names import ACCEPTED_FILE, CheckName, OptInName
from gradharness.core.results import Outcome, Result
from gradharness.core.source_lines import definition_site, user_site
from gradharness.core.trees import flatten
from gradharness.oracle.thresholds import Tolerance
from gradharness.report.text import explain
from gradharness.report.verdict import failed_checks
from gradharness.run.problem import Policy

_TORCH_ATOL, _TORCH_RTOL = 1e-5, 1e-3
_JAX_TOLERANCE = {
    "bfloat16": 1e-1,
    "float16": 1e-2,
    "float32": 2e-3,
    "float64": 1e-5,
    "complex64": 1e-3,
    "complex128": 1e-5,
}
_DERIVATIVES = {"gradient", "finite", "forward_mode", "second_order"}
_MESSAGE_LIMIT = 2000
_HOW_TO_ACCEPT = f"To live with old findings, write them to {ACCEPTED_FILE} with --grad-accept."


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = _TORCH_ATOL,
    rtol: float = _TORCH_RTOL,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """`torch.autograd.gradcheck`, with every check and guard of `check`, and float32 too."""
    __tracebackhide__ = True
    arguments = dict(locals())
    return _for_torch("gradcheck", arguments, _modes(check_backward_ad, check_forward_ad, 1))


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = _TORCH_ATOL,
    rtol: float = _TORCH_RTOL,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """`torch.autograd.gradgradcheck`, with every check and guard of `check`, and float32 too."""
    __tracebackhide__ = True
    arguments = dict(locals())
    # Our second order always includes reverse over reverse, which f may lack.
    modes = _modes(True, check_fwd_over_rev, 2) if check_rev_over_rev else _modes(True, False, 1)
    return _for_torch("gradgradcheck", arguments, replace(modes, is_all=check_rev_over_rev))


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Collection[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """`jax.test_util.check_grads`, with every check and guard of `check`."""
    __tracebackhide__ = True
    args = tuple(args)
    arguments = dict(f=f, args=args, order=order, modes=modes, atol=atol, rtol=rtol, eps=eps)  # noqa: C408
    from gradharness.backends.jax.scalars import with_scalars_as_arrays

    backend, args = _backend("jax"), with_scalars_as_arrays(args)
    asked = _modes("rev" in modes, "fwd" in modes or "lin" in modes, order)
    asked = replace(asked, is_all=asked.is_all and "lin" not in modes)
    leaves = import_module("jax").tree.leaves(args)
    dtypes = [backend.describe(x).dtype for x in leaves if backend.is_array(x)]
    usual = max((_JAX_TOLERANCE.get(dtype, 0.0) for dtype in dtypes), default=0.0)
    tolerance = Tolerance(*(_largest(given, usual) for given in (rtol, atol)))
    accuracy = Accuracy(tolerance, is_stated=(rtol, atol) != (None, None))
    _run(_Request("check_grads", arguments, backend, f, args, leaves, asked, accuracy))


def _largest(tolerance: float | Mapping[Any, float] | None, usual: float) -> float:
    """Read one of JAX's tolerances, which may be a mapping from dtypes."""
    if isinstance(tolerance, Mapping):
        return max(tolerance.values(), default=usual)
    return usual if tolerance is None else tolerance


@dataclass(frozen=True)
class _Modes:
    checks: frozenset[OptInName]
    skip: Mapping[CheckName, str]
    is_all: bool  # whether these cover every derivative that the original compares


def _modes(reverse: bool, forward: bool, order: int) -> _Modes:
    wanted: dict[OptInName, bool] = {"forward_mode": forward, "second_order": reverse and order > 1}
    unwanted: tuple[CheckName, ...] = () if reverse else ("gradient", "finite")
    skip = dict.fromkeys(unwanted, "only forward mode was asked for")
    return _Modes(frozenset(filter(wanted.get, wanted)), skip, order <= (2 if reverse else 1))


@dataclass(frozen=True)
class _Request:
    name: str
    arguments: Mapping[str, Any]  # the original's
    backend: Backend
    f: Callable[..., Any]
    args: Sequence[Any]
    differentiated: Sequence[Any]
    modes: _Modes
    accuracy: Accuracy
    reads_only_its_arguments: Callable[[], bool] = lambda: True


def _backend(name: str) -> Backend:
    return backend_named(name, session.current.device if session.current else "auto")


def _for_torch(name: str, arguments: dict[str, Any], modes: _Modes) -> bool:
    __tracebackhide__ = True
    del arguments["__tracebackhide__"]
    backend, f, inputs = _backend("torch"), arguments["func"], arguments["inputs"]
    args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    varying = [x for x in args if backend.is_array(x) and x.requires_grad]
    tolerance = Tolerance(arguments["rtol"], arguments["atol"])
    accuracy = Accuracy(tolerance, is_stated=tolerance != Tolerance(_TORCH_RTOL, _TORCH_ATOL))

    def reads_only_its_arguments() -> bool:
        """torch perturbs inputs in place, so f may reach them by another way than ours."""
        copies = [x.detach().requires_grad_() if any(x is v for v in varying) else x for x in args]
        outputs = [y.abs().sum() for y in flatten(f(*copies), backend).arrays if y.requires_grad]
        grad = import_module("torch").autograd.grad
        return bool(outputs) and all(g is None for g in grad(outputs, varying, allow_unused=True))

    raises, arguments["raise_exception"] = arguments["raise_exception"], True
    request = _Request(
        name, arguments, backend, f, args, varying, modes, accuracy, reads_only_its_arguments
    )
    return _run(request, raises=raises)


def _run(request: _Request, *, raises: bool = True) -> bool:
    __tracebackhide__ = True
    name, site, current = request.name, user_site(), session.current
    policy = Policy(request.modes.checks, request.modes.skip, seed=current.seed if current else 0)
    with one_at_a_time:
        started = time.perf_counter()
        result = examine(
            request.backend,
            request.f,
            request.args,
            request.differentiated,
            policy,
            request.accuracy,
        )
        result = replace(result, seconds=time.perf_counter() - started)
    objection = originals.objection(name, request.arguments, any_error=_supersedes(request, result))
    said = f"{name} itself fails: {str(objection).strip()[:_MESSAGE_LIMIT]}" if objection else ""
    if said and _DERIVATIVES.isdisjoint(failed_checks(result)):
        found = finding("gradient", "backward", said, definition_site(request.f))
        result, said = with_findings(replace(result, reason=None), [found]), ""
    elif result.outcome in ("skipped", "inconclusive"):
        outcome: Outcome = "failed" if current and current.strict else "inconclusive"
        result = replace(
            result, outcome=outcome, reason=f"only {name} verified it: {result.reason}"
        )
    result = session.concluded(result, "drop-in", site)
    if result.outcome != "failed" or not raises:
        return result.outcome != "failed"
    ratchet = _HOW_TO_ACCEPT if current and not current.strict else ""
    message = "\n\n".join(filter(None, [explain(result), said, ratchet]))
    raise originals.failure_type(name)(message, result)


def _supersedes(request: _Request, result: Result) -> bool:
    """Return whether we have verified narrow inputs, whose differences the original takes raw.

    Those are mostly rounding, and would fail a gradient that is right.
    """
    asked: list[CheckName] = ["gradient", *request.modes.checks]
    skip = request.modes.skip
    return (
        request.modes.is_all
        and not request.accuracy.is_stated
        and all(result.checks.get(check) == "passed" for check in asked if check not in skip)
        and any(request.backend.describe(x).dtype not in WIDE for x in request.differentiated)
        and request.reads_only_its_arguments()
    )
