"""What functions and classes consist of, for a fingerprint.

A library's go by name. The user's own go by their code and the values that it uses, and never by
their module, file or line.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from .origins import import_own, is_library

_LRU_WRAPPER = type(functools.cache(len))
_HOLDERS = classmethod, staticmethod, property, functools.cached_property


def describe(obj: Any) -> tuple[Any, ...] | None:
    """Its kind and its parts, or `None` if it is not code."""
    kind = type(obj)
    if kind is functools.singledispatchmethod:
        return "dispatching method", obj.dispatcher
    if (registered := _registered(obj)) is not None:
        if not (is_library(obj.__module__) and _is_importable(obj)):
            return "dispatch", registered
        # The user may have added to a library's.
        if own := {
            on: it
            for on, it in registered.items()
            if not is_library(getattr(it, "__module__", None))
        }:
            return "dispatch", obj.__module__, obj.__qualname__, own
    if kind in (FunctionType, _LRU_WRAPPER) or issubclass(kind, type):
        if is_library(obj.__module__) and _is_importable(obj):
            # A class stays a global, so that plain objects have the digests that they have in Rust.
            is_global = isinstance(obj, type) or obj.__module__.startswith(_REBUILDERS)
            return None if is_global else ("name", obj.__module__, obj.__qualname__)
        if kind is _LRU_WRAPPER:
            return "cached", obj.__wrapped__
        return _function(obj) if kind is FunctionType else _class(obj)
    if kind is CodeType:
        return _bytecode(obj)
    if kind is MethodType:
        return "method", obj.__func__, obj.__self__
    if kind is property:
        return "property", obj.fget, obj.fset, obj.fdel
    if kind in _HOLDERS:
        return kind.__name__, getattr(obj, "__func__", None) or obj.func
    if kind is MappingProxyType:
        return "mapping", dict(obj)
    if issubclass(kind, ModuleType):
        return "module", obj.__name__ if is_library(obj.__name__) else None
    return None


# Rust recognises arrays and tensors by the functions of these that rebuild them.
_REBUILDERS = (
    "copyreg",
    "numpy._core",
    "numpy.core",
    "pickling_queue",
    "torch._tensor",
    "torch._utils",
)


def uncompiled(obj: Any) -> Any:
    """What `torch.compile` was given. `functools.wraps` copies its mark, so that is not enough."""
    while type(obj) is FunctionType and "_dynamo" in Path(obj.__code__.co_filename).parts:
        if (original := vars(obj).get("_torchdynamo_orig_callable")) is None:
            break
        obj = vars(obj).get("_torchdynamo_inline", original)
    return obj


def _is_importable(obj: Any) -> bool:
    found: object = sys.modules.get(obj.__module__)
    for part in obj.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is obj or obj in (type(None), type(...), type(NotImplemented))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _bytecode(code: CodeType) -> tuple[Any, ...]:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    constants: tuple[Any, ...] = code.co_consts
    steps = list(dis.get_instructions(code))
    # From 3.13, a class's body stores the line on which it starts.
    if first := next((n for n, step in enumerate(steps) if step.argval == "__firstlineno__"), 0):
        listed = [(step.opname, step.argval) for step in steps]
        return "class body", listed[: first - 1] + listed[first:]
    flags = code.co_flags & ~inspect.CO_NESTED
    return "code", code.co_code, code.co_exceptiontable, constants, names, counts, flags


def _function(function: FunctionType) -> tuple[Any, ...]:
    codes, cells = list(_nested(function.__code__)), {}
    steps = [step for code in codes for step in dis.get_instructions(code)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = {name: function.__globals__[name] for name in loaded & function.__globals__.keys()}
    used.pop("__name__", None)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            cells[name] = cell.cell_contents

    # Of the user's own modules, it uses whatever it names.
    names = sorted({name for code in codes for name in code.co_names})
    imported, packages = _imports(steps, function.__globals__.get("__package__"))
    modules = [*(used[name] for name in sorted(used)), *cells.values(), *imported]
    attributes = _named_in(modules, names, seen := set[ModuleType]())
    # `import a.b` binds `a`. It counts only if it adds something, so that other digests hold.
    attributes += _named_in([it for it in packages if _adds(it, names, seen)], names, seen)
    values = function.__defaults__, function.__kwdefaults__, cells, sorted(used.items())
    return "function", function.__code__, *values, attributes


def _named_in(values: list[Any], names: list[str], seen: set[ModuleType]) -> list[Any]:
    """For each of the user's modules among `values`, and each that those lead to, what is named."""
    attributes = []
    for module in values:
        if (
            isinstance(module, ModuleType)
            and not is_library(module.__name__)
            and module not in seen
        ):
            seen.add(module)
            attributes.append(
                [(name, vars(module)[name]) for name in names if name in vars(module)]
            )
            values += (value for _, value in attributes[-1])
    return attributes


def _imports(
    steps: list[dis.Instruction], package: str | None
) -> tuple[list[ModuleType | None], list[ModuleType]]:
    """The user's modules that these steps import, and the packages that those lie in."""
    steps, modules, packages = [it for it in steps if it.opname != "EXTENDED_ARG"], [], []
    for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        try:
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
        except ImportError:
            continue  # It would fail in the function too.
        modules.append(module := import_own(name))
        for part in wanted.argval or ():
            if hasattr(module, "__path__") and not hasattr(module, part):
                import_own(f"{name}.{part}")
        while module is not None and not wanted.argval and (name := name.rpartition(".")[0]):
            packages.append(sys.modules[name])
    return modules, packages


def _adds(package: ModuleType, names: list[str], seen: set[ModuleType]) -> bool:
    """Whether anything that is named in it is more than a step on the way to a module in `seen`."""
    ways = {it.__name__ for it in seen}
    values = (vars(package)[name] for name in names if name in vars(package))
    return not all(
        isinstance(it, ModuleType) and any(f"{way}.".startswith(f"{it.__name__}.") for way in ways)
        for it in values
    )


def _registered(function: Any) -> dict[type, Any] | None:
    """What a function of `functools.singledispatch` chooses from."""
    is_dispatcher = type(function) is FunctionType and function.__globals__ is vars(functools)
    return dict(function.registry) if is_dispatcher and hasattr(function, "registry") else None


def _class(kind: type) -> tuple[Any, ...]:
    def counts(name: str, value: object) -> bool:
        if name.startswith("__") and name.endswith("__"):
            return (
                isinstance(value, (FunctionType, functools.singledispatchmethod, *_HOLDERS))
                and "annotate" not in name
            )
        is_slot = inspect.ismemberdescriptor(value) or inspect.isgetsetdescriptor(value)
        return name != "_abc_impl" and not is_slot

    if kind.__module__ == "builtins":
        return "built-in", kind.__qualname__
    members = sorted((name, value) for name, value in vars(kind).items() if counts(name, value))
    return "class", kind.__name__, type(kind), kind.__bases__, members
