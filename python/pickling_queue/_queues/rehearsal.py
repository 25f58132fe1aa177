"""Finding out whether a message whose unpickling was cut short can be unpickled again.

Its arrays lie in blocks, which the user's own code may have changed in place the first time. So the
pickle is run with a stand-in for all such code, to see what that is given.
"""

from __future__ import annotations

import enum
import gc
import io
import pickle
from typing import Any

from .._native import Message

# What these make of a message's arrays, they make without writing to them.
_READ_ONLY_PACKAGES = (
    "builtins collections copyreg datetime jax numpy pandas pathlib pickling_queue polars pyarrow"
    " torch"
)
_HOLD_NO_BLOCK = type(None), int, float, complex, str, bytes, bytearray, type, enum.Enum


def can_start_again(message: Message) -> bool:
    """False if decoding it may have closed its descriptors, or changed its arrays in place."""
    if message.descriptors:
        return False
    if not message.blocks:
        return True
    rehearsal = _Rehearsal(message)
    try:
        rehearsal.load()
        return not _may_hold_a_block(rehearsal.given)
    except Exception:
        return False
    finally:
        rehearsal.given.clear()  # The stand-in is a class, so only the collector would free it.


class _StandIn:
    """For a class or a function, and for what that returns."""

    given: list[object]

    def __new__(cls, *args: object, **kwargs: object) -> _StandIn:
        cls.given.append((args, kwargs))
        return super().__new__(cls)

    def __setstate__(self, *args: object) -> None:
        self.given.append(args)

    append = extend = __setitem__ = __setstate__


class _Rehearsal(pickle.Unpickler):
    def __init__(self, message: Message) -> None:
        super().__init__(io.BytesIO(message.pickle), buffers=message.blocks)
        #: All that the user's code would be given.
        self.given: list[object] = []
        self._stand_in = type("StandIn", (_StandIn,), {"given": self.given})

    def find_class(self, module: str, name: str, /) -> Any:
        found, package = super().find_class(module, name), module.partition(".")[0]
        if package == "cloudpickle":
            raise pickle.UnpicklingError("no stand-in may pass for code that travels by value")
        is_harmless = package in _READ_ONLY_PACKAGES.split() or isinstance(found, enum.EnumType)
        return found if is_harmless or _only_holds_fields(found) else self._stand_in


def _only_holds_fields(kind: Any) -> bool:
    if not isinstance(kind, type) or hasattr(kind, "__setstate__"):
        return False
    is_named_tuple = issubclass(kind, tuple) and "_fields" in vars(kind)
    inherited = ("__reduce__", "__reduce_ex__", *(() if is_named_tuple else ("__new__",)))
    return all(getattr(kind, name) is getattr(object, name) for name in inherited)


def _may_hold_a_block(unseen: list[object]) -> bool:
    seen: dict[int, object] = {}
    while unseen:
        if id(it := unseen.pop()) in seen or isinstance(it, (*_HOLD_NO_BLOCK, _StandIn)):
            continue
        if not isinstance(it, tuple | list | dict | set | frozenset):
            return True
        seen[id(it)] = it
        unseen += gc.get_referents(it)
    return False
