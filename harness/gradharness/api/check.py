"""`check`: every check and guard in one call, on the user's own function and arrays."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from gradharness.api.call_arrays import Call, argument_names, contents
from gradharness.api.check_options import (
    kept_on_host,
    read_checks,
    read_device,
    read_policy,
    with_domains,
    with_respect_to,
)
from gradharness.api.hints import notes_on_failure, notes_on_fixed_values
from gradharness.backends import backend_for, backend_named
from gradharness.checks.runner import run
from gradharness.core.errors import CheckFailed, HarnessError, NotVerified
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName
from gradharness.core.results import Result
from gradharness.hooking.recorder import quiet
from gradharness.report.text import explain
from gradharness.run.capture import capture, lacking_requires_grad
from gradharness.run.problem import Problem

_NOT_THE_USERS = "This is a fault in gradharness, not in the code under test."

# A check seeds the random generators and changes the framework's settings, which all threads share.
_one_at_a_time = threading.RLock()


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
    Returns only a pass. Raises `CheckFailed` if a check fails, and `NotVerified` if the gradient,
    or a check named in `checks`, could not be verified.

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
    with _one_at_a_time:
        started = time.perf_counter()
        try:
            asked = read_checks(checks)
            policy = read_policy(asked, skip, allow, tolerance, seed)
            with quiet():
                call = _find_arrays(f, args, kwargs or {}, backend, read_device(device))
                leaves = kept_on_host(host, with_domains(domain or {}, _leaves(call, wrt)))
            subject = truth = call.function()
            if reference is not None:
                truth = call.function(_callable("reference", reference))
        except (TypeError, ValueError) as error:
            raise error.with_traceback(None) from None

        result = _run(Problem(subject, truth, leaves, policy))
        arguments = dict(zip(argument_names(f, len(args)), args, strict=True)) | dict(kwargs or {})
        held_fixed = notes_on_fixed_values(call, arguments) if wrt is None else ()
        remarks = [*result.remarks, *held_fixed, *notes_on_failure(result, call, args)]
    result = replace(result, remarks=remarks, seconds=time.perf_counter() - started)
    if result.outcome == "failed":
        raise CheckFailed(explain(result), result)
    if reasons := _unverified(result, asked):
        message = "\n".join(reasons)
        if result.outcome == "passed":
            result = replace(result, outcome="inconclusive", reason=message)
        elif result.outcome == "skipped" and result.device == "sim":
            message += '\nA real GPU may be able to run f, or device="cpu", which has no guards.'
        raise NotVerified(message, result)
    return result


def _callable(name: str, f: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError(f"{name} must be a function or a module, not a {type(f).__name__}")
    return f


def _find_arrays(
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
    elif fixed := lacking_requires_grad(call.arrays):
        leaves = [replace(leaf, grad=leaf.grad and leaf.path not in fixed) for leaf in leaves]
    if not any(leaf.grad for leaf in leaves):
        arrays = ", ".join(f"{leaf.path} ({leaf.dtype})" for leaf in leaves[:8])
        raise ValueError(f"there is no floating-point array to differentiate among {arrays}")
    return leaves


def _unverified(result: Result, asked: Collection[CheckName]) -> list[str]:
    """Return the reasons why a result that has no finding is still not a pass."""
    reasons = [
        f"{remark.check} was not checked: {remark.message}"
        for remark in result.remarks
        if remark.status == "not_applicable" and remark.check in asked
    ]
    if result.outcome == "passed":
        return reasons
    return [f"the gradient is not verified ({result.outcome}): {result.reason}", *reasons]


def _run(problem: Problem) -> Result:
    """Run the checks. They report whatever the user's code raises, so an exception is ours."""
    try:
        return run(problem)
    except HarnessError as error:
        error.add_note(_NOT_THE_USERS)
        raise
    except Exception as error:
        raise HarnessError(f"{type(error).__name__}: {error}\n{_NOT_THE_USERS}") from error
