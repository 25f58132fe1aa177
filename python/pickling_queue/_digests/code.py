"""What functions and classes consist of, for a fingerprint.

A library's go by name and release. The user's own go by their code and the values that it uses,
and never by their module, file or line.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

from .behaviour import dict_orders, extensions_named, releases_used
from .libraries import fields_of
from .origins import import_own, is_library, is_own, is_own_module, own_binary
from .reach import Mention, Namespace, is_lookup, mention, reached, refusal, resolved, subclasses
from .steps import Step, nested, steps_of

_LRU_WRAPPER = type(functools.cache(len))
_HOLDERS = classmethod, staticmethod, property, functools.cached_property
_HELD_AS = "__func__", "fget", "func"
_BOUND = _LRU_WRAPPER, MethodType, functools.partial, functools.partialmethod
#: What `functools` sets on the functions that it makes.
_MACHINERY = {"cache_parameters", "register", "dispatch", "registry", "_clear_cache"}
#: What `torch.compile` and `torch.autocast` leave on a function, for torch's own use.
_MARKS = "_torchdynamo", "__script_unsupported"
#: What Python sets on a module or a class: where it lies, and what its members say already.
_BOOKKEEPING = re.compile(
    "__(annotate|(conditional_)?annotations|builtins|cached|class|dataclass_fields|dict|file|"
    "firstlineno|loader|module|name|package|path|qualname|spec|warningregistry|weakref)__"
)


def describe(obj: Any) -> tuple[Any, ...] | None:
    """Its kind and its parts, or `None` if it is not code."""
    kind = type(obj)
    if kind is Mention:
        is_function = is_lookup(obj.of)
        return ("name", obj.of.__module__, obj.of.__qualname__) if is_function else ("module", None)
    if kind is Namespace:
        return "namespace", (contents := _contents(obj.names)), *dict_orders(contents)
    if is_lookup(obj):
        raise refusal("it", obj.__name__)
    if (binary := _binary(obj)) is not None:
        return "compiled", getattr(obj, "__qualname__", None), binary
    if kind is functools.singledispatchmethod:
        return "dispatching method", obj.dispatcher
    if (registered := _registered(obj)) is not None:
        if not (is_library(obj.__module__) and _is_importable(obj)):
            return "dispatch", registered, *_attributes(obj)
        # The user may have added to a library's.
        if own := {
            on: it
            for on, it in registered.items()
            if not is_library(getattr(it, "__module__", None))
        }:
            return "dispatch", obj.__module__, obj.__qualname__, own
    if kind in (FunctionType, _LRU_WRAPPER) or issubclass(kind, type):
        if is_library(obj.__module__) and _is_importable(obj) and not is_own(obj):
            # A class stays a global, so that plain objects have the digests that they have in Rust.
            is_global = isinstance(obj, type) or obj.__module__.startswith(_REBUILDERS)
            return None if is_global else ("name", obj.__module__, obj.__qualname__)
        if kind is _LRU_WRAPPER:
            return "cached", obj.__wrapped__, *_attributes(obj)
        return _function(obj) if kind is FunctionType else _class(obj)
    if kind is CodeType:
        return _bytecode(obj)
    if kind is MethodType:
        return "method", obj.__func__, obj.__self__, *dict_orders([obj.__self__])
    if kind is property:
        return "property", obj.fget, obj.fset, obj.fdel
    if kind in _HOLDERS:
        return kind.__name__, getattr(obj, "__func__", None) or obj.func
    if kind is MappingProxyType:
        return "mapping", dict(obj)
    if issubclass(kind, ModuleType):
        return _module(obj) if is_own_module(obj) else ("module", obj.__name__)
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


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _binary(obj: Any) -> bytes | None:
    """The hash of the user's extension module that this is, or is a function or class of."""
    kind = type(obj)
    if kind is BuiltinFunctionType and isinstance(obj.__self__, ModuleType):
        return own_binary(obj.__self__)
    if kind is BuiltinFunctionType or issubclass(kind, type) or "cython_function" in kind.__name__:
        return own_binary(sys.modules.get(obj.__module__))
    return own_binary(obj)


def _module(module: ModuleType) -> tuple[Any, ...]:
    """All of it counts, since nothing says which parts will be used."""
    kind = type(module)
    maker = vars(module).get("__getattr__") or getattr(kind, "__getattr__", None)
    if maker is not None and not is_own(inspect.unwrap(maker)):
        raise refusal(module.__name__, "a library's __getattr__")
    contents = _contents(vars(module))
    return "namespace", contents, *([] if kind is ModuleType else [kind]), *dict_orders(contents)


def _contents(names: dict[str, Any]) -> list[tuple[str, Any]]:
    kept = sorted(name for name in names if not _BOOKKEEPING.fullmatch(name))
    values = [(name, resolved(names[name])) for name in kept]
    # The functions that use a lookup answer for it.
    return [(name, it if is_own_module(it) else mention(it)) for name, it in values]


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
    steps, cells = steps_of(function.__code__), {}
    loaded = {step.argument for step in steps if step.does == "global"} - {"__name__"}
    known = sorted(loaded & function.__globals__.keys())
    used = {name: resolved(function.__globals__[name]) for name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            cells[name] = cell.cell_contents

    # These two import modules, so they come before anything is read from one.
    imported, packages = _imports(steps, function.__globals__.get("__package__"))
    others = reached(function, steps, cells)

    # Of the user's own modules, it uses whatever it names.
    names = sorted(_names_in(function))
    modules = [*used.values(), *cells.values(), *imported]
    attributes = _named_in(modules, names, seen := set[ModuleType]())
    # `import a.b` binds `a`. It counts only if it adds something, so that other digests hold.
    attributes += _named_in([it for it in packages if _adds(it, names, seen)], names, seen)
    values = function.__defaults__, function.__kwdefaults__, dict(_mentions(cells)), _mentions(used)
    # Each of these is left out if it is empty, for the same reason.
    rest = [*([("reached", others)] if others else []), *_attributes(function, names)]
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    rest += dict_orders([*modules, *defaults, attributes, *rest])
    rest += releases_used([*modules, *defaults], _absolute_imports(steps))
    rest += extensions_named(names)
    return "function", function.__code__, *values, attributes, *rest


def _names_in(function: FunctionType) -> set[str]:
    return {name for code in nested(function.__code__) for name in code.co_names}


def _mentions(values: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, mention(value)) for name, value in values.items()]


def _attributes(function: Any, named: Collection[str] = ()) -> list[tuple[str, Any]]:
    """What has been set on a function, as one part of its description or none."""
    copied = getattr(vars(function).get("__wrapped__"), "__dict__", {})
    is_from_functools = type(function) is _LRU_WRAPPER or _registered(function) is not None

    def counts(name: str, value: object) -> bool:
        if name in named:
            return True
        is_copy = name in copied and copied[name] is value
        is_machinery = is_from_functools and name in _MACHINERY
        return not (is_copy or is_machinery or _is_special(name) or name.startswith(_MARKS))

    kept = sorted((name, value) for name, value in vars(function).items() if counts(name, value))
    return [("attributes", kept)] if kept else []


def _named_in(values: list[Any], names: list[str], seen: set[ModuleType]) -> list[Any]:
    """For each of the user's modules among `values`, and each that those lead to, what is named."""
    attributes = []
    for module in values:
        if is_own_module(module) and module not in seen:
            seen.add(module)
            named = {name: resolved(vars(module)[name]) for name in names if name in vars(module)}
            attributes.append(_mentions(named))
            values += named.values()
    return attributes


def _imports(
    steps: list[Step], package: str | None
) -> tuple[list[ModuleType | None], list[ModuleType]]:
    """The user's modules that these steps import, and the packages that those lie in."""
    modules, packages = [], []
    for level, wanted, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.does != "IMPORT_NAME":
            continue
        try:
            name = importlib.util.resolve_name("." * level.argument + step.argument, package)
        except ImportError:
            continue  # It would fail in the function too.
        modules.append(module := import_own(name))
        for part in wanted.argument or ():
            if hasattr(module, "__path__") and not hasattr(module, part):
                import_own(f"{name}.{part}")
        while module is not None and not wanted.argument and (name := name.rpartition(".")[0]):
            packages.append(sys.modules[name])
    return modules, packages


def _absolute_imports(steps: list[Step]) -> Iterator[str]:
    pairs = zip(steps, steps[2:], strict=False)
    return (it.argument for level, it in pairs if it.does == "IMPORT_NAME" and not level.argument)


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


def _methods(kind: type) -> Iterator[FunctionType]:
    """The functions that the user wrote in a class's body, without their decorators."""
    for member in vars(kind).values():
        if type(member) in _HOLDERS:
            member = next(filter(None, (getattr(member, it, None) for it in _HELD_AS)), None)
        if type(member) in (FunctionType, _LRU_WRAPPER):
            member = inspect.unwrap(member)
        if type(member) is FunctionType and is_own(member):
            yield member


def _special_names_read(method: FunctionType) -> Iterator[str]:
    if any(map(_is_special, _names_in(method))):
        for owner, (does, name) in itertools.pairwise(steps_of(method.__code__)):
            # A decorator reads the `__doc__` of a function, which is not that of its class.
            if does == "attribute" and (name != "__doc__" or owner.argument in ("self", "cls")):
                yield name


def _own_doc(kind: type) -> str | None:
    """A program may make a prompt of it. A dataclass's default one may have addresses in it."""
    doc = vars(kind).get("__doc__")
    return doc if type(doc) is str and not doc.startswith(f"{kind.__name__}(") else None


def _class(kind: type) -> tuple[Any, ...]:
    named = {name for method in _methods(kind) for name in _special_names_read(method)}

    def counts(name: str, value: object) -> bool:
        if _is_special(name):
            if isinstance(value, (FunctionType, functools.singledispatchmethod, *_HOLDERS)):
                return "annotate" not in name
            is_code = isinstance(value, _BOUND) or is_own(value) or is_own(type(value))
            is_data = name in named and not callable(value)
            return (is_code or is_data) and not _BOOKKEEPING.fullmatch(name)
        is_slot = inspect.ismemberdescriptor(value) or inspect.isgetsetdescriptor(value)
        return name != "_abc_impl" and not is_slot

    if kind.__module__ == "builtins":
        return "built-in", kind.__qualname__
    members = sorted((name, value) for name, value in vars(kind).items() if counts(name, value))
    below = subclasses(kind) if "__subclasses__" in named else []
    # Each of these is left out if it is empty, so that other digests hold.
    extras = ("subclasses", below), ("fields", fields_of(kind)), ("doc", _own_doc(kind))
    rest: list[Any] = [it for it in extras if it[1]]
    data = {name for name, value in members if not (callable(value) or hasattr(value, "__get__"))}
    order = [name for name in vars(kind) if name in data and not name.startswith("_")]
    rest += [("order", order)] if order != sorted(order) else []
    rest += dict_orders(value for name, value in members if not name.endswith("_"))
    return "class", kind.__name__, type(kind), kind.__bases__, members, *rest
