"""Which of a file's names the caller's `allow` stands for."""

from __future__ import annotations

import contextlib
import enum
import importlib
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._private.stdlib import RENAMED_MODULES, RENAMED_NAMES
from . import internals
from .unknown import full_name

#: What is returned for a name that stands for nothing, since a name may stand for `None`.
NOTHING: Any = object()

#: Python 2's names, as protocol 2 writes them, once their module has its name of today.
_RENAMED_WITHIN = {
    ((RENAMED_MODULES | {"exceptions": "builtins"}).get(module, module), name): today
    for (module, name), today in RENAMED_NAMES.items()
}


class Allowed:
    def __init__(self, entries: Iterable[Any]) -> None:
        #: By each name that the caller gave, its object, or the error that it cannot be found with.
        self._named: dict[str, Any] = {}
        self._prefixes: list[str] = []
        self.warnings: list[str] = []
        for entry in entries:
            if isinstance(entry, str):
                self._add_name(entry)
            elif hasattr(entry, "__qualname__") and hasattr(entry, "__module__"):
                self._named[full_name(entry)] = entry
            else:
                raise TypeError(f"allow takes classes, functions and their names, not {entry!r}")
        self._objects = {
            name: it for name, it in self._named.items() if not isinstance(it, ImportError)
        }
        owners = [
            *self._prefixes,
            *(getattr(it, "__module__", "") for it in self._objects.values()),
        ]
        self._has_pandas = any(_package(owner or "") == "pandas" for owner in owners)

    def __bool__(self) -> bool:
        return bool(self._named or self._prefixes)

    def _add_name(self, entry: str) -> None:
        name = entry.removesuffix(".*")
        found = _find_dotted(name) if all(map(str.isidentifier, name.split("."))) else NOTHING
        if name != entry:
            self._prefixes.append(f"{name}.")
        elif found is NOTHING or isinstance(found, ModuleType):
            self._named[entry] = ImportError(f"{entry} is allowed, but there is no such object")
        else:
            self._named[entry] = found
        if found is NOTHING:
            self.warnings.append(f"allow={entry!r} matches nothing: it cannot be imported")
        elif name == entry and isinstance(found, ModuleType):
            self.warnings.append(
                f"allow={entry!r} matches nothing: it is a module; write '{name}.*'"
            )

    def moved(self, module: str, name: str) -> tuple[str, str]:
        """Where it is today, if it is one of pandas' and those are allowed."""
        return internals.moved(module, name) if self._has_pandas else (module, name)

    def find(self, module: str, name: str) -> Any:
        """The object, if it is allowed."""
        if isinstance(exact := self._named.get(f"{module}.{name}", NOTHING), ImportError):
            raise exact
        if exact is not NOTHING or not self or _is_special(f"{module}.{name}"):
            return exact
        module, name = _RENAMED_WITHIN.get((module, name)) or _since_python_2(module, name)
        if (found := self._by_another_name(module, name)) is not NOTHING:
            return found
        if f"{module}.{name}".startswith(tuple(self._prefixes)):
            # A module also has all that it has imported, such as `os`.
            found = _find_or_moved(module, name, within=_package(module))
        if found is NOTHING and self._has_pandas and internals.may_be_part(module, name):
            found = _find_or_moved(module, name, within=_package(module))
            return found if internals.is_part(found, name) else NOTHING
        return found

    def member(self, owner: Any, name: str) -> Any:
        """A member of an enum, which must itself be allowed."""
        return owner.__members__.get(name, NOTHING) if isinstance(owner, enum.EnumMeta) else NOTHING

    def _by_another_name(self, module: str, name: str) -> Any:
        """An allowed object that the same package has, or once had, in that module."""
        namesakes = {
            id(it): it
            for known, it in self._objects.items()
            if known.endswith(f".{name}")
            and _package(module) in (_package(known), _package(getattr(it, "__module__", "") or ""))
        }
        if not namesakes:
            return NOTHING
        if (there := _find(module, name)) is not NOTHING:
            return namesakes.get(id(there), NOTHING)
        return next(iter(namesakes.values())) if len(namesakes) == 1 else NOTHING


def _package(name: str) -> str:
    """A compiled module such as `_decimal` counts as the package that it serves."""
    return name.partition(".")[0].lstrip("_")


def _is_special(name: str) -> bool:
    """Such as `package.__main__`, which importing would run, or `function.__globals__`."""
    return any(part.startswith("__") and part.endswith("__") for part in name.split(".")[1:])


def _since_python_2(module: str, name: str) -> tuple[str, str]:
    renamed = RENAMED_NAMES.get((module, name))
    return renamed or (RENAMED_MODULES.get(module, module), name)


def find_trusted(module: str, name: str) -> Any:
    """As `pickle.load` finds it."""
    if module not in sys.modules:
        module, name = _since_python_2(module, name)
    elif not hasattr(sys.modules[module], name.partition(".")[0]):
        module, name = _RENAMED_WITHIN.get((module, name), (module, name))
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _find(module: str, name: str, within: str | None = None) -> Any:
    """`within` is the package that it must belong to, with each class on the way to it."""
    with contextlib.ExitStack() as stack:
        if name.partition(".")[0] not in getattr(sys.modules.get(module), "__dict__", ()):
            # A former name may be served with a warning, which the caller can do nothing about.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            found: Any = importlib.import_module(module)
        except (ImportError, ValueError):
            return NOTHING
        for part in name.split(".") if name else ():
            found = getattr(found, part, NOTHING)
            owner = getattr(found, "__module__", None) or type(found).__module__
            if found is NOTHING or (within is not None and _package(owner) != within):
                return NOTHING
    return found


def _find_or_moved(module: str, name: str, within: str | None = None) -> Any:
    """What has left a module is looked for in the packages above that."""
    while (found := _find(module, name, within)) is NOTHING and "." in module:
        module = module.rpartition(".")[0]
    return found


def _find_dotted(full: str) -> Any:
    """The module, or what is in it. It is not known where the module's name ends."""
    parts = full.split(".")
    if parts[0] == "pandas" and len(parts) > 1 and _find("pandas", "") is not NOTHING:
        parts = ".".join(internals.moved(*full.rsplit(".", 1))).split(".")
    for end in range(len(parts), 0, -1):
        if (found := _find(".".join(parts[:end]), ".".join(parts[end:]))) is not NOTHING:
            return found
    return _find_or_moved(*full.rsplit(".", 1)) if len(parts) > 2 else NOTHING
