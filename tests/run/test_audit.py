"""The audit against the real driver. test_audit_rules.py covers what needs no GPU."""

import ctypes
import inspect
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradharness import (
    CheckFailed,
    allow_scalar,
    check,
    custom_vjp,
    guard,
    to_device,
    to_host,
)
from gradharness.core.leaves import Leaf
from gradharness.hooking.cupti import driver

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


@pytest.fixture(params=["torch", "jax", "cupy"])
def backend(request, backend_on):
    return backend_on(request.param)


@pytest.fixture
def x(backend):
    array = backend.put(Leaf("x", np.arange(1, 5, dtype="float32"), "float32"))
    backend.synchronize([array])
    return array


def peek(array):
    """The first element, read behind the framework's back."""
    address = (array.detach() if hasattr(array, "detach") else array).__cuda_array_interface__
    value, cuda, context = ctypes.c_float(), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    assert cuda.cuMemcpy(ctypes.byref(value), ctypes.c_void_p(address["data"][0]), 4) == 0
    return value.value


_lines, _first = inspect.getsourcelines(peek)
PEEK = (__file__, _first + len(_lines) - 2)


def places(failure):
    return [(f.check, f.file, f.line, f.count) for f in failure.value.result.findings]


def test_kernels_and_copies_are_counted(backend, x):
    def work():
        y = to_host(backend.xp.sin(backend.xp.cos(x)))
        backend.synchronize([y, to_device(y), to_device(y)])

    work()
    with guard(backend.name) as seen:
        work()
    counts = seen.result.audit["forward"]
    assert (counts.kernels, counts.device_to_host, counts.host_to_device) == (2, 1, 2)
    assert seen.events == []


def test_a_long_block_loses_no_record(backend, x):
    backend.xp.sin(x)
    with guard(backend.name) as outer:
        for _ in range(2):
            with guard(backend.name) as inner:
                backend.synchronize([backend.xp.sin(x) for _ in range(2000)])
    assert [seen.result.audit["forward"].kernels for seen in (inner, outer)] == [2000, 4000]


def test_kernels_that_still_run_when_a_trace_ends_leave_it_complete(backend):
    m = backend.put(Leaf("m", np.ones((4096, 4096), "float32"), "float32"))
    backend.synchronize([m @ m])
    for _ in range(5):
        with driver.tracing(trace := driver.Trace(lambda *_: None)):
            products = [m @ m for _ in range(20)]
        backend.synchronize(products)
        assert trace.incomplete is None


def test_capturing_a_cuda_graph_leaves_the_audit_complete():
    import torch

    x, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with guard("torch") as seen:
        with torch.cuda.graph(graph):
            (x * 2).clone()
        graph.replay()
    assert seen.result.audit["forward"].kernels >= 1


def test_copies_to_and_from_a_cuda_array_are_counted(backend_on):
    backend_on("cupy")
    from cupy.cuda import runtime, texture

    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    array, host = texture.CUDAarray(channel, 4, 2), np.ones((2, 4), "float32")
    with guard("cupy", allow={"host_read": "any"}) as seen:
        array.copy_from(host)
        array.copy_to(host)
    counts = seen.result.audit["forward"]
    assert (counts.device_to_host, counts.host_to_device) == (1, 1)
    assert [event.check for event in seen.events] == ["host_read"]


def test_a_batch_counts_as_its_copies():
    import torch

    x, out = torch.arange(64.0, device="cuda"), torch.zeros(64).pin_memory()
    stream, cuda = torch.cuda.Stream(), ctypes.CDLL("libcuda.so.1")
    torch.cuda.synchronize()
    words = ctypes.c_size_t * 4
    targets, sources = (words(*(a.data_ptr() + 64 * i for i in range(4))) for a in (out, x))
    in_stream_order = (ctypes.c_int * 6)(1)  # a CUmemcpyAttributes
    batch = targets, sources, words(4, 4, 4, 4), ctypes.c_size_t(4)
    attributes = in_stream_order, words(0), ctypes.c_size_t(1)
    with guard("torch", allow={"host_read": "any"}) as seen:
        status = cuda.cuMemcpyBatchAsync_v2(
            *batch, *attributes, ctypes.c_void_p(stream.cuda_stream)
        )
    assert (status, out[::16].tolist()) == (0, [0, 16, 32, 48])
    assert seen.result.audit["forward"].device_to_host == len(seen.events) == 4


def test_a_read_that_no_hook_saw_is_found_at_its_line(backend, x):
    with pytest.raises(CheckFailed, match="cuMemcpy") as failure, guard(backend.name):
        assert [peek(x) for _ in range(3)] == [1, 1, 1]
    assert places(failure) == [("host_read", *PEEK, 3)]


def test_reads_that_were_seen_or_permitted_do_not_hide_it(backend, x):
    with guard(backend.name, allow={"host_read": 2}) as seen:
        to_host(x * 2)
        with allow_scalar():
            peek(x), float(x[0])
        float(x.sum()) + peek(x)
    assert [(e.file, e.line) == PEEK for e in seen.events] == [False, True]


def test_it_goes_to_the_guard_of_the_thread_that_read(backend, x):
    def read():
        with guard(backend.name, allow={"host_read": 1}) as own:
            peek(x)
        return own

    with ThreadPoolExecutor(1) as pool, guard(backend.name, allow={"host_read": 1}) as seen:
        own = pool.submit(read).result()
        pool.submit(peek, x).result()
    assert (len(own.events), len(seen.events)) == (1, 1)


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_check_finds_it_in_the_backward_pass(backend_on, name):
    double = custom_vjp(lambda a: a * 2)
    double.backward(lambda g, a: (peek(g), g * 2)[1])
    x = backend_on(name).put(Leaf("x", np.ones(3, "float32"), "float32"))
    with pytest.raises(CheckFailed) as failure:
        check(double, x)
    result = failure.value.result
    assert places(failure) == [("host_read", *PEEK, 1)]
    assert result.findings[0].phase == "backward"
    assert [result.audit[phase].device_to_host for phase in ("forward", "backward")] == [0, 1]


def test_cupys_own_runtime_is_no_way_round(backend_on):
    import cupy

    x, out = cupy.ones(2, "float32"), np.zeros(2, "float32")
    with pytest.raises(CheckFailed, match="copy_to_host"), guard("cupy"):
        x.data.copy_to_host(out.ctypes.data, out.nbytes)


def test_a_copy_on_jaxs_own_thread_is_found(backend_on):
    x = backend_on("jax").xp.ones(3) * 2
    with pytest.raises(CheckFailed, match="host_read"), guard("jax"):
        x._single_device_array_to_np_array_did_copy()


def test_a_copy_in_a_cuda_graph_is_found_when_it_is_replayed():
    import torch

    x, out = torch.ones(3, device="cuda"), torch.zeros(3).pin_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out.copy_(x * 2, non_blocking=True)
    with pytest.raises(CheckFailed, match=r"graph.replay\(\)"), guard("torch"):
        graph.replay()


def test_moves_and_their_gradients_raise_no_alarm(backend, x):
    result = check(lambda a: to_device(to_host(a * a) * 3), x)
    assert [event for event in result.events if not event.note] == []
    assert result.audit["backward"].device_to_host >= 1


def test_first_calls_and_linear_algebra_raise_no_alarm(backend):
    m = backend.put(Leaf("m", np.eye(131, dtype="float32"), "float32"))
    with guard(backend.name) as seen:
        backend.synchronize(backend.xp.linalg.eigh(m @ m.T + m))
    assert seen.events
    assert all(event.note for event in seen.events)


def run_alone(code):
    """A profiler keeps CUPTI for good, so each of these needs a process of its own."""
    start = """
        import sys, torch
        from gradharness import guard
        x = torch.ones(3, device="cuda")
        def profiled():
            with torch.profiler.profile() as profile:
                x * 2
                torch.cuda.synchronize()
            assert any(event.device_type.name == "CUDA" for event in profile.events())
    """
    source = textwrap.dedent(start) + textwrap.dedent(code)
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_the_profiler_works_after_a_guard_and_a_guard_after_the_profiler():
    warned = run_alone("""
        for audited in (True, False):
            with guard("torch") as seen:
                x * 2
            assert bool(seen.result.audit) == audited
            profiled()
    """)
    assert "a profiler in this process holds CUPTI" in warned


def test_the_profiler_works_inside_a_guard():
    warned = run_alone("""
        with guard("torch") as seen:
            profiled()
        assert seen.result.audit is None
    """)
    assert "a profiler took CUPTI over" in warned


def test_without_cupti_the_guard_says_so():
    warned = run_alone("""
        sys.modules["cupti"] = None
        with guard("torch", allow={"host_read": 1}) as seen:
            x.sum().item()
        assert seen.result.audit is None and len(seen.events) == 1
    """)
    assert "not audited" in warned
    assert "cupti-python" in warned


def test_the_copies_of_every_thread_are_counted_though_one_keeps_the_gil():
    """Callbacks in Python would deadlock only now and then, so test_callbacks.py rules them out."""
    run_alone("""
        import ctypes, faulthandler
        from concurrent.futures import ThreadPoolExecutor
        faulthandler.dump_traceback_later(90, exit=True)
        def upload(library):
            cuda, context = library("libcuda.so.1"), ctypes.c_void_p()
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            cuda.cuCtxSetCurrent(context)
            target, size = ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(4)
            for _ in range(30):
                assert cuda.cuMemcpyHtoDAsync_v2(target, bytes(4), size, None) == 0
        for _ in range(200):  # Each new thread asks for a buffer.
            with guard("torch") as seen, ThreadPoolExecutor(3) as pool:
                list(pool.map(upload, [ctypes.PyDLL, ctypes.CDLL, ctypes.CDLL]))
            assert seen.result.audit["forward"].host_to_device == 90
    """)


def test_no_thread_is_left_in_a_callback_when_a_trace_ends():
    """One that is can crash the process, depending on what becomes of the memory CUPTI freed."""
    run_alone("""
        import faulthandler, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from gradharness.hooking.cupti import driver
        faulthandler.dump_traceback_later(90, exit=True)
        entered, done, inside, left_behind = threading.Event(), threading.Event(), set(), []
        def linger(call_id, _):
            inside.add(call_id)
            entered.set()
            time.sleep(0.02)
            inside.remove(call_id)
        def copy():
            while not done.is_set():
                x.cpu()
        with ThreadPoolExecutor(2) as pool:
            threads = [pool.submit(copy) for _ in range(2)]
            for _ in range(50):
                entered.clear()
                with driver.tracing(driver.Trace(linger)):
                    entered.wait()
                left_behind += inside.copy()
            done.set()
        assert [thread.exception() for thread in threads] == [None, None]
        assert not left_behind
    """)


def test_without_a_compiler_the_guard_says_so():
    warned = run_alone("""
        import os
        os.environ["CC"] = "no-such-compiler"
        with guard("torch", allow={"host_read": 1}) as seen:
            x.sum().item()
        assert seen.result.audit is None and len(seen.events) == 1
    """)
    assert "not audited" in warned
    assert "no-such-compiler" in warned
