"""Sending the functions and classes of a `__main__` that the receiver cannot import, by value.

cloudpickle gives each function that it rebuilds a private copy of the globals that it uses. Then a
pool's initializer could not leave a model in a global for its jobs. So here all the functions of
one `__main__` share one namespace in each process, as they do where they were defined:

- A function brings the globals that it uses, each with a *version*: a digest of its value.
- A worker takes a global from its ancestors only if they have changed it since it last did. So it
  sees each redefinition, and otherwise keeps what it has made of that global itself.
- Nothing that comes from a worker changes a global or a class that its ancestors have.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import multiprocessing
import os
import pickle
import sys
import weakref
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from .._signals import is_interrupt

#: Tells this program's `__main__` from any other's. Forks keep it, since they have the same one.
_OWN = os.urandom(16).hex()

#: The stand-ins for other programs' `__main__`, and the versions that each namespace last took.
_namespaces: dict[str, dict[str, Any]] = {}
_versions: dict[tuple[str, str], bytes] = {}
#: The classes that have their attributes already.
_whole_classes: weakref.WeakSet[type] = weakref.WeakSet()


def is_importable() -> bool:
    """Whether a spawned child runs this `__main__` again, and so has its functions and classes."""
    main = sys.modules["__main__"]
    if (name := getattr(getattr(main, "__spec__", None), "name", None)) is not None:
        return bool(name.rpartition(".")[2] != "__main__")
    return os.path.isfile(getattr(main, "__file__", None) or "")


def before_fork() -> None:
    """Makes sure that a class which the child inherits, and is then sent by value, is one class."""
    import cloudpickle

    pickler = cloudpickle.Pickler(io.BytesIO())
    for value in list(vars(sys.modules["__main__"]).values()):
        if issubclass(type(value), type) and value.__module__ == "__main__":
            # This gives it the number by which cloudpickle knows it again.
            with contextlib.suppress(Exception):
                pickler.reducer_override(value)
            _whole_classes.add(value)


def adapt(code: Any, reduced: Any, sends_own: bool) -> Any:
    """Changes how cloudpickle has `reduced` a function or a class, if that is of a `__main__`."""
    if not isinstance(reduced, tuple) or len(reduced) < 6:
        return reduced
    make, arguments, state, _, _, set_state = reduced
    if not isinstance(code, FunctionType):
        if code.__module__ != "__main__" or not (sends_own or code in _whole_classes):
            return reduced
        _whole_classes.add(code)
        return make, arguments, (set_state, state, _depth()), None, None, _fill_class

    origin = next((it for it, known in _namespaces.items() if known is code.__globals__), None)
    if origin is None and sends_own and code.__globals__ is _namespace(_OWN):
        origin = _OWN
    if origin is None:
        return reduced
    used = {name: (value, _version(value)) for name, value in state[1]["__globals__"].items()}
    state = set_state, (state[0], state[1] | {"__globals__": {}}), _depth(), origin, used
    arguments = make, origin, arguments[0], *arguments[2:]
    return _make_function, arguments, state, None, None, _fill_function


def _depth() -> int:
    """How many ancestors this process has within the program."""
    return len(multiprocessing.current_process()._identity)


def _version(value: object) -> bytes | None:
    """`None` for what must be taken to have changed."""
    if isinstance(value, FunctionType | type | ModuleType):
        return None
    digest = hashlib.sha256()

    def add(part: Any) -> None:
        digest.update(part.raw() if isinstance(part, pickle.PickleBuffer) else part)

    try:
        pickle.Pickler(SimpleNamespace(write=add), 5).dump(value)
    except Exception as error:
        if is_interrupt(error):
            raise
        return None
    return digest.digest()


def _namespace(origin: str) -> dict[str, Any]:
    if origin == _OWN:
        return vars(sys.modules["__main__"])
    return _namespaces.setdefault(origin, {"__name__": "__main__"})


def _make_function(make: Any, origin: str, code: Any, *rest: Any) -> Any:
    return make(code, _namespace(origin), *rest)


def _fill_function(function: FunctionType, sent: tuple[Any, ...]) -> None:
    set_state, state, depth, origin, used = sent
    namespace = function.__globals__
    builtins = namespace.get("__builtins__")
    set_state(function, state)
    if builtins is not None:
        namespace["__builtins__"] = builtins
    is_from_ancestor = depth < _depth()
    for name, (value, version) in used.items():
        has_changed = version is None or version != _versions.get((origin, name))
        if name not in namespace or (is_from_ancestor and has_changed):
            namespace[name], _versions[origin, name] = value, version


def _fill_class(kind: type, sent: tuple[Any, ...]) -> None:
    set_state, state, depth = sent
    if depth < _depth() or kind not in _whole_classes:
        set_state(kind, state)
        _whole_classes.add(kind)
