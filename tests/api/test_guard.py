import asyncio
import inspect
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

from gradharness import CheckFailed, accelerator, allow_scalar, custom_vjp, guard, to_host
from gradharness.core.errors import GuardDisarmed
from gradharness.core.leaves import Leaf
from gradharness.hooking.recorder import Recorder, listening

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:nothing ran on the device")]


@pytest.fixture
def x(backend):
    return backend.put(Leaf("x", np.arange(1, 5, dtype="float32"), "float32"))


@pytest.fixture
def guarded(backend):
    return lambda **allow: guard(backend.name, device=backend.device, allow=allow)


def checks(seen):
    return [event.check for event in seen.events]


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def hooks_are_in(x):
    recorder = Recorder()
    with listening(recorder):
        x[0]
    return bool(recorder.events)


def test_clean_code_passes(guarded, x, backend):
    with guarded() as seen:
        (x[1:] * 2).sum()
    assert seen.events == []
    assert (seen.result.outcome, seen.result.device) == ("passed", backend.device)


def test_the_block_runs_on_and_then_fails_at_each_line(guarded, x):
    def step():
        with guarded():
            lines.append(next_line())
            total = float(x.sum())
            lines.append(next_line())
            [x[i] for i in range(4)]
        return total

    lines = []
    with pytest.raises(CheckFailed, match=r"total = float\(x.sum\(\)\)") as failure:
        step()
    found = {(f.check, f.file, f.line, f.count) for f in failure.value.result.findings}
    assert found == {("host_read", __file__, lines[0], 1), ("scalar_index", __file__, lines[1], 4)}
    assert pickle.loads(pickle.dumps(failure.value)).result == failure.value.result


@pytest.mark.parametrize(("allowed", "fails"), [(0, True), (1, True), (2, False), ("any", False)])
def test_an_allowance_is_a_limit(guarded, x, allowed, fails):
    with pytest.raises(CheckFailed) if fails else nullcontext(), guarded(host_read=allowed) as seen:
        float(x.sum()), float(x.max())
    assert checks(seen) == ["host_read"] * 2


def test_what_is_done_on_purpose_is_no_event(guarded, x):
    with guarded() as seen:
        to_host(x * 2)
        with allow_scalar():
            float(x[0])
    assert seen.events == []


def test_one_guard_serves_again_and_inside_itself(guarded, x):
    one = guarded(scalar_index=2)
    for _ in range(2):
        with one as outer:
            with one as inner:
                x[0]
            x[1]
        assert (len(outer.events), len(inner.events)) == (2, 1)


def test_an_inner_allowance_does_not_excuse_the_outer_guard(guarded, x):
    with pytest.raises(CheckFailed), guarded(), guarded(scalar_index="any") as inner:
        x[0]
    assert inner.result.outcome == "passed"


def test_a_decorated_function_is_guarded_on_each_call(guarded, x):
    @guarded(scalar_index=1)
    def first(n):
        return len([x[i] for i in range(n)])

    assert (first(1), first(n=1), first.__name__) == (1, 1, "first")
    with pytest.raises(CheckFailed):
        first(2)


def test_a_decorated_coroutine_is_guarded_while_it_runs(guarded, x):
    @guarded()
    async def step():
        await asyncio.sleep(0)
        return x[0]

    with pytest.raises(CheckFailed):
        asyncio.run(step())


def test_code_that_would_run_after_the_guard_is_refused():
    def steps():
        yield

    for late in (steps, dict):
        with pytest.raises(TypeError, match="guard the code that uses it"):
            guard("numpy")(late)


def test_a_worker_thread_is_watched(guarded, x):
    with ThreadPoolExecutor(1) as pool, guarded(host_read="any") as seen:
        pool.submit(lambda: float(x.sum())).result()
    assert checks(seen) == ["host_read"]


def test_threads_that_share_a_guard_each_see_their_own_events(guarded, x):
    shared, barrier = guarded(scalar_index="any", host_read="any"), threading.Barrier(3, timeout=60)

    def work(n):
        with shared as seen:
            barrier.wait()
            [float(x[i]) for i in range(n)]
            barrier.wait()
        return len(seen.events)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [0, 1, 3])) == [0, 2, 6]
    assert not hooks_are_in(x)


def test_a_guard_outlives_the_thread_that_armed_it(guarded, x):
    entered, may_leave = threading.Event(), threading.Event()

    def first():
        with guarded():
            x * 2
            entered.set()
            may_leave.wait(60)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(first)
        entered.wait(60)
        with guarded(scalar_index=1, host_read=1) as seen:
            may_leave.set()
            running.result()
            float(x[0])
    assert checks(seen) == ["scalar_index", "host_read"]
    assert not hooks_are_in(x)


@pytest.mark.parametrize("kind", [KeyError, StopIteration, KeyboardInterrupt])
def test_the_users_exception_wins_and_no_hook_stays(guarded, x, kind):
    error = kind("mine")

    @guarded()
    def step():
        assert hooks_are_in(x)
        raise error

    with pytest.raises(kind) as raised:
        step()
    assert raised.value is error
    assert not hooks_are_in(x)
    if isinstance(error, Exception):
        assert "scalar_index" in error.__notes__[0]


def test_a_rule_that_returns_the_wrong_dtype_fails(guarded, x, backend):
    double = custom_vjp(lambda a: a * 2)
    double.backward(lambda g, a: backend.xp.astype(g * 2, backend.xp.float16))
    with pytest.raises(CheckFailed) as failure, guarded():
        backend.vjp(lambda arrays: [double(*arrays)], [x])[1]([x])
    assert [finding.check for finding in failure.value.result.findings] == ["dtype"]


def test_hooks_that_do_not_fire_are_not_trusted(guarded, backend, monkeypatch):
    monkeypatch.setattr(backend, "hooks", contextmanager(lambda: (yield)))
    with pytest.raises(GuardDisarmed), guarded():
        pytest.fail("the block ran unwatched")


@pytest.mark.parametrize("name", ["torch", "jax", "numpy"])
def test_arrays_on_sim_are_watched_whatever_auto_means(backend_on, name):
    x = backend_on(name).xp.ones(3, device=accelerator(name, "sim"))
    with guard(name, allow={"scalar_index": 1, "host_read": 1}) as seen:
        float(x[0])
    assert checks(seen) == ["scalar_index", "host_read"]


@pytest.mark.parametrize("name", ["torch", "numpy"])
def test_a_block_that_stays_on_the_host_is_warned_of(backend_on, name):
    backend, values = backend_on(name), np.ones(3, "float32")
    host, device = (backend.put(Leaf("x", values, "float32", p)) for p in ("host", "device"))
    idle = pytest.warns(UserWarning, match="nothing ran on the device")
    with idle as caught, guard(name, device=backend.device):
        float(host[0] * 2)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"), guard(name, device=backend.device):
        device * 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"backend": print}, "the name of a backend"),
        ({"backend": "tf"}, "unknown backend"),
        ({"device": "tpu"}, "unknown device"),
        ({"allow": ["host_read"]}, "maps guards to counts"),
        ({"allow": {"host_reads": 1}}, "expected one of"),
        *(({"allow": {"transfer": bad}}, "a count") for bad in (-1, 1.5, True, "all", None)),
    ],
)
def test_bad_arguments_are_named(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        guard(**{"backend": "numpy"} | arguments).__enter__()
