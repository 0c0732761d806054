"""Intercepting calls of functions that have a hand-written rule, to record or to bypass them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class RuleCall:
    name: str  # of the rule, as findings give it
    f: Callable[..., Any]  # what the user called
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    with_rule: Callable[..., Any]  # goes on with the call, and is not intercepted again
    without_rule: Callable[..., Any]  # the forward code alone, for the framework to differentiate


Handler: TypeAlias = Callable[[RuleCall], Any]

_handler: ContextVar[Handler | None] = ContextVar("rule_handler", default=None)


@contextmanager
def handling_rules(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def make_call(call: RuleCall) -> Any:
    handler = _handler.get()
    return handler(call) if handler else call.with_rule(*call.args, **call.kwargs)
