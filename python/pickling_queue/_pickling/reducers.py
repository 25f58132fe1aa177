"""Tables that say how types are pickled."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from pickle import PickleBuffer
from typing import Any, TypeAlias

Reducer: TypeAlias = Callable[[Any], Any]
Table: TypeAlias = Mapping[Any, Reducer]

# The pickler writes these itself, and asks no table.
_BUILT_IN = (type(None), bool, int, float, str, bytes, bytearray, PickleBuffer)
_BUILT_IN_CONTAINERS = (tuple, list, dict, set, frozenset)


class Reducers:
    """Reducers by exact type or by its name, laid over those of a `parent`."""

    def __init__(self, table: Table | None = None, parent: Reducers | None = None) -> None:
        self._parent = parent
        self._by_type: dict[type, Reducer] = {}
        # Filed under their last part, so that most types are ruled out at once.
        self._by_name: dict[str, dict[str, Reducer]] = {}
        for kind, reducer in (table or {}).items():
            self.register(kind, reducer)

    def register(self, kind: type | str, reducer: Reducer) -> None:
        if not callable(reducer):
            raise TypeError(f"the reducer for {kind!r} must be callable, not {reducer!r}")
        if isinstance(kind, str):
            parts = kind.split(".")
            if len(parts) < 2 or not all(part.isidentifier() for part in parts):
                raise ValueError(f"{kind!r} is not a type's full name, such as 're.Pattern'")
            _refuse_built_in(_resolve(kind))
            self._by_name.setdefault(parts[-1], {})[kind] = reducer
        elif isinstance(kind, type):
            _refuse_built_in(kind)
            self._by_type[kind] = reducer
        else:
            raise TypeError(f"a reducer is registered for a type or its name, not for {kind!r}")

    def find(self, kind: type) -> Reducer | None:
        if kind in self._by_type:
            return self._by_type[kind]
        if self._by_name:
            for name, reducer in self._by_name.get(kind.__name__, {}).items():
                if name == f"{kind.__module__}.{kind.__qualname__}" or _resolve(name) is kind:
                    return reducer
        return None if self._parent is None else self._parent.find(kind)

    def tables(self) -> tuple[list[dict[Any, Any]], list[dict[str, Any]]]:
        """The dicts that `find` looks in, by type and by `__name__`. They show later changes."""
        by_type, by_name = ([], []) if self._parent is None else self._parent.tables()
        return [self._by_type, *by_type], [self._by_name, *by_name]

    def __bool__(self) -> bool:
        return bool(self._by_type or self._by_name or self._parent)


def _resolve(name: str) -> object:
    """What `name` stands for among the modules that are loaded. Nothing is imported."""
    first, *rest = name.split(".")
    found: object = sys.modules.get(first)
    for part in rest:
        # `getattr` would wake a module that loads its parts lazily.
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _refuse_built_in(kind: object) -> None:
    if any(kind is known for known in _BUILT_IN + _BUILT_IN_CONTAINERS):
        raise TypeError(f"pickle never asks a reducer about {kind!r}; use a subclass or a wrapper")
