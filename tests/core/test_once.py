"""What is made on first use, when several threads are first together."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from gradharness.core.once import once

FIRST_GUARDS = """
import faulthandler, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from gradharness import guard, to_device

faulthandler.dump_traceback_later(120, exit=True)
sys.setswitchinterval(1e-5)
name, device = sys.argv[1:]
barrier = threading.Barrier(4)

def work(_):
    barrier.wait()
    with guard(name, device=device, allow={"host_read": 1}) as seen:
        host = np.ones(3, "float32")
        x = to_device(sys.modules["torch"].from_numpy(host) if name == "torch" else host)
        float((x * 2).sum())
    return len(seen.events), seen.result.audit is not None

with ThreadPoolExecutor(4) as pool:
    print(*pool.map(work, range(4)))
"""


def test_threads_that_come_together_get_one_result():
    @once
    def make(key):
        time.sleep(0.05)
        return object()

    with ThreadPoolExecutor(6) as pool:
        made = list(pool.map(make, "ababab"))
    assert made == [make("a"), make("b")] * 3
    assert make("a") is not make("b")


def test_a_failure_is_not_kept():
    make = once(mock.Mock(side_effect=[KeyError, "made"]))
    with pytest.raises(KeyError):
        make()
    assert (make(), make()) == ("made", "made")


@pytest.mark.gpu
def test_several_threads_may_enter_the_first_guard_of_a_process(backend):
    command = [sys.executable, "-c", FIRST_GUARDS, backend.name, backend.device]
    done = subprocess.run(command, capture_output=True, text=True)
    each = str((1, backend.device == "cuda"))
    assert done.stdout == " ".join([each] * 4) + "\n", done.stderr


def test_cupti_is_loaded_by_one_thread():
    script = """
import ctypes, sys, time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from gradharness.hooking.cupti import driver

sys.modules["cupti"] = package = mock.MagicMock()
package.cupti.get_timestamp.side_effect = lambda: time.sleep(0.2)

def trace(_):
    with driver.tracing(driver.Trace(print)):
        pass

with mock.patch.object(driver, "Callbacks"):
    with mock.patch.object(ctypes, "CDLL") as load, ThreadPoolExecutor(4) as pool:
        calls = "Subscribe ActivityRegisterCallbacks ActivityFlushAll ActivityGetNumDroppedRecords"
        load.return_value.configure_mock(**{f"cupti{c}.return_value": 0 for c in calls.split()})
        list(pool.map(trace, range(4)))
print(package.cupti.get_timestamp.call_count)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"
