"""Marking a method as one that takes many calls at once. It needs nothing of the native module."""

from __future__ import annotations

import functools
import gc
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])


class BatchRule(NamedTuple):
    max_size: int
    max_wait: float


@overload
def batched(method: F, /) -> F: ...
@overload
def batched(*, max_size: int = 32, max_wait: float = 0) -> Callable[[F], F]: ...
def batched(method: Any = None, /, *, max_size: int = 32, max_wait: float = 0) -> Any:
    """Makes a `Service` give a method the calls that are waiting, all at once.

    Each call has one argument. The method gets a list of those, and returns a list of as many
    results, or an array or a tensor with a row for each. Outside a service, it is unchanged.

    Args:
        method: The method, if this is used with no parentheses.
        max_size: The most calls in one batch.
        max_wait: How many seconds a call may wait for others, while a worker is free.

    Raises:
        ValueError, TypeError: An argument is out of range, or it is not a plain method.

    >>> class Model:
    ...     @pq.batched(max_size=2, max_wait=60)
    ...     def share(self, numbers):
    ...         return [number / sum(numbers) for number in numbers]
    >>> with pq.Service(Model) as service:
    ...     futures = [service.submit("share", number) for number in (1, 3)]
    ...     [future.result() for future in futures]
    [0.25, 0.75]
    """
    if operator.index(max_size) < 1:
        raise ValueError(f"max_size must be at least 1, not {max_size}")
    if not 0 <= max_wait < float("inf"):
        raise ValueError(f"max_wait must be a number of seconds from 0, not {max_wait}")

    def mark(method: Any) -> Any:
        function = getattr(method, "__func__", method)
        if not inspect.isfunction(function) or inspect.isgeneratorfunction(function):
            raise TypeError(f"pq.batched takes a method that returns a list, not {method!r}")
        # A plain tuple, since a class that travels by value takes it along.
        vars(function)["_pq_batched"] = max_size, max_wait
        return method

    return mark if method is None else mark(method)


batched.__module__ = "pickling_queue"


def rule_of(method: object) -> BatchRule | None:
    # A bound method would pass the question on, but is slow to say that it has no such mark.
    marked = getattr(getattr(method, "__func__", method), "_pq_batched", None)
    return BatchRule(*marked) if type(marked) is tuple else None


def rule_in(kind: type, name: str) -> BatchRule | None:
    """The rule of a class's method. One that only seems to be batched is an error."""
    own, *overridden = [vars(it)[name] for it in kind.__mro__ if name in vars(it)] or [None]
    method = own.func if isinstance(own, functools.partialmethod) else getattr(kind, name, None)
    if (rule := rule_of(method)) is not None:
        return rule
    # It would take one call's argument for a batch.
    if any(map(rule_of, (*overridden, *_wrapped(method, name)))):
        raise TypeError(f"{name} overrides or wraps a batched method, so put pq.batched above it")
    return None


def _wrapped(method: object, name: str) -> list[object]:
    """The functions of that `name` which a decorator's wrapper has closed over."""
    held = gc.get_referents(*getattr(method, "__closure__", None) or ())
    return [it for it in held if inspect.isfunction(it) and it.__name__ == name]
