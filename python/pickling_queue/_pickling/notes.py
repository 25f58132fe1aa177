"""What a pickle makes after its value, and then drops.

A pickle does not name the values of a named tuple, or the fields of a frozen dataclass with slots.
Rust needs those names to fill a struct, so they follow as such a *note*. Python passes over it.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Iterable
from typing import Any

#: Rust knows a tuple of names by this first item.
_FIELD_NAMES = "pickling_queue.fields"
_PROTOCOL = pickle.PROTO + b"\5"
_REDUCING = "__reduce__", "__reduce_ex__", "__getnewargs_ex__"


@functools.lru_cache(maxsize=1024)
def _field_names(kind: Any) -> tuple[str, ...] | None:
    """For a class whose fields are pickled by position, in the way that Python has made it."""
    if any(getattr(kind, it, None) is not getattr(object, it, None) for it in _REDUCING):
        return None
    if issubclass(kind, tuple):
        maker = next(vars(it) for it in kind.__mro__ if "__getnewargs__" in vars(it))
        is_named = getattr(maker["__getnewargs__"], "__module__", None) == "collections"
        return (_FIELD_NAMES, *maker["_fields"]) if is_named and "_fields" in maker else None
    if getattr(kind.__getstate__, "__module__", None) == "dataclasses":
        return _FIELD_NAMES, *(field.name for field in dataclasses.fields(kind))
    return None


def is_needed(kind: Any) -> bool:
    return _field_names(kind) is not None


def of_fields(kinds: Iterable[Any]) -> tuple[object, ...]:
    """The note for these classes."""
    return tuple([part for kind in kinds for part in (kind, _field_names(kind))])


def join(parts: list[bytes], count: int) -> None:
    """Makes one pickle of two from one pickler. The second, from `parts[count]` on, is dropped."""
    # Each STOP is replaced and not cut, since a frame may have counted it.
    parts[count - 1] = parts[count - 1][:-1] + pickle.MARK
    parts[count] = parts[count].removeprefix(_PROTOCOL)
    parts[-1] = parts[-1][:-1] + pickle.POP_MARK + pickle.STOP
