import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler

from gradharness.backends.jax.staging import executable_cache

pytestmark = pytest.mark.gpu


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The options of each program that reaches the compiler, from empty caches."""
    seen, original = [], compiler.backend_compile_and_load

    def spy(backend, module, executable_devices, options, host_callbacks):
        executable = original(backend, module, executable_devices, options, host_callbacks)
        seen.append(dict(options.env_option_overrides))
        return executable

    monkeypatch.setenv("GRADHARNESS_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "backend_compile_and_load", spy)
    return seen


@pytest.fixture
def in_a_new_process(x):
    def run():
        executable_cache._slot.cache_clear()
        assert jax.jit(lambda a: a * a + 17)(x).tolist() == [18, 21, 26, 33]

    return run


def test_a_program_is_compiled_once_across_processes(in_a_new_process, compilations):
    in_a_new_process()
    in_a_new_process()
    assert len(compilations) == 1


def test_a_damaged_file_is_replaced(in_a_new_process, compilations):
    in_a_new_process()
    (file,) = executable_cache.cache_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    in_a_new_process()
    in_a_new_process()
    assert len(compilations) == 2


@pytest.mark.parametrize("folder", ["off", "a file", "open to others"])
def test_without_a_folder_of_its_own_nothing_is_kept(
    folder, in_a_new_process, compilations, monkeypatch, tmp_path
):
    if folder == "off":
        monkeypatch.setenv("GRADHARNESS_CACHE", "")
    elif folder == "a file":
        (tmp_path / "jax").touch()
    else:
        (tmp_path / "jax").mkdir()
        (tmp_path / "jax").chmod(0o777)
    in_a_new_process()
    in_a_new_process()
    assert len(compilations) == 2


def test_the_oldest_programs_make_room(monkeypatch, tmp_path):
    (tmp_path / "jax").mkdir(mode=0o700)
    for age, name in enumerate(["new.xla", "old.xla", "notes.txt"]):
        (tmp_path / "jax" / name).write_bytes(b"123456")
        os.utime(tmp_path / "jax" / name, (100 - age, 100 - age))
    monkeypatch.setenv("GRADHARNESS_CACHE", str(tmp_path))
    monkeypatch.setattr(executable_cache, "_ON_DISK", 10)
    assert {file.name for file in executable_cache.cache_folder().iterdir()} == {
        "new.xla",
        "notes.txt",
    }


def test_the_compiled_check_gets_every_optimisation_in_both_passes(backend, x, compilations):
    _, pullback = backend.vjp(backend.compile(lambda arrays: [jnp.sin(arrays[0]) * 19]), [x])
    pullback([x])
    assert compilations == [{}, {}]


def test_the_users_own_calls_never_get_an_unoptimised_program(backend_on, compilations):
    backend, f = backend_on("jax"), jax.jit(lambda a: a * 23)
    a = jax.device_put(np.ones(2, np.float32), backend.accelerator)
    with backend.evaluating(0, wide=False):
        f(a)
    with jax.default_device(backend.accelerator):
        f(a)
    ours, theirs = compilations
    assert (ours["xla_gpu_autotune_level"], theirs) == (0, {})


@pytest.mark.parametrize("f", [jnp.tanh, jax.nn.sigmoid, jax.lax.erf, jnp.exp, jnp.expm1])
def test_compiling_quickly_moves_no_point_of_saturation(f, backend_on):
    backend = backend_on("jax")
    a = jax.device_put(np.float32([-110, -30, -18, -9, 9, 18, 30, 110]), backend.accelerator)
    with backend.evaluating(0, wide=False):
        quick = np.asarray(f(a))
    usual = np.asarray(f(a))
    for limit in (-1, 0, 1, np.inf):
        assert (quick == limit).tolist() == (usual == limit).tolist()


def test_a_value_that_is_computed_twice_equals_itself(backend):
    """The gradient of `max` looks for the elements that equal the maximum."""
    staged = backend.stage(lambda a: [(jnp.exp(a[0] * 1.1 + a[1]) * a[1] + 0.3).max(1)])
    for values in np.random.default_rng(0).normal(size=(20, 2, 3, 5)).astype(np.float32):
        outputs, pullback = backend.vjp(staged, jax.device_put([*values], backend.accelerator))
        assert np.isfinite(pullback(outputs)[0]).all()
