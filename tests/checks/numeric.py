"""Helpers for the tests of the numeric checks."""

from dataclasses import replace

import numpy as np

from gradharness import CheckFailed, NotVerified, check, custom_vjp
from gradharness.checks.runner import run
from gradharness.core.dtypes import round_to
from gradharness.core.leaves import Leaf
from gradharness.run.problem import Function, Policy, Problem


def result_of(f, *args, **keywords):
    """What `check` found, whether it raised or not."""
    try:
        return check(f, *args, **keywords)
    except (CheckFailed, NotVerified) as failure:
        return failure.result


def leaf(values, dtype="float32", path="x", **details):
    return Leaf(path, round_to(values, dtype), dtype, **details)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def solve(backend, f, *leaves, reference=None, drawn=False, **policy):
    """Run `f` as a case would be run. `leaves` may be plain values, for one float32 leaf."""
    leaves = [x if isinstance(x, Leaf) else leaf(x) for x in leaves]
    subject = Function(backend, lambda arrays: f(*arrays))
    truth = subject if reference is None else replace(subject, call=lambda a: reference(*a))
    policy = Policy(**policy)
    return run(Problem(subject, truth, leaves, policy.for_fuzzing() if drawn else policy))


def with_rule(forward, rule):
    function = custom_vjp(lambda x: forward(x))
    function.backward(rule)
    return function


def failed(result):
    return {finding.check for finding in result.findings}


def said(result):
    return "\n".join(report.message for report in (*result.findings, *result.remarks))
