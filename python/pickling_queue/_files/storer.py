"""Pickling for files and fingerprints. Arrays and storages are left where they lie."""

from __future__ import annotations

import ctypes
import io
import pickle
from types import SimpleNamespace
from typing import Any

from .._adapters import derives_from
from .._native import Pickled
from .._pickling.reducers import Reducers, Table
from .unknown import Unknown


class Storer(pickle.Pickler):
    def __init__(self, reducers: Table | None) -> None:
        self._file, self._reducers = io.BytesIO(), Reducers(reducers)
        ours: dict[int, pickle.PickleBuffer] = {}
        aside: list[pickle.PickleBuffer] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if id(buffer) in ours:
                aside.append(buffer)
            return id(buffer) not in ours

        self._ours, self._aside = ours, aside
        self._copies: dict[int, tuple[Any, Any]] = {}
        super().__init__(self._file, 5, buffer_callback=is_inline)

    def store(self, obj: object) -> Pickled:
        self.dump(obj)
        return Pickled(self._file.getvalue(), self._aside)

    def reducer_override(self, obj: Any) -> Any:
        reducer = self._reducers.find(type(obj))
        return reducer(obj) if reducer else self.reduce(obj)

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if derives_from(kind, "numpy", "ndarray"):
            return self.reduce_array(obj)
        if kind.__module__.startswith("torch") and kind.__name__.endswith("Storage"):
            return self._reduce_storage(obj)
        if issubclass(obj if isinstance(obj, type) else kind, Unknown):
            raise pickle.PicklingError(f"{obj.name} was loaded as inert; load it with allow=[...]")
        return NotImplemented

    def reduce_array(self, array: Any) -> Any:
        if type(array).__name__ != "ndarray" or array.dtype.kind not in "biufc" or not array.size:
            return array.__reduce_ex__(4)
        rebuild, arguments, *rest = (array if array.flags.forc else array.copy()).__reduce_ex__(5)
        if isinstance(arguments[0], pickle.PickleBuffer):
            arguments = self._in_place(arguments[0].raw()), *arguments[1:]
        return rebuild, arguments, *rest

    def _reduce_storage(self, storage: Any) -> Any:
        from .._adapters import torch

        dtype = str(getattr(storage, "dtype", "torch.uint8")).removeprefix("torch.")
        source = getattr(storage, "_untyped_storage", storage)
        if source._cdata not in self._copies:
            self._copies[source._cdata] = source, source.cpu()
        here = self._copies[source._cdata][1]
        if not here.nbytes():
            return torch.storage, (dtype, b"")
        memory = (ctypes.c_char * here.nbytes()).from_address(here.data_ptr())
        vars(memory)["owner"] = here
        return torch.storage, (dtype, self._in_place(memoryview(memory).cast("B")))

    def _in_place(self, memory: memoryview) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(memory)
        self._ours[id(buffer)] = buffer
        return buffer


def store_plain(obj: Any) -> Pickled | None:
    """A large container of built-in data, pickled with no memo, which is five times as quick.

    What is shared is then written each time, so this gives up past 256 bytes an item.
    """
    if type(obj) not in (dict, list, tuple, set, frozenset) or len(obj) < 1000:
        return None
    file, limit = io.BytesIO(), 256 * len(obj)

    def write(part: Any) -> None:
        if file.tell() + memoryview(part).nbytes > limit:
            raise ValueError
        file.write(part)

    pickler = _Plain(SimpleNamespace(write=write), 5)
    pickler.fast = True
    try:
        pickler.dump(obj)
    except (ValueError, RecursionError):  # pickle raises these too, for a cycle.
        return None
    return Pickled(file.getvalue(), [])


class _Plain(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise ValueError
