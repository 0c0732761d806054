"""Hooks on running a compiled program, which is how JAX runs every operation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax._src import pjit
from jax._src.interpreters import pxla

from gradharness.backends.jax.calls import current_site
from gradharness.backends.jax.crossings import Crossings
from gradharness.backends.jax.devices import watched_sides
from gradharness.backends.jax.jaxprs import constants
from gradharness.backends.jax.marks import News, RuleReport, Sighting, mark_p
from gradharness.backends.jax.programs import news_in
from gradharness.core.trees import Array
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import listeners, quiet

_NEWS = "_gradharness_news"  # kept on a lowered program, which JAX caches for as long as it is used
_news_of_executable: WeakKeyDictionary[Any, list[News]] = WeakKeyDictionary()


class Executions:
    count = 0  # of the programs that have run on a watched device
    callbacks = 0  # of the calls that programs have made to Python

    def __init__(self, crossings: Crossings) -> None:
        self._crossings = crossings

    def patches(self) -> Iterator[AbstractContextManager[None]]:
        yield patched(pxla, "lower_sharding_computation", self._lowered)
        yield patched(pxla.MeshComputation, "compile", _compiled)
        yield patched(pjit, "_pjit_call_impl_python", self._jitted)
        yield patched(jax.stages.Compiled, "__call__", self._compiled_ahead)
        yield patched(mark_p, "impl", lambda _: self._marked)
        # Without this, C++ would remember each program and run it again unseen.
        yield patched(pjit, "_get_fastpath_data", lambda _: lambda *_args, **_kwargs: None)

    def _marked(self, array: Array, *, news: News) -> Array:
        if isinstance(news, RuleReport) or self._crossings.on_device(array):
            news.tell()
        return array

    def _lowered(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
            with quiet():
                computation = original(jaxpr, *args, **kwargs)
            if any(map(self._crossings.on_device, constants(jaxpr))):
                operation = "compiling a function that closes over an array"
                Sighting("host_read", operation, current_site(), note=True).tell()
            setattr(computation, _NEWS, list(news_in(jaxpr)))
            options = computation.compile_args
            options["host_callbacks"] = list(map(_counted, options["host_callbacks"]))
            return computation

        return hook

    def _jitted(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*arrays: Any, **params: Any) -> Any:
            callbacks = Executions.callbacks
            with self._crossings.as_one():
                returned = original(*arrays, **params)
            results, executable, _, hoisted = returned
            self._ran(executable, [*hoisted, *arrays], results, callbacks)
            return returned

        return hook

    def _compiled_ahead(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
            callbacks = Executions.callbacks
            with self._crossings.as_one():
                results = original(compiled, *args, **kwargs)
            arrays = [*compiled._params.const_args, *jax.tree.leaves((args, kwargs))]
            self._ran(compiled._executable, arrays, jax.tree.leaves(results), callbacks)
            return results

        return hook

    def _ran(
        self, executable: Any, arrays: Sequence[Any], results: Sequence[Any], callbacks_before: int
    ) -> None:
        watched_sides().note_births(results)
        if not listeners():
            return
        witness = next((a for a in (*results, *arrays) if isinstance(a, jax.Array)), None)
        on_device = witness is None or self._crossings.on_device(witness)
        Executions.count += on_device
        used = (array for index, array in enumerate(arrays) if index in executable._kept_var_idx)
        self._crossings.carried(used, to_device=on_device)
        for news in _less_the_untaken(_news_of(executable), results, callbacks_before):
            if isinstance(news, RuleReport):
                news.tell()
            elif on_device:
                replace(news, site=news.site or current_site()).tell()


def _counted(callback: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*args: Any) -> Any:
        Executions.callbacks += 1
        return callback(*args)

    return counted


def _less_the_untaken(news: list[News], results: Sequence[Any], before: int) -> list[News]:
    """Which callback ran cannot be told, so those in branches are let off only if none did."""
    certain = [item for item in news if not (isinstance(item, Sighting) and item.conditional)]
    if len(certain) == len(news):
        return news
    jax.block_until_ready(results)
    jax.effects_barrier()
    return certain if Executions.callbacks == before else news


def _compiled(original: Callable[..., Any]) -> Callable[..., Any]:
    def hook(computation: Any, *args: Any, **kwargs: Any) -> Any:
        with quiet():  # Compiling for a GPU reads the results of trial kernels.
            executable = original(computation, *args, **kwargs)
        if hasattr(computation, _NEWS):
            _news_of_executable[executable.unsafe_call] = getattr(computation, _NEWS)
        return executable

    return hook


def _news_of(executable: Any) -> list[News]:
    """Of a program that was compiled ahead of the guard, little can be known."""
    call = executable.unsafe_call
    if call in _news_of_executable:
        return _news_of_executable[call]
    return [Sighting("host_read", "a callback")] if call.has_host_callbacks else []
