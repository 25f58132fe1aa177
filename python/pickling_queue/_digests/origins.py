"""Telling a library's modules from the user's own."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

_PACKAGE_FOLDERS = frozenset(("site-packages", "dist-packages"))


def is_library(name: str | None) -> bool:
    """Whether the module is Python's, is compiled, or is a file of an installed distribution."""
    # A module may have been imported by a name that is not in `sys.modules`, as in `torch._C`.
    top = (name or "__main__").partition(".")[0]
    if top in ("__main__", "__mp_main__") or (module := sys.modules.get(top)) is None:
        return False
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return _is_library_at(top, next(iter(places), None))


def import_own(name: str) -> ModuleType | None:
    """Imports a module, unless it is a library's or there is none."""
    top = name.partition(".")[0]
    if top in sys.modules:
        is_own = not is_library(top)
    elif (spec := importlib.util.find_spec(top)) is None:
        return None
    else:
        file = spec.origin if spec.has_location else None
        is_own = not _is_library_at(top, next(iter(spec.submodule_search_locations or ()), file))
    try:
        return importlib.import_module(name) if is_own else None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        raise TypeError(f"it imports {name}, which raises {error!r}") from error


@functools.cache
def _is_library_at(top: str, place: str | None) -> bool:
    if place is None:
        return top in sys.builtin_module_names or top in sys.stdlib_module_names
    path, standard = Path(place), map(sysconfig.get_path, ("stdlib", "platstdlib"))
    if path.suffix == ".so" or top == "pickling_queue":
        return True
    if any(map(path.is_relative_to, standard)) and _PACKAGE_FOLDERS.isdisjoint(path.parts):
        return True
    # A top-level name may stand for a module that lies deep in a package.
    ways = path, *path.parents
    return any(
        it.name in _installed_in(it.parent, _changed_at(it.parent)) for it in ways if it.name
    )


def _changed_at(folder: Path) -> int:
    return folder.stat().st_mtime_ns if folder.exists() else 0


@functools.lru_cache(maxsize=64)
def _installed_in(folder: Path, changed_at: int) -> frozenset[str]:
    """The files and folders that distributions have put there. An editable one puts no code."""
    names = set[str]()
    for distribution in importlib.metadata.distributions(path=[str(folder)]):
        if (record := distribution.read_text("RECORD")) is not None:
            names.update(line.partition(",")[0].partition("/")[0] for line in record.splitlines())
        elif folder.name in _PACKAGE_FOLDERS:
            # Debian's have no record. Elsewhere, this is what a build leaves in a source tree.
            tops = (distribution.read_text("top_level.txt") or "").split()
            names.update(tops, (f"{top}.py" for top in tops))
    return frozenset(names)
