"""Finding the objects that a dataset or a `collate_fn` holds, each under a *path*.

A path is text such as `dataset.transform.transforms[2].rng`. It is the same in every process that
has a copy of the dataset, and stored states have it.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .._private import stdlib
from . import generators
from .generators import Generator

#: Of a container with more items, only the first and the last are searched, unless those
#: hold different generators. Reading millions of samples would copy their pages in each worker.
_MANY = 64

ATOMS = frozenset((type(None), bool, int, float, str, bytes))
CONTAINERS = list, tuple, deque, dict
_NOT_SEARCHED = ModuleType, torch.Tensor, torch.utils.data.DataLoader, logging.Logger
#: Behind these lies the whole program.
_NOT_FOLLOWED = "trainer", "_trainer", "accelerator"


def objects_in(roots: dict[str, Any], known: Iterable[int] = ()) -> Iterator[tuple[str, Any]]:
    """Each under its shortest path. It does not go through those whose identity is `known`."""
    seen, unvisited = set(known), deque(roots.items())
    while unvisited:
        path, obj = unvisited.popleft()
        if type(obj) in ATOMS or id(obj) in seen or issubclass(type(obj), _NOT_SEARCHED):
            continue
        seen.add(id(obj))
        yield path, obj
        unvisited += ((path + step, part) for step, part in _parts_of(obj, seen))


def generators_in(roots: dict[str, Any]) -> dict[str, Generator]:
    """All but the global ones, and those on a GPU, which a forked worker may not touch."""
    found = objects_in(roots, map(id, generators.GLOBAL_SOURCES.values()))
    return {
        path: generator
        for path, obj in found
        if (generator := generators.of(obj)) and str(getattr(obj, "device", "cpu")) == "cpu"
    }


def has_part_from(package: str, root: object) -> bool:
    modules = (str(type(obj).__module__) for _, obj in objects_in({"": root}))
    return any(module.partition(".")[0] == package for module in modules)


def attributes_of(obj: object) -> dict[str, Any]:
    """Its own `__dict__`, had without running any of its code."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def variables_of(obj: Any) -> dict[str, Any]:
    """What can be assigned to: attributes, or for a function the outer variables that it names."""
    if issubclass(type(obj), type):
        found = vars(obj).items() if is_users_class(obj) else ()
        return {name: it for name, it in found if not name.startswith("__")}
    if type(obj) is not FunctionType:
        return dict(attributes_of(obj))
    if not _is_users(known := obj.__globals__):
        return {}
    variables = {name: known[name] for name in _names_in(obj.__code__) if name in known}
    for name, cell in _cells_of(obj).items():
        with contextlib.suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables


def assign(obj: Any, name: str, value: Any) -> None:
    """Sets one of `variables_of(obj)`."""
    if issubclass(type(obj), type):
        setattr(obj, name, value)
    elif type(obj) is not FunctionType:
        attributes_of(obj)[name] = value
    elif (cell := _cells_of(obj).get(name)) is not None:
        cell.cell_contents = value
    else:
        obj.__globals__[name] = value


def is_assigned_by(function: FunctionType, name: str) -> bool:
    steps = dis.get_instructions(function)
    return any(it.opname in ("STORE_GLOBAL", "STORE_DEREF") and it.argval == name for it in steps)


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def is_users_class(kind: type) -> bool:
    return _is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def _parts_of(obj: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    kind: type = type(obj)
    if kind is FunctionType:
        yield from _parts_of_function(obj)
    elif kind in (MethodType, staticmethod, classmethod):
        yield from ((".self", getattr(obj, "__self__", None)), (".function", obj.__func__))
    elif kind is BuiltinMethodType:
        yield ".self", obj.__self__
    elif kind is functools.partial:
        yield from ((".function", obj.func), (".args", obj.args), (".keywords", obj.keywords))
    elif kind is CellType:
        with contextlib.suppress(ValueError):
            yield "", obj.cell_contents
    elif issubclass(kind, type):
        if is_users_class(obj):
            yield from ((f".{name}", part) for name, part in list(vars(obj).items()))
            yield ".bases", obj.__bases__
    else:
        if issubclass(kind, CONTAINERS):
            yield from _items_of(obj, seen)
        attributes = list(attributes_of(obj).items())
        for name in stdlib.slot_names(kind):
            with contextlib.suppress(AttributeError):
                attributes.append((name, object.__getattribute__(obj, name)))
        yield from ((f".{name}", part) for name, part in attributes if name not in _NOT_FOLLOWED)
        yield ".class", kind


def _parts_of_function(function: FunctionType) -> Iterator[tuple[str, Any]]:
    yield from ((".closure", function.__closure__), (".defaults", function.__defaults__))
    if _is_users(known := function.__globals__):
        yield from ((f".{it}", known[it]) for it in _names_in(function.__code__) if it in known)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _is_users(module: dict[str, Any]) -> bool:
    """Whether a module with these globals is neither Python's nor installed."""
    is_pythons = (
        str(module.get("__name__", "builtins")).partition(".")[0] in sys.stdlib_module_names
    )
    return not is_pythons and "-packages/" not in str(module.get("__file__"))


def _items_of(container: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    # A subclass may load its items as they are asked for, so the built-in type is asked.
    base: Any = next(it for it in CONTAINERS if isinstance(container, it))
    values: Any = dict.values(container) if base is dict else container
    base = type(values) if base is dict else base
    items = enumerate(base.__iter__(values))
    if (count := base.__len__(values)) > _MANY:
        last = values[-1] if base is tuple else next(base.__reversed__(values))
        ends = [next(items), (count - 1, last)]
        first_ones, last_ones = (_generators_behind(item, seen) for _, item in ends)
        items = itertools.chain(ends[:1], items) if last_ones - first_ones else iter(ends)  # type: ignore[assignment]
    return ((f"[{place}]", item) for place, item in items if type(item) not in ATOMS)


def _generators_behind(item: object, seen: set[int]) -> set[int]:
    found = () if type(item) in ATOMS else objects_in({"": item}, seen)
    return {id(obj) for _, obj in found if issubclass(type(obj), generators.KINDS)}
