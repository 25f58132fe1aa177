"""Objects to messages.

CPython's own pickler does the work. For each object that is not built in, it asks in turn:

1. the queue's reducers, and then the context's;
2. those that users gave `ForkingPickler` or `copyreg`, as they stand at that moment;
3. ours, for arrays, tensors, handles, and code that the receiver could not import;
4. the object itself.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

from .._adapters import REBUILDERS, SMALL_FORMS, Locate, Memory, derives_from, ties
from .._native import SHARED_FROM, Block, Channel, Descriptor, Voucher
from . import descriptors, main_module, notes, worker_globals, wrappers
from .redefined import Inherited
from .reducers import Reducer, Reducers

if TYPE_CHECKING:
    from .._native import _Outgoing

Adapter: TypeAlias = "Callable[[Any, Encoder], Any]"

FORKING_TABLE: dict[type, Reducer] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]

# Clearing a memo takes as long as the largest that it has been, so a large one is dropped instead.
_LONG_PICKLE = 4096
_BY_VALUE_NOTE = (
    "The message has code that travels by value, as a lambda or a notebook's function does. "
    "The globals and the variables that such code uses are pickled with it."
)


class Call:
    """Arrives as what `function` returns."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._reduced


class Encoder(pickle.Pickler):
    """Makes messages for `channel`, one at a time. With no channel, all is in the pickle.

    After any exception, it must not be used again: a signal handler's may come at any point, even
    as it cleans up.
    """

    # Each message reads these, and slots are quicker than the dict of a C class's subclass.
    __slots__ = "__dict__", "_deadline", "_is_plain", "_noted", "_parts", "extents", "parameters"

    def __init__(self, channel: Channel | None, reducers: Reducers) -> None:
        self.channel, self.reducers = channel, reducers
        #: Whether a block that was allocated as a loan is handed on, rather than copied.
        self.lends = False
        #: Whether descriptors travel with the message.
        self.attaches = True
        #: Whether exactly one process will read the message, and so can be given a handle to own.
        self.has_one_reader = channel is not None
        #: Whether the functions and classes of `__main__` go by value, as the receiver lacks them.
        self.sends_main = False
        #: If the receiver was forked from a notebook, what it has of that. The rest goes by value.
        self.inherited: Inherited | None = None
        #: Whether code that goes by value is to find the globals that a pool's initializer has set.
        self.is_job = False
        #: Whether a GPU's memory may go as a handle, which lasts only while its sender keeps it.
        self.shares_devices = True
        #: Whether an array keeps its byte order, and one in an `np.memmap` stays in that file.
        self.acts_as_joblib = False
        #: The memory of each tensor of the message so far that is not shared on purpose.
        self.extents: list[tuple[int, int, Any]] = []
        #: Its parameters, each by the identity of the tensor that is pickled for it.
        self.parameters: dict[int, Any] = {}
        #: Its classes whose fields need a note of their names, as keys.
        self._noted: dict[type, None] = {}
        self._may_reach_rust = channel is not None and channel.may_reach_rust()
        self._deadline: float | None = None
        self._parts: list[Any] = []
        self._handles: dict[int, tuple[pickle.PickleBuffer, Block]] = {}
        self._blocks: list[Block] = []
        self._descriptors: list[Descriptor] = []
        self._vouchers: list[tuple[Voucher, Call]] = []
        self._cloud: Any = None
        # Whether the message needs none of the five above.
        self._is_plain = True
        set_aside = functools.partial(_set_aside, self._handles, self._blocks)
        super().__init__(SimpleNamespace(write=self._parts.append), 5, buffer_callback=set_aside)

    def encode(self, obj: object, deadline: float | None) -> _Outgoing:
        if type(obj) in SMALL_FORMS and (whole := self._encode_small(obj)) is not None:
            return whole
        self._deadline, parts = deadline, self._parts
        try:
            self.dump(obj)
            if self.extents or self.parameters:
                self._add_ties()
            if self._noted:
                self._add_dropped(notes.of_fields(self._noted))
                self._noted.clear()
        except BaseException as error:
            if self._cloud and type(error) in (TypeError, pickle.PicklingError):
                error.add_note(_BY_VALUE_NOTE)
            # The traceback would keep the message's blocks alive.
            self._reset()
            raise
        if self._is_plain and len(parts) == 1:
            data: bytes = parts.pop()
            if len(data) < _LONG_PICKLE:
                self.clear_memo()
            else:
                self.memo = {}
            return data
        message = parts.copy(), self._blocks.copy(), self._descriptors.copy()
        self._reset()
        return message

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

    def _encode_small(self, obj: Any) -> bytes | None:
        """For a message that is one small array or tensor: the pickle, without the pickler."""
        kind: type = type(obj)
        stock = FORKING_TABLE.get(kind)
        if (
            self.acts_as_joblib
            or self.reducers.find(kind)
            or kind in copyreg.dispatch_table
            or (stock and not _is_stock(stock))
        ):
            return None
        if (form := SMALL_FORMS[kind][0](obj)) is None:
            return None
        layout, data = form
        before, after = _around_bytes(kind, layout, len(data))
        return b"".join((before, data, after))

    def dumps(self, obj: object) -> bytes:
        """A pickle that refers to nothing, from an encoder with no channel."""
        message = self.encode(obj, None)
        return message if isinstance(message, bytes) else b"".join(message[0])

    def _reset(self) -> None:
        self.memo, self._cloud, self._is_plain = {}, None, True
        for held in self._parts, self._handles, self._blocks, self._descriptors, self._vouchers:
            held.clear()
        self.extents, self.parameters, self._noted = [], {}, {}

    def reducer_override(self, obj: Any) -> Any:
        kind: type = type(obj)
        if (kind is FunctionType or kind is type) and obj in REBUILDERS:
            return NotImplemented
        reducer = self.reducers.find(kind)
        if reducer is not None:
            return reducer(obj)
        adapter, reducer = _adapter_for(kind), FORKING_TABLE.get(kind)
        if reducer is not None and not (adapter and _is_stock(reducer)):
            return reducer(obj)
        if kind in copyreg.dispatch_table:
            return NotImplemented
        if adapter is not None:
            return self.adapt(adapter, obj)
        # Code that travels by value is made of code objects, cells, modules and more. cloudpickle
        # would also replace an open file with its contents.
        if self._cloud and kind in self._cloud.dispatch_table and kind is not io.TextIOWrapper:
            return self._cloud.dispatch_table[kind](obj)
        return NotImplemented

    def adapt(self, adapter: Adapter, obj: Any) -> Any:
        """Reduces an object for which the user has no reducer, and we have one."""
        return adapter(obj, self)

    def handle(self, block: Block) -> object:
        """Stands in the pickle for `block` itself."""
        if block.is_shared and self.channel and self.channel.needs_voucher_for(block):
            return self._by_voucher(block)
        return self._in_ticket(block)

    def _by_voucher(self, block: Block) -> Call:
        """For memory of another arena, such as a spawned child makes as it imports the script."""
        for voucher, arrived in self._vouchers:
            if (number := voucher.add(block)) is not None:
                return Call(Voucher.redeem, arrived, number)
        sent = self._sender().duplicate_for_child((voucher := Voucher(block)).fileno())
        self._vouchers.append((voucher, Call(descriptors.claim_voucher, sent)))
        return self._by_voucher(block)

    def _sender(self) -> descriptors.Sender:
        self._is_plain = False
        return descriptors.Sender(self._descriptors, self.attaches)

    def _in_ticket(self, block: Block) -> pickle.PickleBuffer:
        buffer = pickle.PickleBuffer(block)
        self._handles[id(buffer)], self._is_plain = (buffer, block), False
        return buffer

    def snapshot(
        self, source: object, size: int, fill: Callable[[Memory], None], locate: Locate = None
    ) -> object:
        """Stands in the pickle for `size` writable bytes, into which `fill` copies `source`."""
        if size < SHARED_FROM or self.channel is None:
            fill(data := bytearray(size))
            return data
        fill(block := self.channel.allocate(size, self._deadline))
        return self._in_ticket(block)

    def attaching(self, reduce: Callable[[], Any]) -> Any:
        """Calls `reduce`, and sends the descriptors that it gives to `DupFd` with the message."""
        if self.channel is None:
            raise pickle.PicklingError("a socket, a connection or a queue cannot be stored")
        if not self.has_one_reader:
            raise pickle.PicklingError(
                "a broadcast carries no socket, connection or queue, and no tensor that has had "
                "share_memory_(); send it on a queue, or send the tensor's clone() or pq.share()"
            )
        return descriptors.attaching(reduce, self._sender())

    def by_value(self, code: Any) -> Any:
        if self._cloud is None:
            import cloudpickle

            self._cloud, self._is_plain = cloudpickle.Pickler(io.BytesIO()), False
        if wrapper := wrappers.reduce_function(code):
            return wrapper
        reduced = self._cloud.reducer_override(code)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced  # It goes by name after all.
        if isinstance(code, type):
            return main_module.adapt_class(code, reduced, self.sends_main or bool(self.inherited))
        if self.inherited:
            self.inherited.leave_out_of(code, reduced[2][1]["__globals__"])
        return worker_globals.adapt_function(reduced) if self.is_job else reduced


def _set_aside(
    handles: dict[int, tuple[pickle.PickleBuffer, Block]],
    blocks: list[Block],
    buffer: pickle.PickleBuffer,
) -> bool:
    """Anyone else's buffer stays in the pickle, so that its type does not depend on its size."""
    if id(buffer) not in handles:
        return True
    blocks.append(handles[id(buffer)][1])
    return False


@functools.lru_cache(maxsize=1024)
def _around_bytes(kind: type, layout: Any, size: int) -> tuple[bytes, bytes]:
    """The pickle of any small array or tensor of this layout, before and after its bytes."""
    function, arguments = SMALL_FORMS[kind][1](layout, bytearray(size))
    whole, marker = (
        pickle.dumps(Call(function, *arguments), 5),
        pickle.BYTEARRAY8 + size.to_bytes(8, "little"),
    )
    start = whole.index(marker + bytes(size)) + len(marker)
    return whole[:start], whole[start + size :]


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
        return lambda obj, encoder: encoder.attaching(lambda: FORKING_TABLE[kind](obj))
    if derives_from(kind, "numpy", "ndarray"):
        from .._adapters import numpy

        return numpy.reduce_array
    if derives_from(kind, "torch", "Tensor"):
        from .._adapters import torch

        return torch.reduce_tensor
    if derives_from(kind, "torch.storage", "UntypedStorage"):
        from .._adapters import torch

        return torch.reduce_storage
    # Our own handles.
    return getattr(kind, "_reduce_in_message", _note_fields if notes.is_needed(kind) else None)


def _note_fields(obj: Any, encoder: Encoder) -> Any:
    if encoder._may_reach_rust:
        encoder._noted[type(obj)] = None
    return NotImplemented


def _reduce_code(code: Any, encoder: Encoder) -> Any:
    """By name wherever that works, even in `__main__`: a copy would get copies of its globals."""
    if encoder.sends_main and (code.__module__ == "__main__" or _is_registered(code.__module__)):
        return encoder.by_value(code)
    if encoder.inherited and encoder.inherited.lacks(code):
        return encoder.by_value(code)
    found: object = sys.modules.get(code.__module__)
    for part in code.__qualname__.split("."):
        found = getattr(found, part, None)
    return NotImplemented if found is code else encoder.by_value(code)


def _is_registered(module: str | None) -> bool:
    """Whether `cloudpickle.register_pickle_by_value` was given this module, or its package."""
    # Another thread may be half-way through importing it.
    names: Any = getattr(sys.modules.get("cloudpickle"), "list_registry_pickle_by_value", tuple)
    return any(f"{module}.".startswith(f"{name}.") for name in names())
