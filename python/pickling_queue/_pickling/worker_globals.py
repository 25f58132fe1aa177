"""The globals of code that travels by value, in a pool's worker.

Such code sees its sender's globals as they were when it was sent, but for those that the worker's
initializer has set. cloudpickle gives the first half: each message's functions get private globals.

Where the initializer has set some of a module's globals, those are *kept*, and the namespace that
has them is that module's *home*. A job's functions are rebuilt in the home. The other globals that
they bring are laid over it until the job ends.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from .assignments import Watch


@dataclass
class _Home:
    namespace: dict[str, Any]
    kept: set[str] = field(default_factory=set)


#: By the module's name.
_homes: dict[str, _Home] = {}
#: The attributes that the initializer has set on classes.
_kept_attributes: dict[type, set[str]] = {}
#: What this job's globals have covered: the namespace, the name, its old value and the job's.
covered: list[tuple[dict[str, Any], str, object, object]] = []


def start(inherits_main: bool) -> None:
    """In a new worker. If it `inherits_main`, jobs bring only the globals that it lacks."""
    for inherited in _homes, _kept_attributes, covered:
        inherited.clear()
    if inherits_main:
        _homes["__main__"] = _Home(vars(sys.modules["__main__"]))


def run_initializer(initializer: Callable[..., object], initargs: tuple[Any, ...]) -> None:
    watch = Watch(initializer, initargs)
    initializer(*initargs)
    for holder, names in watch.assigned():
        if isinstance(holder, type):
            _kept_attributes[holder] = names
        else:
            _homes.setdefault(_module_of(holder), _Home(holder)).kept |= names


def uncover() -> None:
    """After a job. Functions that go by name must not find its globals in their module."""
    while covered:
        namespace, name, old, new = covered.pop()
        if namespace.get(name) is new:
            namespace[name] = old


def without_kept(kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
    kept = _kept_attributes.get(kind, ())
    return {name: value for name, value in attributes.items() if name not in kept}


def adapt_function(reduced: Any) -> Any:
    """Changes how cloudpickle has `reduced` a function of a job."""
    make, arguments, state, _, _, set_state = reduced
    return _make_function, (make, *arguments), (set_state, state), None, None, _fill_function


def _module_of(namespace: dict[str, Any]) -> str:
    name: str = namespace.get("__name__", "")
    return "__main__" if name == "__mp_main__" else name


def _make_function(make: Any, code: Any, private: dict[str, Any], *rest: Any) -> Any:
    home = _homes.get(_module_of(private))
    return make(code, home.namespace if home else private, *rest)


def _fill_function(function: FunctionType, sent: tuple[Any, ...]) -> None:
    set_state, (attributes, slots) = sent
    namespace = function.__globals__
    if (home := _homes.get(_module_of(namespace))) is not None:
        brought = {name: it for name, it in slots["__globals__"].items() if name not in home.kept}
        covered.extend(
            (namespace, it, namespace[it], brought[it]) for it in brought.keys() & namespace
        )
        slots = slots | {"__globals__": brought}
    set_state(function, (attributes, slots))
