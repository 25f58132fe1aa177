"""`functools`' wrappers by value. Pickle would look for them by name, or fail at their caches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

#: What `lru_cache` and `cache` return.
CACHED: Any = type(functools.cache(id))
_DISPATCHING = functools.singledispatch(id).__code__  # type: ignore[attr-defined]


def reduce_function(wrapper: Any) -> Any:
    """`None` if it is no such wrapper. A cache arrives empty."""
    if type(wrapper) is CACHED:
        return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())
    if getattr(wrapper, "__code__", None) is _DISPATCHING:
        registry = dict(wrapper.registry)
        return functools.singledispatch, (wrapper.__wrapped__,), registry, None, None, _register
    return None


def reduce_property(wrapper: functools.cached_property[Any], _: object) -> Any:
    return functools.cached_property, (wrapper.func,), {"attrname": wrapper.attrname}


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _register(wrapper: Any, registry: dict[type, Callable[..., object]]) -> None:
    for kind, function in registry.items():
        wrapper.register(kind, function)
