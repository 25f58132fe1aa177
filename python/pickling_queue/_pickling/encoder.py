"""Objects to messages.

The native codec takes the commonest messages, and declines any other whole. CPython's own pickler
then does the work. For each object that is not built in, it asks in turn:

1. the queue's reducers, and then the context's;
2. those that users gave `ForkingPickler` or `copyreg`, as they stand at that moment;
3. ours, for arrays, tensors, handles, and code that the receiver could not import;
4. the object itself.
"""

from __future__ import annotations

import copyreg
import functools
import io
import operator
import pickle
import socket
import sys
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from types import FunctionType, SimpleNamespace
from typing import Any, Generic, TypeAlias, TypeVar

from .. import _adapters, _native
from .._adapters import ADAPTERS, REBUILDERS, ties
from .._adapters.placement import Placement
from .._native import Block, Message
from .._private import stdlib
from .._private.stdlib import FORKING_TABLE, ByValue, Cloudpickler, is_import_locked
from . import main_module, notes, worker_globals, wrappers
from .options import EncoderOptions
from .placements import Call, Channel, InPickle, OnChannel
from .reducers import Reducer

M = TypeVar("M")
Adapter: TypeAlias = "Callable[[Any, _Pickler], Any]"

# Clearing a memo takes as long as the largest that it has been, so a large one is dropped instead.
_LONG_PICKLE = 4096
_BY_VALUE_NOTE = (
    "The message has code that travels by value, as a lambda or a notebook's function does. "
    "The globals and the variables that such code uses are pickled with it."
)


class Encoder(Generic[M]):
    """Pickles objects, on any number of threads. Its placements decide what it makes of them."""

    __slots__ = "_new_placement", "_placement", "_spare", "native", "options"

    def __init__(self, options: EncoderOptions, new_placement: Callable[[], Placement[M]]) -> None:
        self.options, self._new_placement = options, new_placement
        #: Finishes what the native codec makes, and so never holds a part of any message.
        self._placement = new_placement()
        self.native = _native_encoder(options, self._placement)
        # Each message that is under way has a pickler, on another thread or further up this one.
        self._spare: list[_Pickler] = []

    def encode(self, obj: object, deadline: float | None = None) -> M:
        made: Any = self.native.encode(obj, deadline)
        if made is None:
            return self.encode_declined(obj, deadline)
        return self._placement.finish([made]) if type(made) is bytes else made

    def encode_declined(self, obj: object, deadline: float | None) -> M:
        try:
            pickler = self._spare.pop()
        except IndexError:
            pickler = _Pickler(self.options, self._new_placement())
        was_locked = is_import_locked()
        try:
            made: M = pickler.encode(obj, deadline)
        finally:
            if is_import_locked() and not was_locked:
                stdlib.unlock_imports()
        # A signal handler may raise at any point, even as a pickler cleans up. So only one that has
        # got to the end is sure to hold nothing of its message.
        self._spare.append(pickler)
        return made


def _native_encoder(options: EncoderOptions, placement: Placement[Any]) -> _native.Encoder:
    by_type, by_name = options.reducers.tables()
    is_in_use = not (options.shares_tensors or options.persistent_id)
    rules = {
        "by_type": by_type,
        "by_name": by_name,
        "standard": [FORKING_TABLE, copyreg.dispatch_table],
        "avoids_main": options.sends_main or options.inherited is not None,
        "by_value": stdlib.modules_by_value() if options.sends_main else None,
        "acts_as_joblib": options.acts_as_joblib,
        "may_reach_rust": placement.may_reach_rust,
        "loans": placement.loans,
        "most_bytes": placement.most_native_bytes if is_in_use else 0,
    }
    return _native.Encoder(placement.channel, rules)


def encoder_for(channel: Channel, options: EncoderOptions) -> Encoder[Message]:
    return Encoder(options, functools.partial(OnChannel, channel))


def dumps(obj: object, options: EncoderOptions | None = None) -> bytes:
    """A pickle that refers to nothing."""
    return Encoder(options or EncoderOptions(), InPickle).encode(obj)


class _Pickler(pickle.Pickler):
    """The `MessageWriter` of one message at a time."""

    # Each message reads these, and slots are quicker than the dict of a C class's subclass.
    __slots__ = "__dict__", "_cloud", "_parts", "extents", "noted", "parameters", "placement"

    def __init__(self, options: EncoderOptions, placement: Placement[Any]) -> None:
        self.options, self.placement = options, placement
        self.extents: list[tuple[int, int, Any]] = []
        self.parameters: dict[int, Any] = {}
        #: The message's classes whose fields need a note of their names, as keys.
        self.noted: dict[type, None] = {}
        self._parts: list[Any] = []
        #: cloudpickle's pickler, once the message has code that goes by value.
        self._cloud: Cloudpickler | None = None
        keep = self._parts.append

        def write(part: Any) -> None:
            # The pickler hands over a long `bytearray` itself, which another thread may resize,
            # and a long buffer, which may be in Fortran's order.
            if (kind := type(part)) is not bytes:
                part = part.raw() if kind is pickle.PickleBuffer else bytes(part)
            keep(part)

        super().__init__(SimpleNamespace(write=write), 5, buffer_callback=placement.is_in_band)
        if options.persistent_id is not None:
            self.persistent_id = options.persistent_id  # type: ignore[method-assign]

    def encode(self, obj: object, deadline: float | None) -> Any:
        placement, parts = self.placement, self._parts
        placement.deadline = deadline
        try:
            self.dump(obj)
            if self.extents or self.parameters:
                self._add_ties()
            if self.noted:
                self._add_dropped(notes.of_fields(self.noted))
                self.noted.clear()
            return placement.finish(parts)
        except BaseException as error:
            if self._cloud and type(error) in (TypeError, pickle.PicklingError):
                error.add_note(_BY_VALUE_NOTE)
            self.extents, self.parameters = [], {}
            placement.clear()
            raise
        finally:
            # After an error too, whose traceback would keep the message's blocks alive.
            if len(parts) == 1 and len(parts[0]) < _LONG_PICKLE:
                self.clear_memo()
            else:
                self.memo = {}
            self._cloud = None
            parts.clear()

    def _add_ties(self) -> None:
        if len(self.extents) > 1 and (groups := ties.overlapping(self.extents)):
            layouts = [ties.layout_of(it, self.parameters) for it in groups]
            self._add_dropped(Call(ties.tie, layouts))
        self.extents.clear()
        self.parameters.clear()

    def _add_dropped(self, obj: object) -> None:
        """Makes the pickle go on past its value with `obj`, which is made and then dropped."""
        count = len(parts := self._parts)
        self.dump(obj)
        notes.join(parts, count)
        if len(parts) == 2 and len(parts[0]) < _LONG_PICKLE:
            parts[:] = [b"".join(parts)]

    def reducer_override(self, obj: Any) -> Any:
        kind: type = type(obj)
        is_code = kind is FunctionType or kind is type
        if is_code and obj in REBUILDERS:
            return NotImplemented
        reducer = self.options.reducers.find(kind)
        if reducer is not None:
            return reducer(obj)
        adapter, reducer = _adapter_for(kind), None if is_code else FORKING_TABLE.get(kind)
        if reducer is not None and not (adapter and _is_stock(reducer)):
            return reducer(obj)
        if kind in copyreg.dispatch_table:
            return NotImplemented
        if adapter is not None:
            return adapter(obj, self)
        # Code that travels by value is made of code objects, cells, modules and more. cloudpickle
        # would also replace an open file with its contents.
        if self._cloud and kind in self._cloud.table and kind is not io.TextIOWrapper:
            return self._cloud.table[kind](obj)
        return NotImplemented

    def by_value(self, code: Any) -> Any:
        if self._cloud is None:
            self._cloud = Cloudpickler()
        if wrapper := wrappers.reduce_function(code):
            return wrapper
        if not isinstance(reduced := self._cloud.reduce(code), ByValue):
            return reduced
        if isinstance(code, type):
            return main_module.adapt_class(
                code, reduced, self.options.sends_main or bool(self.options.inherited)
            )
        if self.options.inherited:
            self.options.inherited.leave_out_of(code, reduced.state[1]["__globals__"])
        return worker_globals.adapt_function(reduced) if self.options.is_job else reduced


def _is_stock(reducer: Reducer) -> bool:
    module = getattr(reducer, "__module__", None) or ""
    return module.startswith(("multiprocessing.", "torch.multiprocessing."))


@functools.lru_cache(maxsize=1024)
def _adapter_for(kind: type) -> Adapter | None:
    if kind in (FunctionType, wrappers.CACHED) or issubclass(kind, type):
        return _reduce_code
    if kind is functools.cached_property:
        return wrappers.reduce_property
    if kind in (socket.socket, Connection):
        return lambda obj, writer: writer.placement.attach(lambda: FORKING_TABLE[kind](obj))
    if kind is Block:
        return lambda block, writer: (operator.getitem, ([writer.placement.handle(block)], 0))
    for base in kind.__mro__:
        if found := ADAPTERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            module, _, name = found.partition(".")
            adapter: Adapter = getattr(import_module(f"{_adapters.__name__}.{module}"), name)
            return adapter
    # Our own handles.
    return getattr(kind, "_reduce_in_message", _note_fields if notes.is_needed(kind) else None)


def _note_fields(obj: Any, writer: _Pickler) -> Any:
    if writer.placement.may_reach_rust:
        writer.noted[type(obj)] = None
    return NotImplemented


def _reduce_code(code: Any, writer: _Pickler) -> Any:
    """By name wherever that works, even in `__main__`: a copy would get copies of its globals."""
    if writer.options.sends_main and (
        code.__module__ == "__main__" or _is_registered(code.__module__)
    ):
        return writer.by_value(code)
    if writer.options.inherited and writer.options.inherited.lacks(code):
        return writer.by_value(code)
    found: object = sys.modules.get(code.__module__)
    for part in code.__qualname__.split("."):
        found = getattr(found, part, None)
    return NotImplemented if found is code else writer.by_value(code)


def _is_registered(module: str | None) -> bool:
    """Whether `cloudpickle.register_pickle_by_value` was given this module, or its package."""
    return any(f"{module}.".startswith(f"{name}.") for name in list(stdlib.modules_by_value()))
