"""The globals of code that travels by value, in a pool's worker.

Such code sees its sender's globals as they were when it was sent, but for those that the worker's
initializer has set. cloudpickle gives the first half: each message's functions get private globals.

Where the initializer has set some of a module's globals, those are *kept*, and the namespace that
has them is that module's *home*. A job's functions are rebuilt in the home. The other globals that
they bring are laid over it until the job ends.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from .._private import stdlib
from .assignments import Watch, is_users, unwrapped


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
#: Whether the initializer is being unpickled.
_is_receiving = False


def start(inherits_main: bool) -> None:
    """In a new worker. If it `inherits_main`, jobs bring only the globals that it lacks."""
    for inherited in _homes, _kept_attributes, covered:
        inherited.clear()
    if inherits_main:
        _homes["__main__"] = _Home(vars(sys.modules["__main__"]))


def given_to(initializer: Callable[..., object], initargs: tuple[Any, ...]) -> dict[str, Any]:
    """In the sender: the globals of `__main__` that an initializer gets as arguments or as `self`.

    They are sent beside it, so that in the worker they are the same objects too.
    """
    given = {id(it) for it in unwrapped(initializer, initargs)[1]}
    main = list(vars(sys.modules["__main__"]).items())
    return {name: it for name, it in main if id(it) in given and not name.startswith("__")}


def receive(load: Callable[[], tuple[Any, ...]], lacks_main: bool) -> tuple[Any, ...]:
    """Unpickles an initializer and its arguments, in a worker that did not inherit them.

    One that comes by value must set the globals of the worker's own modules, as one by name would.
    """
    global _is_receiving
    _homes["__main__"] = _Home({"__name__": "__main__"} if lacks_main else _scripts_globals())
    _is_receiving = True
    initializer, initargs, given = load()
    _is_receiving = False
    _homes["__main__"].namespace.update(given)
    covered.clear()
    return initializer, initargs


def _scripts_globals() -> dict[str, Any]:
    """`multiprocessing` runs the script, and then copies its globals into a new `__main__`."""
    main = vars(sys.modules["__main__"])
    members = (part for it in main.values() for part in _with_members(it))
    spaces = (it.__globals__ for it in members if type(it) is FunctionType)
    return next((it for it in spaces if it.get("__name__") == "__mp_main__"), main)


def _with_members(value: object) -> Iterable[object]:
    return vars(value).values() if issubclass(type(value), type) else [value]


def run_initializer(initializer: Callable[..., object], initargs: tuple[Any, ...]) -> None:
    main = _homes["__main__"].namespace if _homes else vars(sys.modules["__main__"])
    watch = Watch(initializer, initargs, main)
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


def adapt_function(reduced: stdlib.ByValue) -> Any:
    """Changes how cloudpickle has `reduced` a function of a job."""
    make, arguments, state, _, _, set_state = reduced
    return _make_function, (make, *arguments), (set_state, state), None, None, _fill_function


def _module_of(namespace: dict[str, Any]) -> str:
    name: str = namespace.get("__name__", "")
    return "__main__" if name == "__mp_main__" else name


def _make_function(make: Any, code: Any, private: dict[str, Any], *rest: Any) -> Any:
    module = _module_of(private)
    if _is_receiving and module and module not in _homes:
        with contextlib.suppress(ImportError):
            namespace = vars(importlib.import_module(module))
            if is_users(module):
                _homes[module] = _Home(namespace)
    home = _homes.get(module)
    if _is_receiving and home:
        home.namespace.update(private | home.namespace)  # Its `__package__` and the like.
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
