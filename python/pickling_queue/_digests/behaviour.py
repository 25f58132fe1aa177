"""What decides how code behaves, though pickle and the digest of plain data leave it out.

Each of these is empty where it has nothing to say, so that other digests do not depend on it.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from .._adapters import derives_from
from .origins import is_own, release_of

_ATOMS = frozenset((type(None), bool, int, float, str, bytes))
#: Their arrays, tables and dates are data, which means the same in every release.
_DATA_LIBRARIES = "numpy", "torch", "pandas", "pyarrow", "pytz", "dateutil"
#: By module, the classes that people add accessors and methods to.
_EXTENDED = {
    "pandas": ("DataFrame", "Series", "Index"),
    "polars": ("DataFrame", "LazyFrame", "Series", "Expr"),
    "torch": ("Tensor",),
    "torch.nn": ("Module",),
    "xarray": ("Dataset", "DataArray"),
}


def extensions_named(names: Iterable[str]) -> list[tuple[str, Any]]:
    """What the user has put on a library's classes under these names, as one part or none."""
    found = []
    for module, kinds in _EXTENDED.items():
        known = getattr(sys.modules.get(module), "__dict__", {})
        for members in (vars(known[kind]) for kind in kinds if kind in known):
            for name in filter(members.__contains__, names):
                # An accessor's class, or a property's function, is held by a descriptor.
                held = getattr(member := members[name], "__dict__", {}).values()
                parts = member, getattr(member, "fget", None), *held
                found += [(name, it) for it in parts if is_own(it)]
    return [("extensions", found)] if found else []


def releases_used(values: Iterable[Any], imported: Iterable[str] = ()) -> list[tuple[str, Any]]:
    """The releases of the classes among `values` and of the `imported`, as one part or none."""
    homes = {str(it.__module__) for it in values if issubclass(type(it), type)}
    found = sorted({release for home in homes.union(imported) for release in release_of(home)})
    return [("releases", found)] if found else []


def release_behind(obj: Any) -> tuple[str, ...]:
    """The release of a library's module, class or function, unless that only rebuilds data."""
    kind = type(obj)
    if issubclass(kind, ModuleType):
        return release_of(str(vars(obj).get("__name__", "")))
    if not callable(obj):
        return ()
    is_class = issubclass(kind, type)
    is_named = is_class or "function" in kind.__name__
    home = str((obj.__module__ if is_named else None) or kind.__module__)
    if is_named and home.partition(".")[0] in _DATA_LIBRARIES:
        is_private = "._" in f"{home}.{obj.__name__}" or home.startswith("numpy.core")
        if is_class or is_private:
            return ()
    return release_of(home)


def dict_orders(values: Iterable[Any]) -> list[tuple[str, Any]]:
    """The keys of each dict that is in `values` or that they hold, as one part or none."""
    orders, seen, unvisited = [], set[int](), deque(values)
    while unvisited:
        if type(value := unvisited.popleft()) in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), dict) and dict.__len__(value) > 1:
            orders.append(list(dict.keys(value)))
        if not _ATOMS.issuperset(map(type, parts := _held_by(value))):
            unvisited += parts
    return [("orders", orders)] if orders else []


def _held_by(value: Any) -> Any:
    """Code answers for itself, and a library's object may have caches."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list | tuple | deque):
        return value
    if kind is functools.partial:
        return [*value.args, *value.keywords.values()]
    is_code = issubclass(kind, type | ModuleType | FunctionType)
    if is_code or not (is_own(kind) or kind in (SimpleNamespace, argparse.Namespace)):
        return ()
    state: Any = object.__getstate__(value)
    tables = state if type(state) is tuple else [state]
    attributes = {name: it for table in tables for name, it in (table or {}).items()}
    # A torch module's private tables have an order of their own already.
    is_module = derives_from(kind, "torch.nn", "Module")
    return [attributes[it] for it in sorted(attributes) if not (is_module and it.startswith("_"))]
