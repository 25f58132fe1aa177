"""Telling a library's modules from the user's own."""

from __future__ import annotations

import functools
import hashlib
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from importlib.metadata import Distribution, distributions
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from .._signals import is_interrupt

_PACKAGE_FOLDERS = frozenset(("site-packages", "dist-packages"))


def is_library(name: str | None) -> bool:
    """Whether the module is Python's, is compiled, or is a file of an installed distribution."""
    # A module may have been imported by a name that is not in `sys.modules`, as in `torch._C`.
    top, *parts = (name or "__main__").split(".")
    if top in ("__main__", "__mp_main__") or (module := sys.modules.get(top)) is None:
        return False
    # The user's packages may share a namespace package with a library's.
    while parts and _is_namespace(module) and f"{top}.{parts[0]}" in sys.modules:
        module = sys.modules[top := f"{top}.{parts.pop(0)}"]
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return _is_library_at(top, next(iter(places), None))


def is_own_module(value: object) -> bool:
    if not issubclass(type(value), ModuleType):
        return False
    return is_own_namespace(vars(value)) or not is_library(getattr(value, "__name__", None))


def is_own_namespace(names: dict[str, Any]) -> bool:
    """Whether these are the globals of one of the user's modules, or of a file of theirs."""
    name, file = names.get("__name__"), names.get("__file__")
    if type(name) is not str:
        return False
    if getattr(sys.modules.get(name), "__dict__", None) is names:
        return not is_library(name)
    # A module that was loaded from a path may have any name, even a library's.
    return type(file) is str and not _is_library_at(name, file)


def is_own(value: Any) -> bool:
    """Whether it is a function, class or module that the user wrote, whatever name it goes by."""
    if type(value) is FunctionType:
        return is_own_namespace(value.__globals__)
    if issubclass(type(value), type):
        # Cython keeps its own types in a module that has no file, and so looks like the user's.
        home = str(value.__module__)
        return home in sys.modules and not home.startswith("_cython_") and not is_library(home)
    return is_own_module(value)


def own_binary(module: object) -> bytes | None:
    """The hash of an extension module's file, unless Python or a distribution installed that."""
    file = vars(module).get("__file__") if issubclass(type(module), ModuleType) else None
    return _hash_unless_installed(file) if type(file) is str and file.endswith(".so") else None


def is_library_name(top: str) -> bool:
    """Whether nothing under this top-level name is the user's. It imports nothing."""
    return not _is_own_name(top)


def release_of(module: str) -> tuple[str, ...]:
    """The name and version of what installed it, unless that is Python. It imports nothing."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top in ("", "__main__", "pickling_queue"):
        return ()
    if (found := sys.modules.get(top)) is not None:
        folders, file = vars(found).get("__path__"), vars(found).get("__file__")
    elif (spec := importlib.util.find_spec(top)) is not None:
        folders, file = spec.submodule_search_locations, spec.origin
    else:
        return ()
    return sum(map(_release_at, filter(None, folders or [file])), ())


@functools.cache
def _release_at(place: str) -> tuple[str, ...]:
    """What was installed from git has its commit too."""
    texts = [
        (
            it.read_text("METADATA") or it.read_text("PKG-INFO") or "",
            it.read_text("direct_url.json"),
        )
        for it in _installers_of(Path(place))
    ]
    return tuple(sorted(" ".join(_release_in(*it)) for it in texts))


def _release_in(metadata: str, origin: str | None) -> list[str]:
    fields = re.findall(r"^(?:Name|Version): *(\S+)", metadata, re.MULTILINE)[:2]
    return fields + re.findall(r'"commit_id": *"(\w+)"', origin or "")


def import_own(name: str) -> ModuleType | None:
    """Imports a module, unless it is a library's or there is none."""
    try:
        return importlib.import_module(name) if _is_own_name(name) else None
    except Exception as error:
        if is_interrupt(error):
            raise
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        raise TypeError(f"it imports {name}, which raises {error!r}") from error


def _is_own_name(name: str) -> bool:
    top, *parts = name.split(".")
    while True:
        if top in sys.modules:
            is_own, is_namespace = not is_library(top), _is_namespace(sys.modules[top])
        elif not top or (spec := importlib.util.find_spec(top)) is None:
            return False
        else:
            folders, file = spec.submodule_search_locations, spec.has_location and spec.origin
            is_own = not _is_library_at(top, next(iter(folders or ()), file or None))
            is_namespace = bool(folders) and spec.origin is None
        if not (parts and is_namespace):
            return is_own
        top = f"{top}.{parts.pop(0)}"


def _is_namespace(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), importlib.machinery.NamespaceLoader)


@functools.cache
def _hash_unless_installed(file: str) -> bytes | None:
    """The hash is kept, since the loaded code stays the same when the file is built again."""
    path = Path(file)
    if _is_installed(path) or path.parent == Path(__file__).parents[1]:
        return None
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError as error:
        if is_interrupt(error):
            raise
        raise TypeError(f"it uses code from {file}, which cannot be read: {error}") from error


@functools.cache
def _is_library_at(top: str, place: str | None) -> bool:
    if place is None:
        return top in sys.builtin_module_names or top in sys.stdlib_module_names
    return place.endswith(".so") or top == "pickling_queue" or _is_installed(Path(place))


def _is_installed(path: Path) -> bool:
    standard = map(sysconfig.get_path, ("stdlib", "platstdlib"))
    if any(map(path.is_relative_to, standard)) and _PACKAGE_FOLDERS.isdisjoint(path.parts):
        return True
    return bool(_installers_of(path))


def _installers_of(path: Path) -> list[Distribution]:
    # A top-level name may stand for a module that lies deep in a package.
    ways = (it for it in (path, *path.parents) if it.name)
    found = (_installed_in(it.parent, _changed_at(it.parent)).get(it.name) for it in ways)
    return next(filter(None, found), [])


def _changed_at(folder: Path) -> int:
    return folder.stat().st_mtime_ns if folder.exists() else 0


@functools.lru_cache(maxsize=64)
def _installed_in(folder: Path, changed_at: int) -> dict[str, list[Distribution]]:
    """The files and folders that distributions have put there. An editable one puts no code."""
    installers = dict[str, list[Distribution]]()
    for distribution in distributions(path=[str(folder)]):
        names = set[str]()
        if (record := distribution.read_text("RECORD")) is not None:
            names.update(line.partition(",")[0].partition("/")[0] for line in record.splitlines())
        elif folder.name in _PACKAGE_FOLDERS:
            # Debian's have no record. Elsewhere, this is what a build leaves in a source tree.
            tops = (distribution.read_text("top_level.txt") or "").split()
            names.update(tops, (f"{top}.py" for top in tops))
        for name in names:
            installers.setdefault(name, []).append(distribution)
    return installers
