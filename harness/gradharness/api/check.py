"""`check`: every check and guard in one call, on the user's own function and arrays."""

import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from gradharness.api.call_arrays import Call, argument_names, contents
from gradharness.api.check_options import (
    kept_on_host,
    read_device,
    read_policy,
    with_domains,
    with_respect_to,
)
from gradharness.api.hints import on_failures, on_what_is_held_fixed
from gradharness.backends import backend_for, backend_named
from gradharness.checks.runner import run
from gradharness.core.errors import CheckFailed
from gradharness.core.leaves import Leaf
from gradharness.core.results import Result
from gradharness.hooking.recorder import quiet
from gradharness.report.text import explain
from gradharness.run.capture import capture, unmarked
from gradharness.run.problem import Policy, Problem


class NotVerified(UserWarning):
    """`check` found nothing wrong, but could not do all that it was asked to."""


def check(
    f: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    device: str = "auto",
    backend: str | None = None,
    reference: Callable[..., Any] | None = None,
    wrt: str | Collection[str] | None = None,
    host: str | Collection[str] = (),
    domain: Mapping[str, str] | None = None,
    checks: str | Collection[str] = (),
    skip: str | Collection[str] | Mapping[str, str] = (),
    allow: Mapping[str, int | Literal["any"]] | None = None,
    tolerance: Mapping[str, float] | None = None,
    seed: int = 0,
) -> Result:
    """Check the value and the gradient of `f(*args, **kwargs)`, with the device guards on.

    Copies of the arrays in the arguments, and in `f` if it is a module, are put on the device.
    Raises `CheckFailed` if a check fails, and warns if the result is not a pass either.

    Args:
        device: "cuda", "sim", "cpu" (no guards), or "auto" for the GPU if there is one.
        backend: by default, the framework whose arrays are given.
        reference: a plain function with the same arguments, for an `f` that has no float64.
        wrt: the arguments or leaves to differentiate. By default that is every floating-point
            array, unless some tensors have `requires_grad` and others do not.
        host: the arguments or leaves that stay on the host, as the lengths of sequences must.
        domain: for matrices that must stay "symmetric", "spd", "lower" or "upper", by name.
        checks: further ones, of "forward_mode", "second_order", "compiled" and "batched".
        skip: checks to leave out, with the reason if it is a mapping.
        allow: how many events a guard lets pass, or "any".
        tolerance: "rtol" and "atol", in place of those derived from the dtype.
        seed: for f's random numbers and for the check's own.
    """
    __tracebackhide__ = True
    started = time.perf_counter()
    try:
        policy = read_policy(checks, skip, allow, tolerance, seed)
        with quiet():
            call = _take_apart(f, args, kwargs or {}, backend, read_device(device))
            leaves = kept_on_host(host, with_domains(domain or {}, _leaves(call, wrt)))
        subject = call.function()
        truth = subject if reference is None else call.function(_callable("reference", reference))
    except (TypeError, ValueError) as error:
        raise error.with_traceback(None) from None
    result = run(Problem(subject, truth, leaves, policy))
    arguments = dict(zip(argument_names(f, len(args)), args, strict=True)) | dict(kwargs or {})
    held_fixed = on_what_is_held_fixed(call, arguments) if wrt is None else ()
    remarks = [*result.remarks, *held_fixed, *on_failures(result, call, args)]
    result = replace(result, remarks=remarks, seconds=time.perf_counter() - started)
    if result.outcome == "failed":
        raise CheckFailed(explain(result), result)
    for shortfall in _shortfalls(result, policy):
        warnings.warn(shortfall, NotVerified, stacklevel=2)
    return result


def _callable(name: str, f: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError(f"{name} must be a function or a module, not a {type(f).__name__}")
    return f


def _take_apart(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    name: str | None,
    device: str,
) -> Call:
    everything = [args, kwargs, contents(_callable("f", f))[0]]
    backend = backend_for(everything, device) if name is None else backend_named(name, device)
    if backend is None or not (call := Call.of(backend, f, args, kwargs)).arrays.arrays:
        raise TypeError(
            f"check needs a {name or 'NumPy, CuPy, torch or JAX'} array among the arguments, "
            "as in check(f, x); a Python number is not differentiated"
        )
    return call


def _leaves(call: Call, wrt: object) -> list[Leaf]:
    leaves = capture(call.arrays, call.backend)
    if wrt is not None:
        leaves = with_respect_to(wrt, leaves)
    elif fixed := unmarked(call.arrays):
        leaves = [replace(leaf, grad=leaf.grad and leaf.path not in fixed) for leaf in leaves]
    if not any(leaf.grad for leaf in leaves):
        arrays = ", ".join(f"{leaf.path} ({leaf.dtype})" for leaf in leaves[:8])
        raise ValueError(f"there is no floating-point array to differentiate among {arrays}")
    return leaves


def _shortfalls(result: Result, policy: Policy) -> Iterator[str]:
    if result.outcome != "passed":
        way_out = '; device="cpu" may be able to' if result.outcome == "skipped" else ""
        yield f"the gradient is not verified ({result.outcome}): {result.reason}{way_out}"
    for remark in result.remarks:
        if remark.status == "not_applicable" and remark.check in {"gradient", *policy.checks}:
            yield f"{remark.check} was not checked: {remark.message}"
