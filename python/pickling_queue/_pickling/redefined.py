"""Sending a forked worker what a notebook has defined, or defined again, since the fork.

All else goes by name, and so keeps the globals that the worker inherited, picklable or not.
"""

from __future__ import annotations

import dis
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from .wrappers import CACHED


class Inherited:
    """The globals of `__main__`, as workers that are forked now will have them."""

    def __init__(self) -> None:
        self._main = vars(sys.modules["__main__"])
        self._then = {name: _reference(value) for name, value in list(self._main.items())}

    def has(self, name: str, checked: set[str]) -> bool:
        """Whether they have this global, and all the code of `__main__` that it leads to."""
        value = self._main.get(name)
        if name not in self._then or self._then[name]() is not value:
            return False
        if name in checked or not _is_of_main(value):
            return True
        checked.add(name)
        used = (it for it in _names_used_by(value) if _is_of_main(self._main.get(it)))
        return all(self.has(it, checked) for it in used)

    def lacks(self, code: Any) -> bool:
        """Whether `code` has a name in `__main__` that means something else to them."""
        if not _is_of_main(code) or "<" in code.__qualname__:
            return False
        name = code.__qualname__.partition(".")[0]
        return name in self._main and not self.has(name, set())

    def leave_out_of(self, function: FunctionType, used: dict[str, Any]) -> None:
        """Takes those that they have from the globals that a redefined function would bring."""
        if function.__globals__ is self._main and self.lacks(function):
            for name in [name for name in used if self.has(name, set())]:
                del used[name]


def _reference(value: object) -> Callable[[], object]:
    """Weak if possible, so that an earlier pool or a large array can still go."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _is_of_main(value: Any) -> bool:
    return issubclass(type(value), FunctionType | type | CACHED) and value.__module__ == "__main__"


def _names_used_by(code: Any) -> Iterator[str]:
    if isinstance(code, type):
        yield from (base.__name__ for base in code.__bases__)
        for member in list(vars(code).values()):
            function = member.fget if type(member) is property else member
            if type(function) in (classmethod, staticmethod, FunctionType):
                yield from _names_used_by(getattr(function, "__func__", function))
    elif type(code) is CACHED:
        yield from _names_used_by(code.__wrapped__)
    elif type(code) is FunctionType:
        yield from _globals_of(code.__code__)
        yield from _names_used_by(vars(code).get("__wrapped__"))


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> frozenset[str]:
    steps = dis.get_instructions(code)
    names = frozenset(it.argval for it in steps if it.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return names.union(*(_globals_of(it) for it in code.co_consts if type(it) is CodeType))
