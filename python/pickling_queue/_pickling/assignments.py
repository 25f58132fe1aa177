"""Finding which globals and class attributes a call assigns, or changes in place.

It watches the modules and the classes that the function's code leads to, outside the installed
libraries. It compares each one's names before and after, and the contents of those that the code
mentions or is given.
"""

from __future__ import annotations

import dis
import functools
import pickle
import sys
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeAlias

from .._adapters import derives_from
from .wrappers import CACHED

#: A value whose pickle is longer is not compared, and counts as changed.
_MOST_COMPARED = 16 << 20

#: A module's globals, or a class.
Holder: TypeAlias = "dict[str, Any] | type"

_CODE = FunctionType, CACHED, ModuleType, type, property, staticmethod, classmethod
#: Classes and modules are watched by their members instead.
_UNCHANGING = (
    *_CODE,
    str,
    bytes,
    functools.cached_property,
    GetSetDescriptorType,
    MemberDescriptorType,
)


def unwrapped(function: Any, arguments: Iterable[object]) -> tuple[Any, list[object]]:
    """The function behind any partial or method, and all that it is called with."""
    given = list(arguments)
    while isinstance(function, functools.partial):
        given += [*function.args, *function.keywords.values()]
        function = function.func
    if isinstance(function, MethodType | BuiltinMethodType):
        given.append(function.__self__)
    elif not isinstance(function, _CODE):
        given.append(function)
    return getattr(function, "__func__", function), given


def is_users(module: str | None) -> bool:
    """Whether a module that has been imported is neither Python's nor an installed library's."""
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
    return package not in sys.stdlib_module_names and "-packages/" not in path


class Watch:
    """Make a watch just before calling `function` with `arguments`. It also watches `main`."""

    def __init__(self, function: Any, arguments: Iterable[object], main: dict[str, Any]) -> None:
        self._function, given = unwrapped(function, arguments)
        self._package = (getattr(self._function, "__module__", None) or "").partition(".")[0]
        self._holders: dict[int, Holder] = {id(main): main}
        reached = self._explore([*given, self._function])
        self._before = {key: dict(_members(it)) for key, it in self._holders.items()}
        self._checksums: dict[tuple[int, str], int | None] = {}
        # Another name may stand for a part of what it reaches.
        self._compare(self._compare(reached))

    def _compare(self, wanted: Container[int]) -> set[int]:
        """Takes checksums of the members that have these ids. Returns the ids of their parts."""
        parts: set[int] = set()
        for key, members in self._before.items():
            for name, value in members.items():
                if id(value) in wanted and (key, name) not in self._checksums:
                    self._checksums[key, name] = _checksum(value, parts)
        return parts

    def assigned(self) -> Iterator[tuple[Holder, set[str]]]:
        """After the call: each holder that has changed, with the names."""
        for key, holder in self._holders.items():
            members = dict(_members(holder))
            names = {name for name in members if self._has_changed(key, name, members[name])}
            # The function may have assigned the very object that was there.
            if holder is getattr(self._function, "__globals__", None):
                steps = dis.get_instructions(self._function.__code__)
                names |= {it.argval for it in steps if it.opname == "STORE_GLOBAL"}
            if names := {name for name in names if not name.startswith(("__", "_abc_"))}:
                yield holder, names

    def _has_changed(self, key: int, name: str, value: object) -> bool:
        if self._before[key].get(name, self) is not value:
            return True
        if (key, name) not in self._checksums:
            return False
        return (old := self._checksums[key, name]) is None or old != _checksum(value, set())

    def _explore(self, unvisited: list[Any]) -> dict[int, object]:
        seen: dict[int, object] = {}
        while unvisited:
            if id(value := unvisited.pop()) not in seen:
                seen[id(value)] = value
                unvisited += self._visit(value)
        return seen

    def _visit(self, value: Any) -> list[Any]:
        """Returns what it leads to."""
        kind = type(value)
        if kind is FunctionType:
            return self._visit_function(value)
        if kind is MethodType:
            return [value.__self__, value.__func__]
        if kind in (CACHED, staticmethod, classmethod):
            return [value.__wrapped__]
        if kind is functools.partial:
            return [value.func, *value.args]
        if not issubclass(kind, type):
            return [kind]
        if not self._is_users(value.__module__):
            return []
        self._holders[id(value)] = value
        return [*value.__bases__, *vars(value).values()]

    def _visit_function(self, function: FunctionType) -> list[Any]:
        found = [vars(function).get("__wrapped__")]
        if not self._is_users(function.__globals__.get("__name__")):
            return found
        names = _names_in(function.__code__)
        # The function's own globals, and those of the modules that it names or imports.
        namespaces = [function.__globals__]
        modules = [it.get(name) for name in names for it in (function.__globals__, sys.modules)]
        for module in modules:
            if type(module) is ModuleType and self._is_users(vars(module).get("__name__")):
                namespaces.append(vars(module))
        for namespace in namespaces:
            self._holders[id(namespace)] = namespace
            found += [namespace[name] for name in names & namespace.keys()]
        return found

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        is_own = package == self._package and package not in sys.stdlib_module_names
        return is_own or is_users(module)


def _members(holder: Holder) -> Mapping[str, Any]:
    return vars(holder) if isinstance(holder, type) else holder


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(it) for it in code.co_consts if type(it) is CodeType)
    return set(code.co_names).union(*inner)


def _checksum(value: Any, parts: set[int]) -> int | None:
    """`None` if it cannot be compared. It adds the ids of what `value` is made of to `parts`."""
    if type(value) is CACHED:
        return int(value.cache_info().misses)
    if type(value) is FunctionType:
        state = vars(value), value.__defaults__, value.__kwdefaults__
        return _checksum(state, parts) or 0
    if isinstance(value, _UNCHANGING):
        return 0
    checksum = size = 0

    def add(part: Any) -> None:
        nonlocal checksum, size
        data = part.raw() if type(part) is pickle.PickleBuffer else part
        if (size := size + len(data)) > _MOST_COMPARED:
            raise OverflowError
        checksum = zlib.crc32(data, checksum)

    try:
        (summarizer := _Summarizer(SimpleNamespace(write=add), 5)).dump(value)
    except Exception:
        return None
    parts.update(summarizer.memo.copy())
    return checksum


class _Summarizer(pickle.Pickler):
    """This pickler copies nothing large, and needs no class to be found by its name."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, _CODE):
            return NotImplemented if obj is tuple else (tuple, ([id(obj)],))
        if derives_from(kind, "torch", "Tensor"):
            from .._private.torch import changes_to

            return tuple, ([obj.data_ptr(), changes_to(obj)],)
        if derives_from(kind, "numpy", "ndarray") and obj.nbytes > _MOST_COMPARED:
            raise OverflowError
        return NotImplemented
