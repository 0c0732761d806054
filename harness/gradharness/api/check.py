"""`check`: every check and guard in one call, on the user's own function and arrays."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from gradharness.api.call_arrays import Call, argument_names, contents
from gradharness.api.check_options import (
    by_name,
    kept_on_host,
    read_checks,
    read_device,
    read_policy,
    read_writes,
    with_domains,
    with_respect_to,
)
from gradharness.api.hints import notes_on_closures, notes_on_failure, notes_on_fixed_values
from gradharness.api.ranks import lacks_devices, read_ranks, with_devices_for_its_mesh
from gradharness.api.scalars import with_scalars_checked
from gradharness.api.session import concluded
from gradharness.backends import backend_for, backend_named
from gradharness.backends.inspection import Part
from gradharness.checks.runner import run
from gradharness.core.errors import CheckFailed, HarnessError, NotVerified
from gradharness.core.leaves import Leaf
from gradharness.core.names import CHECK_NAMES, CheckName
from gradharness.core.results import Result
from gradharness.core.source_lines import Site, user_site
from gradharness.hooking.recorder import quiet
from gradharness.report.text import explain
from gradharness.run.by_design import by_design
from gradharness.run.capture import capture
from gradharness.run.distributed import distributed
from gradharness.run.problem import Policy, Problem

_NOT_THE_USERS = "This is a fault in gradharness, not in the code under test."

# A check seeds the random generators and changes the framework's settings, which all threads share.
one_at_a_time = threading.RLock()


def check(
    f: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    device: str = "auto",
    backend: str | None = None,
    reference: Callable[..., Any] | None = None,
    derivative_of: Callable[..., Any] | None = None,
    added_loss: Callable[..., Any] | None = None,
    writes: str | int | Collection[str | int] = (),
    wrt: str | int | Collection[str | int] | None = None,
    host: str | int | Collection[str | int] = (),
    domain: Mapping[str, str] | None = None,
    checks: str | Collection[str] = (),
    skip: str | Collection[str] | Mapping[str, str] = (),
    allow: Mapping[str, int | Literal["any"]] | Literal["any"] | None = None,
    tolerance: Mapping[str, float] | None = None,
    seed: int = 0,
    ranks: int | Mapping[str, int] | None = None,
    placements: Mapping[str, object] | None = None,
    axis_type: str = "auto",
) -> Result:
    """Check the value and the gradient of `f(*args, **kwargs)`, with the device guards on.

    Copies of the arrays in the arguments, and in `f` if it is a module, are put on the device.
    Returns only a pass. Raises `CheckFailed` if a check fails, and `NotVerified` if the gradient,
    or a check named in `checks`, could not be verified.

    Args:
        device: "cuda", "sim", "cpu" (no guards), or "auto" for the GPU if there is one.
        backend: by default, the framework whose arrays are given.
        reference: a plain function with the same arguments, for an `f` that has no float64.
        derivative_of: a plain function whose derivative the gradient must be, if that is not f.
        added_loss: a plain function for a loss whose gradient f's rules add to every other.
        writes: the arguments that f or its rules may overwrite, or "cotangent".
        wrt: the arguments (by name or position) or leaves to differentiate. By default that is
            every floating-point array, unless only some tensors have `requires_grad`.
        host: the arguments or leaves that stay on the host, as the lengths of sequences must.
        domain: for matrices that must stay "symmetric", "spd", "lower" or "upper", by name.
        checks: further ones, of "forward_mode", "second_order", "compiled", "batched",
            "autocast", "second_device" and "sync".
        skip: checks to leave out, with the reason if it is a mapping.
        allow: how many events a guard lets pass, or "any".
        tolerance: "rtol" and "atol", in place of those derived from the dtype.
        seed: for f's random numbers and for the check's own.
        ranks: how many ranks or devices f runs on, or the size of each named axis of their mesh.
        placements: for arrays and "output", by name: "replicate", "shard(axis)" or "partial".
        axis_type: of the JAX mesh that `ranks` names, "auto" or "explicit".
    """
    __tracebackhide__ = True
    with one_at_a_time:
        started, site, kwargs = time.perf_counter(), user_site(), kwargs or {}
        try:
            asked = read_checks(checks)
            policy = read_policy(asked, skip, allow, tolerance, seed)
            options = backend, reference, wrt, host, domain, derivative_of, added_loss, writes
            call, problem = pose(f, args, kwargs, policy, device, *options)
            mesh = read_ranks(ranks, placements, axis_type, call.backend)
            if device == "auto" and lacks_devices(call, mesh):
                call, problem = pose(f, args, kwargs, policy, "sim", *options)
            problem = distributed(problem, mesh) if mesh else problem
        except (TypeError, ValueError) as error:
            raise error.with_traceback(None) from None

        problem, result = with_devices_for_its_mesh(run_checks, problem)
        remarks = [*result.remarks, *notes_on_closures(call), *notes_on_failure(result, call, args)]
        if wrt is None:
            result = with_scalars_checked(result, problem, call, args, kwargs, site)
            arguments = dict(zip(argument_names(f, len(args)), args, strict=True)) | dict(kwargs)
            remarks += notes_on_fixed_values(call, arguments, {x.path for x in result.leaves})
    result = replace(result, remarks=remarks, seconds=time.perf_counter() - started)
    return only_a_pass(result, asked, site)


def pose(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    policy: Policy,
    device: str = "auto",
    backend: str | None = None,
    reference: Callable[..., Any] | None = None,
    wrt: object = None,
    host: object = (),
    domain: Mapping[str, str] | None = None,
    derivative_of: Callable[..., Any] | None = None,
    added_loss: Callable[..., Any] | None = None,
    writes: object = (),
) -> tuple[Call, Problem]:
    """Turn a call into a problem. Raise `TypeError` or `ValueError` for a wrong argument."""
    given = {"reference": reference, "derivative_of": derivative_of, "added_loss": added_loss}
    plain = {name: _callable(name, g) for name, g in given.items() if g is not None}
    with quiet():
        call = _find_arrays(f, args, kwargs, backend, read_device(device), plain.values())
        names = argument_names(f, len(args))
        wrt, host = by_name("wrt", wrt, names), by_name("host", host, names)
        leaves = kept_on_host(host, with_domains(domain or {}, _leaves(call, wrt, bool(plain))))
    policy = replace(policy, writes=read_writes(by_name("writes", writes, names), leaves))
    subject, others = call.function(), {name: call.function(g) for name, g in plain.items()}
    problem = Problem(subject, others.get("reference", subject), leaves, policy)
    return call, by_design(problem, others.get("derivative_of"), others.get("added_loss"))


def only_a_pass(result: Result, asked: Collection[CheckName], site: Site | None) -> Result:
    """Conclude a call of `check`: return its result if that is a pass, and otherwise raise."""
    __tracebackhide__ = True
    not_run = _not_run(result, asked)
    if not_run and result.outcome == "passed":
        result = replace(result, outcome="inconclusive", reason="\n".join(not_run))
    elif not_run:  # Accepting a finding must not make this a pass.
        lacking = [name for name in asked if result.checks.get(name) == "not_applicable"]
        result = replace(result, checks=result.checks | dict.fromkeys(lacking, "inconclusive"))
    result = concluded(result, "check", site)
    if result.outcome == "failed":
        raise CheckFailed(explain(result), result)
    if result.outcome in ("passed", "known"):
        return replace(result, outcome="passed")
    lines = not_run
    if result.reason and result.reason != "\n".join(not_run):
        lines = [f"the gradient is not verified ({result.outcome}): {result.reason}", *not_run]
    if result.outcome == "skipped" and result.device == "sim":
        lines.append("This may be a limit of the simulated device, which a real GPU does not have.")
    raise NotVerified("\n".join(lines), result)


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
    plain: Collection[Callable[..., Any]],
) -> Call:
    everything = [args, kwargs, contents(_callable("f", f))[0]]
    backend = backend_for(everything, device) if name is None else backend_named(name, device)
    call = backend and Call.with_closures(backend, f, args, kwargs, plain)
    if not call or not call.arrays.arrays:
        raise TypeError(
            f"check needs a {name or 'NumPy, CuPy, torch or JAX'} array among the arguments, "
            "as in check(f, x); a Python number is not differentiated"
        )
    return call


def _leaves(call: Call, wrt: object, has_reference: bool) -> list[Leaf]:
    leaves = capture(call.arrays, call.backend)
    for index, (leaf, array) in enumerate(zip(leaves, call.arrays.arrays, strict=True)):
        if leaf.path in call.closed_over:
            # A reference may close over its own copy of a weight, which f's would not move.
            varies = leaf.grad and (wrt is not None or (array.requires_grad and not has_reference))
            leaves[index] = replace(leaf, grad=varies, state=leaf.state or not varies)
    if wrt is not None:
        leaves = with_respect_to(wrt, leaves)
    elif fixed := call.lacking_requires_grad():
        leaves = [replace(leaf, grad=leaf.grad and leaf.path not in fixed) for leaf in leaves]
    if not any(leaf.grad for leaf in leaves):
        arrays = ", ".join(f"{leaf.path} ({leaf.dtype})" for leaf in leaves[:8])
        raise ValueError(f"there is no floating-point array to differentiate among {arrays}")
    return leaves


def _not_run(result: Result, asked: Collection[CheckName]) -> list[str]:
    return [
        f"{remark.check} was not checked: {remark.message}"
        for remark in result.remarks
        if remark.status == "not_applicable" and remark.check in asked
    ]


def run_checks(problem: Problem, only: Collection[CheckName] = CHECK_NAMES) -> Result:
    """Run the checks. They report whatever the user's code raises, so an exception is ours."""
    try:
        return run(problem, only, _write_case)
    except HarnessError as error:
        error.add_note(_NOT_THE_USERS)
        raise
    except Exception as error:
        raise HarnessError(f"{type(error).__name__}: {error}\n{_NOT_THE_USERS}") from error


def _write_case(part: Part, problem: Problem, check: CheckName) -> Path | None:
    from gradharness.cases.culprit_case import write_culprit_case  # The schema is slow to import.

    return write_culprit_case(part, problem, check)
