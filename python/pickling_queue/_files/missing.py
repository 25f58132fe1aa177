"""Finding the allowed objects that were given inert parts, and so may be only half made."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .unknown import Unknown, name_of


def inert_names_in(value: Any, seen: set[int], is_allowed: Callable[[Any], bool]) -> Iterator[str]:
    """The name of each inert object or class in `value`, but for what has been `seen`.

    It does not look into allowed objects, since what they were given is noted on its own.
    """
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if type(value) in (int, float, str, bytes) or id(value) in seen:
            continue
        seen.add(id(value))
        if name := name_of(type(value) if isinstance(value, Unknown) else value):
            yield name.partition("(")[0]
        if not isinstance(value, type) and not is_allowed(type(value)):
            waiting += _parts(value)


def _parts(value: Any) -> Iterable[Any]:
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, dict):
        parts += *dict.keys(value), *dict.values(value), getattr(value, "default_factory", None)
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        parts += value
    elif type(value) is slice:
        parts += value.start, value.stop, value.step
    elif "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray):
        parts += _objects_in(value)
    return parts


def _objects_in(array: Any) -> list[Any]:
    if not array.dtype.hasobject:
        return []
    if array.dtype.names is None:
        return list(array.flat) if array.dtype.kind == "O" else []
    return [it for name in array.dtype.names for it in _objects_in(array[name])]
