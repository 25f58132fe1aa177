"""Applying a context's reducers to the arguments of a forked process.

A fork inherits its arguments, many of which could not be pickled. So only the objects that have a
reducer are rebuilt in the child, with those that hold them. All the rest is inherited as it is.
"""

from __future__ import annotations

import gc
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from types import CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from .._pickling.encoder import Encoder, dumps
from .._pickling.options import EncoderOptions
from .._pickling.reducers import Reducers

_ATOMS = frozenset((str, bytes, int, float, bool, type(None)))
# What lies behind these is not part of an argument.
_OPAQUE = type, ModuleType, FrameType, GeneratorType, CoroutineType, BaseProcess, Reducers, Encoder


def pack(root: object, reducers: Reducers) -> Callable[[], Any] | None:
    """A function that rebuilds `root` in the child, or `None` if nothing in it has a reducer."""
    seen, rebuilt = _survey(root, reducers)
    if not rebuilt:
        return None
    inherited: list[object] = []

    def place_among_inherited(obj: object) -> int | None:
        # A container that the survey did not see was made by a reducer, and may hold anything.
        is_new = type(obj) in (tuple, list, dict) and id(obj) not in seen
        if is_new or id(obj) in rebuilt or reducers.find(type(obj)):
            return None
        inherited.append(obj)
        return len(inherited) - 1

    data = dumps(root, EncoderOptions(reducers=reducers, persistent_id=place_among_inherited))
    return _Unpacker(data, inherited).load


def _survey(root: object, reducers: Reducers) -> tuple[dict[int, object], set[int]]:
    """All that `root` reaches, and which of that has a reducer or leads to something that has."""
    seen, holders, found = {id(root): root}, defaultdict(list), []
    unvisited = [root]
    while unvisited:
        obj = unvisited.pop()
        if reducers.find(type(obj)):
            found.append(id(obj))
        for part in _parts(obj):
            if type(part) not in _ATOMS:
                holders[id(part)].append(id(obj))
                if id(part) not in seen:
                    seen[id(part)] = part
                    unvisited.append(part)
    rebuilt: set[int] = set()
    while found:
        if (identity := found.pop()) not in rebuilt:
            rebuilt.add(identity)
            found += holders[identity]
    return seen, rebuilt


def _parts(obj: Any) -> Iterable[object]:
    kind = type(obj)
    if kind is FunctionType:
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__
    return () if issubclass(kind, _OPAQUE) else gc.get_referents(obj)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, inherited: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._inherited = inherited

    def persistent_load(self, index: int) -> object:
        return self._inherited[index]
