"""Finding the `torch::autograd::Function`s of C++ extensions, whose rules no patch can reach."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradharness.backends.protocol import Arrays, Cotangents
from gradharness.backends.torch.arrays import peek
from gradharness.hooking.recorder import listeners, report_compiled_rule
from gradharness.hooking.write_detection import lending, notes_rule_writes

_CPP_NODE = re.compile(r"\bCppNode<(.+)>")


@contextmanager
def watched(outputs: Arrays) -> Iterator[None]:
    """Around a backward pass from `outputs`."""
    with ExitStack() as stack:
        for node in _nodes(outputs) if listeners() or notes_rule_writes() else ():
            if function := _CPP_NODE.search(node.name()):
                stack.enter_context(_hooked(node, f"{function[1]}::backward"))
        yield


def _nodes(outputs: Arrays) -> Iterator[Any]:
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [edge for edge, _ in node.next_functions]
            yield node


@contextmanager
def _hooked(node: Any, rule: str) -> Iterator[None]:
    """What the rule returns is not looked at: the engine tidies that before any hook runs."""
    running = ExitStack()

    def before(cotangents: Cotangents) -> None:
        report_compiled_rule(rule)
        running.enter_context(lending([g for g in cotangents if g is not None], peek, rule, None))

    with node.register_prehook(before), node.register_hook(lambda *_: running.close()):
        yield
