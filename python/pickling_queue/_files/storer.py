"""Pickling for files and fingerprints. Arrays and storages are left where they lie."""

from __future__ import annotations

import copyreg
import ctypes
import io
import pickle
from types import SimpleNamespace
from typing import Any, Literal

from .._adapters import derives_from
from .._native import Pickled, element_types
from .._pickling import notes
from .._pickling.reducers import Reducers, Table
from .unknown import Unknown

#: A smaller array is copied into the pickle, which takes less memory than a buffer beside it.
_BESIDE_FROM = 256


class _Pickle(io.BytesIO):
    def write(self, part: Any, /) -> int:
        """The pickler calls this for each 64 KiB. It is in Python so that Ctrl-C is noticed."""
        return super().write(part)


class Storer(pickle.Pickler):
    def __init__(self, reducers: Table | None) -> None:
        self._file, self._reducers = _Pickle(), Reducers(reducers) or None
        ours: dict[int, pickle.PickleBuffer] = {}
        aside: list[pickle.PickleBuffer] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if id(buffer) in ours:
                aside.append(buffer)
            return id(buffer) not in ours

        self._ours, self._aside = ours, aside
        self._copies: dict[int, tuple[Any, Any]] = {}
        #: The classes that have been met, as keys.
        self._kinds: dict[type, None] = {}
        #: The names that some of its classes and functions have in a canonical form.
        self._renames: dict[str, tuple[str, str]] = {}
        self._holding: Literal["no arrays", "plain arrays", "anything"] = "no arrays"
        #: NumPy's class of arrays and its dtypes of numbers, once an array has turned up.
        self._ndarray: Any = None
        self._codes: dict[object, str] = {}
        super().__init__(self._file, 5, buffer_callback=is_inline)

    def store(self, obj: object) -> Pickled:
        self.dump(obj)
        if note := notes.of_fields(self._kinds):
            self._add_dropped(note)
        self.clear_memo()
        return Pickled(self._file.getvalue(), self._aside, self._holding, self._renames)

    def _add_dropped(self, obj: object) -> None:
        last = self._file.tell() - 1
        self.dump(obj)
        self._file.seek(last)
        notes.join(parts := [self._file.read(1), self._file.read()], 1)
        self._file.seek(self._file.truncate(last))
        self._file.write(b"".join(parts))

    def reducer_override(self, obj: Any) -> Any:
        if self._reducers and (reducer := self._reducers.find(type(obj))):
            return reducer(obj)
        return self.reduce_array(obj) if type(obj) is self._ndarray else self.reduce(obj)

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if derives_from(kind, "numpy", "ndarray"):
            return self.reduce_array(obj)
        if kind.__module__.startswith(("numpy", "torch")):
            self._holding = "anything"
        if kind.__module__.startswith("torch") and kind.__name__.endswith("Storage"):
            return self._reduce_storage(obj)
        if issubclass(obj if isinstance(obj, type) else kind, Unknown):
            raise pickle.PicklingError(f"{obj.name} was loaded as inert; load it with allow=[...]")
        if kind not in copyreg.dispatch_table:
            self._kinds[kind] = None
        return NotImplemented

    def reduce_array(self, array: Any) -> Any:
        if self._ndarray is None:
            self._meet_numpy()
        dtype = array.dtype
        code = self._codes.get(dtype)
        if (
            code is None
            or type(array) is not self._ndarray
            or dtype.metadata is not None
            or dtype.names
        ):
            return self._reduce_unusual(array)
        if not array.flags.forc:
            array = array.copy()
        if array.nbytes < _BESIDE_FROM:
            data: object = bytearray(array.tobytes("A"))
        else:
            data = self._in_place(pickle.PickleBuffer(array).raw())
        return self._ndarray, (array.shape, code, data, 0, array.strides)

    def _meet_numpy(self) -> None:
        import numpy as np

        self._ndarray = np.ndarray
        self._codes = {np.dtype(code): code for _, _, code in element_types() if code}
        if self._holding == "no arrays":
            self._holding = "plain arrays"

    def _reduce_unusual(self, array: Any) -> Any:
        self._holding = "anything"
        if type(array) is not self._ndarray or array.dtype.kind not in "biufc" or not array.size:
            return array.__reduce_ex__(4)
        rebuild, arguments, *rest = (array if array.flags.forc else array.copy()).__reduce_ex__(5)
        if isinstance(arguments[0], pickle.PickleBuffer):
            arguments = self._in_place(arguments[0].raw()), *arguments[1:]
        return rebuild, arguments, *rest

    def _reduce_storage(self, storage: Any) -> Any:
        from .. import _torch
        from .._private.torch import identity_of, untyped_storage

        dtype = str(getattr(storage, "dtype", "torch.uint8")).removeprefix("torch.")
        source = untyped_storage(storage)
        if (key := identity_of(source)) not in self._copies:
            self._copies[key] = source, source.cpu()
        here = self._copies[key][1]
        if not here.nbytes():
            return _torch.storage, (dtype, b"")
        memory = (ctypes.c_char * here.nbytes()).from_address(here.data_ptr())
        vars(memory)["owner"] = here
        return _torch.storage, (dtype, self._in_place(memoryview(memory).cast("B")))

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
