"""The user's code that a function reaches other than by naming it.

A function's globals count, and so does whatever it names in the user's modules. This finds the
rest. From each variable and import it follows the steps that come next, for as long as it knows the
value: through attributes, local variables, and lookups by a literal name, as in
`sys.modules["app"].step`. Where it loses sight of one of the user's modules, all of that module
counts. Where it cannot even tell which module is meant, it raises.
"""

from __future__ import annotations

import builtins
import importlib.util
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .._signals import is_interrupt
from .origins import import_own, is_library, is_library_name, is_own, is_own_module
from .steps import Step, steps_of

_MISSING: Any = object()
_END = Step("end")

#: The standard library's ways to get at code by a name, a path or a text, by module.
_LOOKUPS = {
    "builtins": {"__import__", "eval", "exec", "globals"},
    "importlib": {"__import__", "import_module", "module_from_spec", "reload", "SourceFileLoader"},
    "inspect": {"getmodule"},
    "pkgutil": {"resolve_name"},
    "pydoc": {"locate"},
    "runpy": {"run_module", "run_path"},
}
#: The steps that take a module without reading from it.
_HARMLESS = re.compile(r"(STORE|DELETE)_ATTR|POP_TOP|POP_JUMP_\w+|TO_BOOL|UNARY_NOT|IS_OP")


@dataclass(frozen=True)
class Namespace:
    """All the globals of a function whose module is not to be found."""

    names: dict[str, Any]


@dataclass(frozen=True)
class Mention:
    """A module or a lookup whose uses are all accounted for, so that nothing in it need count."""

    of: Any


def mention(value: Any) -> Any:
    """What stands for `value` where it is only a step on the way to something else."""
    is_way = is_own_module(value) or is_lookup(value) or value is sys.modules
    return Mention(value) if is_way else value


def is_lookup(value: Any) -> bool:
    if type(value) not in (FunctionType, BuiltinFunctionType, type):
        return False
    home = str(value.__module__).removeprefix("_frozen_").removesuffix("_external")
    return value.__name__ in _LOOKUPS.get(home.partition(".")[0], ())


def refusal(user: str, way: str) -> TypeError:
    return TypeError(
        f"{user} uses {way}, and which code that reaches is not known until it runs; write the "
        "name or text as a literal, or import the choices and keep them in a dict"
    )


def resolved(value: Any) -> Any:
    """From 3.15, a namespace holds a stand-in for what a `lazy import` has not yet loaded."""
    if type(value) is not getattr(sys.modules["types"], "LazyImportType", None):
        return value
    try:
        return value.resolve()
    except Exception as error:
        if is_interrupt(error):
            raise
        raise TypeError(f"a lazy import raises {error!r}") from error


def subclasses(kind: type) -> list[type]:
    """The user's classes that derive from it, at any remove, as they were defined."""
    below: list[type] = type.__subclasses__(kind)
    return [it for child in below for it in (child, *subclasses(child)) if is_own(it)]


def reached(function: FunctionType, steps: list[Step], cells: dict[str, Any]) -> list[Any]:
    """What else counts for `function`. For most, nothing does."""
    return _Tracer(function, steps).trace(cells)


@dataclass(frozen=True)
class _Known:
    """A value that the steps from `start` up to `end` leave on the stack."""

    value: Any
    start: int
    end: int
    #: Whether names alone led here, so that what is named in it counts already.
    is_named: bool = True


class _Tracer:
    def __init__(self, function: FunctionType, steps: list[Step]) -> None:
        self._function, self._steps, self._globals = function, steps, function.__globals__
        # A library's closure counts by its code too, but what that looks up is the library's.
        self._is_own = is_own(function) or not is_library(self._globals.get("__name__"))
        self._found: list[Any] = []
        self._locals: dict[tuple[str, int, bool], Any] = {}
        self._loads: defaultdict[str, list[int]] = defaultdict(list)
        self._shows_locals = False
        self._with_subclasses: set[int] = set()

    def trace(self, cells: dict[str, Any]) -> list[Any]:
        for at, step in enumerate(self._steps):
            if step.does == "local":
                self._loads[step.argument].append(at)
        for name, value in cells.items():
            self._bind(name, value, is_named=True)
        for at, step in enumerate(self._steps):
            if step.does == "global":
                self._follow(self._global(step.argument, at))
            elif step.does == "IMPORT_NAME":
                self._import(at)
        if self._is_own:
            self._check_attributes()
        if self._shows_locals:
            self._found += filter(is_own_module, self._locals.values())
        return self._found

    def _step(self, at: int) -> Step:
        return self._steps[at] if 0 <= at < len(self._steps) else _END

    def _refusal(self, way: str) -> TypeError:
        return refusal(self._function.__qualname__, way)

    def _global(self, name: str, at: int) -> _Known:
        if name in self._globals:
            return _Known(resolved(self._globals[name]), at, at + 1)
        return self._attribute(_Known(builtins, at, at), name, at + 1)

    def _bind(self, name: str, value: Any, *, is_named: bool) -> None:
        if (key := (name, id(value), is_named)) not in self._locals:
            self._locals[key] = value
            for at in self._loads[name]:
                self._follow(_Known(value, at, at + 1, is_named))

    def _follow(self, known: _Known | None) -> None:
        while known is not None:
            value, step = known.value, self._step(known.end)
            if step.does == "store" and step.argument not in self._function.__code__.co_freevars:
                return self._bind(step.argument, value, is_named=known.is_named)
            if issubclass(type(value), ModuleType):
                known = self._after_module(known)
            else:
                known = self._after_other(known) if self._is_own else None
        return None

    def _after_module(self, known: _Known) -> _Known | None:
        step, then = self._step(known.end), self._step(known.end + 1)
        if step.does == "attribute":
            return self._attribute(known, step.argument, known.end + 1)
        if step == ("COPY", 1) and then.does == "attribute":  # As in `module.name += 1`.
            return self._attribute(known, then.argument, known.end + 2)
        if (end := self._end_of_getattr(known)) is not None:
            by_text = _Known(known.value, known.start - 1, end, is_named=False)
            return self._attribute(by_text, step.argument, end)
        is_compared = step.does == "constant" and then.does == "IS_OP"
        if is_own_module(known.value) and not (is_compared or _HARMLESS.fullmatch(step.does)):
            self._found.append(known.value)
        return None

    def _end_of_getattr(self, known: _Known) -> int | None:
        """Where the call ends, if this is `getattr` or `hasattr` of a module and a literal."""
        called, name, then = map(self._step, (known.start - 1, known.end, known.end + 1))
        if called.does != "global" or called.argument not in ("getattr", "hasattr"):
            return None
        if called.argument in self._globals or name.does != "constant":
            return None
        has_default = then.does in ("constant", "global", "local")
        end = known.end + 2 + has_default
        is_call = self._step(end - 1) == ("call", (2 + has_default, ()))
        return end if is_call and type(name.argument) is str else None

    def _attribute(self, owner: _Known, name: str, end: int) -> _Known:
        module = owner.value
        if not is_own_module(module):
            # Not `getattr`, which would wake a library that loads its parts lazily.
            value = vars(module).get(name, _MISSING) if self._is_own else _MISSING
            if is_own(value):  # The user has put it there.
                self._found.append((name, mention(value)))
            return _Known(value, owner.start, end, is_named=False)
        if name not in vars(module) and hasattr(ModuleType, name):  # Such as `__dict__`.
            self._found.append(module)
            return _Known(_MISSING, owner.start, end)
        value = _fetch(module, name)
        is_named = owner.is_named and name in vars(module)
        if not is_named and value is not _MISSING:
            self._found.append((name, mention(value)))
        return _Known(value, owner.start, end, is_named)

    def _import(self, at: int) -> None:
        level, wanted, name = (it.argument for it in self._steps[at - 2 : at + 1])
        if (name := _absolute("." * level + name, self._globals.get("__package__"))) is None:
            return
        module, at = _module(name), at + 1
        if wanted:
            if wanted == ("*",) and is_own_module(module):
                self._found.append(module)
            while module is not None and (step := self._step(at)).does == "IMPORT_FROM":
                self._follow(self._attribute(_Known(module, at, at), step.argument, at + 1))
                at += 2
        elif self._step(at).does == "IMPORT_FROM":  # `import a.b as c` goes down from `a`.
            while self._step(at).does in ("IMPORT_FROM", "SWAP", "POP_TOP"):
                at += 1
            self._follow(_Known(module, at, at))
        else:
            self._follow(_Known(sys.modules.get(name.partition(".")[0]), at, at))

    def _after_other(self, known: _Known) -> _Known | None:
        value, step = known.value, self._step(known.end)
        if value is sys.modules:
            return self._after_modules(known)
        if value is locals or (value is vars and step == ("call", (0, ()))):
            self._shows_locals = True
        elif issubclass(type(value), type) and step == ("attribute", "__subclasses__"):
            self._with_subclasses.add(known.end)
            self._found.append(subclasses(value))
        elif value is globals and step == ("call", (0, ())):
            return self._after_globals(_Known(value, known.start, known.end + 1))
        elif is_lookup(value):
            return self._after_lookup(known)
        return None

    def _after_modules(self, known: _Known) -> _Known | None:
        if self._step(known.end).does == "CONTAINS_OP":
            return None
        if (key := self._key(known.end)) is None:
            raise self._refusal("sys.modules")
        return _Known(_module(key[0]), known.start, key[1], is_named=False)

    def _after_globals(self, known: _Known) -> _Known | None:
        if self._step(known.end).does == "CONTAINS_OP":
            return None
        if (key := self._key(known.end)) is None:
            module = sys.modules.get(self._globals.get("__name__", ""))
            is_found = getattr(module, "__dict__", None) is self._globals
            self._found.append(module if is_found else Namespace(self._globals))
            return None
        name, end = key
        if name not in self._globals or name == "__name__":
            return None
        self._found.append((name, mention(value := resolved(self._globals[name]))))
        return _Known(value, known.start, end, is_named=False)

    def _after_lookup(self, known: _Known) -> _Known | None:
        way, (arguments, end) = known.value.__name__, self._arguments(known.end)
        is_import = way in ("import_module", "__import__")
        if arguments and type(text := arguments[0]) is str:
            if way == "import_module":
                name = _absolute(text, arguments[1] if len(arguments) > 1 else None)
                return _Known(name and _module(name), known.start, end, is_named=False)
            if way == "__import__" and len(arguments) == 1:
                _module(text)
                top = sys.modules.get(text.partition(".")[0])
                return _Known(top, known.start, end, is_named=False)
            if way in ("eval", "exec") and len(arguments) == 1:
                return self._run_text(text, way)
        if is_import and self._starts_in_library(known.end):
            return None
        raise self._refusal(way)

    def _run_text(self, text: str, mode: str) -> _Known | None:
        """The text counts as a function with the same globals, which also sees the locals."""
        self._shows_locals = True
        try:
            code = compile(text.lstrip(" \t"), "<string>", mode, dont_inherit=True)
        except SyntaxError:
            return None  # It would fail in the function too.
        names = {it.argument for it in steps_of(code) if it.does == "global"}
        if any(name in names and is_lookup(it) for (name, *_), it in self._locals.items()):
            raise self._refusal(mode)
        self._found.append(FunctionType(code, self._globals))
        return None

    def _starts_in_library(self, at: int) -> bool:
        """Whether the name that is built here starts with a library's, like `f"scipy.{x}"`."""
        does, text = self._step(at)
        if does != "constant" or type(text) is not str or self._step(at + 1).does == "attribute":
            return False
        top, dot, _ = text.partition(".")
        is_whole = dot or self._step(at + 1).does in ("constant", "BUILD_LIST")
        return bool(top and is_whole) and "%" not in top and is_library_name(top)

    def _literal(self, at: int) -> Any:
        does, argument = self._step(at)
        if does == "global" and argument in ("__name__", "__package__"):
            return self._globals.get(argument)
        return argument if does == "constant" else _MISSING

    def _arguments(self, at: int) -> tuple[list[Any], int]:
        """The arguments of a call and where it ends, if they are literals in the usual order."""
        arguments = []
        while (literal := self._literal(at)) is not _MISSING:
            arguments.append(literal)
            at += 1
        orders = (), ("package",), ("name",), ("name", "package")
        is_call = any(self._step(at) == ("call", (len(arguments), it)) for it in orders)
        return arguments if is_call else [], at + 1

    def _key(self, at: int) -> tuple[str, int] | None:
        """The literal in `[...]` or `.get(...)`, and where that ends."""
        if self._step(at) == ("attribute", "get"):
            arguments, end = self._arguments(at + 1)
        else:
            is_item = self._step(at + 1).does == "item"
            arguments, end = [self._literal(at)] if is_item else [], at + 2
        return (arguments[0], end) if arguments and type(arguments[0]) is str else None

    def _check_attributes(self) -> None:
        """Some attributes lead to code from any object."""
        is_method = "." in self._function.__qualname__.rpartition("<locals>.")[2]
        attributes = {
            at: name for at, (does, name) in enumerate(self._steps) if does == "attribute"
        }
        for at, name in attributes.items():
            if name in ("__globals__", "f_globals"):
                key = self._key(at + 1)
                if key is None or key[0] not in ("__name__", "__file__", "__package__"):
                    raise self._refusal(name)
            elif name == "__subclasses__" and at not in self._with_subclasses:
                is_of_own_class = is_method and self._step(at - 1) == ("local", "cls")
                if not is_of_own_class:  # That class brings its subclasses itself.
                    raise self._refusal(name)
        if {"query", "eval"} & set(attributes.values()):
            # pandas takes `@name` in an expression from its caller's globals.
            texts = (it for does, it in self._steps if does == "constant" and type(it) is str)
            names = {name for text in texts for name in re.findall(r"(?<!\w)@(\w+)", text)}
            self._found += ((it, self._globals[it]) for it in sorted(names & self._globals.keys()))


def _absolute(name: str, package: str | None) -> str | None:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return None  # It would fail in the function too.


def _module(name: str) -> ModuleType | None:
    """Of libraries, only those that have lookups are imported for this."""
    if name.partition(".")[0] in _LOOKUPS and name.partition(".")[0] != "importlib":
        return importlib.import_module(name.partition(".")[0])
    return sys.modules.get(name) or import_own(name)


def _fetch(module: ModuleType, name: str) -> Any:
    """An attribute of the user's module, even if `__getattr__` or an import has yet to make it."""
    try:
        return getattr(module, name)
    except AttributeError:
        part = import_own(f"{module.__name__}.{name}") if "__path__" in vars(module) else None
        return part or _MISSING
    except Exception as error:
        if is_interrupt(error):
            raise
        raise TypeError(f"it uses {module.__name__}.{name}, which raises {error!r}") from error
