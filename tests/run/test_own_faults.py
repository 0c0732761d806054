"""An exception that gradharness causes is reported as its own, not at the user's line."""

import inspect
import json
from contextlib import contextmanager

import numpy as np
import pytest

from gradharness import check
from gradharness.backends import get_backend
from gradharness.checks.runner import CHECKS
from gradharness.core.errors import HarnessError
from gradharness.hooking.patching import patched
from gradharness.run import own_faults, trial
from tests.checks.numeric import failed, result_of

X = np.ones(3, np.float32)


def test_a_backend_that_cannot_run_anything(monkeypatch):
    monkeypatch.setattr(trial, "require_working", inspect.unwrap(own_faults.require_working))
    monkeypatch.setattr(get_backend("numpy", "sim"), "vjp", lambda f, primals: [][0])
    with pytest.raises(HarnessError, match=r"x \* x cannot be differentiated.*IndexError"):
        check(lambda x: x + x, X)


def test_a_hook_that_breaks_one_function(monkeypatch):
    backend = get_backend("numpy", "sim")
    hooks = backend.hooks

    @contextmanager
    def broken_hooks():
        with hooks(), patched(json, "JSONDecoder", lambda _: None):
            yield

    def f(x):
        return x * json.loads("2", strict=False)

    assert check(f, X).outcome == "passed"
    monkeypatch.setattr(backend, "hooks", broken_hooks)
    with pytest.raises(HarnessError, match="under the guards it raises TypeError"):
        check(f, X)


def test_a_check_that_raises(monkeypatch):
    monkeypatch.setitem(CHECKS, "layout", lambda trial: {}["key"])
    with pytest.raises(HarnessError, match="fault in gradharness"):
        check(lambda x: x * x, X)


@pytest.mark.parametrize("failing_calls", [1, 100])
def test_the_users_own_exception_stays_theirs(failing_calls):
    calls = []

    def f(x):
        calls.append(x)
        return x * json.loads("{" if len(calls) <= failing_calls else "2")

    result = result_of(f, X)
    assert failed(result) == {"error"}
    assert (result.findings[0].file, result.findings[0].fault) == (__file__, "code")
