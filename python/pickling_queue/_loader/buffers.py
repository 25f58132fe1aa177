"""Counting the items that a stream has read and not yet given.

A stream's own state may leave out a buffer that is seldom emptied, such as a bucket for rare
lengths. The next batch is then right, and samples are lost all the same. But the stream that has
been restored holds fewer items than the first one did, and that shows it.
"""

from __future__ import annotations

import enum
import functools
import gc
from collections import deque
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from torch.utils.data import IterableDataset

from .held import ATOMS, attributes_of, is_users_class

_BUFFERS = list, deque, dict, set
_LIST_ITERATORS: tuple[type, ...] = type(iter([])), type(reversed([]))
#: A container with more items than this is counted by its length alone.
_MANY = 64


class _Role(enum.Enum):
    #: An iterator or a stream.
    SOURCE = enum.auto()
    BUFFER = enum.auto()
    #: A tuple, or an object of the user's. It may hold buffers.
    HOLDER = enum.auto()


_SOURCE, _BUFFER, _HOLDER = _Role.SOURCE, _Role.BUFFER, _Role.HOLDER


def _find_role(kind: type) -> _Role | None:
    if hasattr(kind, "__next__") or IterableDataset in kind.__mro__:
        return _SOURCE
    if issubclass(kind, _BUFFERS):
        return _BUFFER
    return _HOLDER if kind is tuple or is_users_class(kind) else None


_role_of: Callable[[type], _Role | None] = functools.lru_cache(maxsize=1024)(_find_role)


def counts_in(samples: Iterator[Any] | None) -> dict[str, int]:
    """By the name of each variable or attribute of this iterator, and of those that it reads."""
    sources: list[Any] = [samples]
    seen, counted, named = {id(samples)}, set[int](), list[tuple[str, Any]]()
    for source in sources:
        # A loop's iterator has no name, and neither has what `map` or `zip` reads.
        parts = gc.get_referents(source)
        if type(source) in _LIST_ITERATORS:
            # This list is being given out, so the next batch would show that it was missing.
            counted.update(map(id, parts))
            continue
        owner, variables = _variables_of(source)
        named += [
            (f"{owner}.{name}", it)
            for name, it in variables.items()
            if _role_of(type(it)) in (_BUFFER, _HOLDER)
        ]
        for part in (parts := [*parts, *variables.values()]):
            if type(part) in (list, tuple) and part and _role_of(type(part[0])) is _SOURCE:
                parts += [it for it in part[:_MANY] if _role_of(type(it)) is _SOURCE]
            elif _role_of(type(part)) is _SOURCE and id(part) not in seen:
                seen.add(id(part))
                sources.append(part)
    counts = dict[str, int]()
    for name, value in named:
        if count := _items_in(value, counted, depth=2):
            counts[name] = counts.get(name, 0) + count
    return counts


def shortfall(known: dict[str, int] | None, found: dict[str, int]) -> str | None:
    """Says which buffer has fewer items than are `known` to have been there, if any does."""
    for name, count in (known or {}).items():
        if (left := found.get(name, 0)) < count:
            return f"its state leaves out {count - left} of the {count} items in {name}"
    return None


def _variables_of(source: Any) -> tuple[str, dict[str, Any]]:
    if type(source) is GeneratorType and source.gi_frame is not None:
        return source.gi_code.co_qualname, dict(source.gi_frame.f_locals)
    return type(source).__qualname__, attributes_of(source).copy()


def _items_in(value: Any, counted: set[int], depth: int) -> int:
    """With those of the buffers that lie in it, down to `depth`."""
    if (role := _role_of(type(value))) not in (_BUFFER, _HOLDER) or id(value) in counted:
        return 0
    counted.add(id(value))
    if role is _HOLDER:
        count, parts = 0, value if type(value) is tuple else attributes_of(value).values()
    else:
        count, parts = len(value), dict.values(value) if isinstance(value, dict) else value
    if depth and len(parts) <= _MANY and not ATOMS.issuperset(map(type, parts)):
        # The stream may have a thread that changes it meanwhile.
        count += sum([_items_in(part, counted, depth - 1) for part in list(parts)])
    return count
