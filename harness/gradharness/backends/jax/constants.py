"""Giving the user's code a real array wherever it computes from constants alone, even in a trace.

It may keep such an array, in a cache or a counter, and a tracer is useless once its trace is over.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters.partial_eval import DynamicJaxprTrace

from gradharness.backends.jax.calls import gave_only_constants
from gradharness.hooking.patching import patched

_RECORDING = (
    "process_primitive",
    "process_custom_jvp_call",
    "process_custom_vjp_call",
    "stage_value",
)


@contextmanager
def evaluated_at_once() -> Iterator[None]:
    """For the trace under way. JAX's own constants stay in it, since each would be compiled."""
    ours = core.trace_ctx.trace

    def folding(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(trace: Any, *args: Any, **kwargs: Any) -> Any:
            if (trace is ours or _is_of_a_rule(trace)) and gave_only_constants():
                with jax.ensure_compile_time_eval():
                    return original(trace, *args, **kwargs)
            return original(trace, *args, **kwargs)

        return hook

    with ExitStack() as stack:
        for name in vars(DynamicJaxprTrace).keys() & _RECORDING:
            stack.enter_context(patched(DynamicJaxprTrace, name, folding))
        yield


def _is_of_a_rule(trace: Any) -> bool:
    """Unlike a loop's body, that of a `custom_vjp` or `custom_jvp` is traced only inside a jit."""
    return str(getattr(trace.frame.debug_info, "traced_for", "")).startswith("custom_")
