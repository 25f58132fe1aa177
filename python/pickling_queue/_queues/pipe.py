"""`Pipe`: the standard connection, with large arrays passed through the arena.

A message is a standard frame with a pickle in it. If the pickle names blocks, a voucher that holds
them is attached to the frame. So the kernel keeps them in order with all other frames, and lets go
of them if the connection is closed unread.
"""

from __future__ import annotations

import array
import errno
import functools
import io
import pickle
import select
import socket
import struct
from collections.abc import Callable
from multiprocessing import connection, reduction
from typing import Any

from .._adapters import MessageWriter
from .._adapters.placement import Fill, Locate
from .._errors import SharedMemoryError
from .._native import MAX_DESCRIPTORS, Block, Descriptor, Message, tidy
from .._pickling import descriptors
from .._pickling.decoder import loads
from .._pickling.encoder import Encoder, dumps
from .._pickling.options import EncoderOptions
from .._pickling.placements import WithDescriptors
from .._pickling.reducers import Reducers

# Below this, a voucher costs more than the copies that it saves.
_SHARED_FROM = 256 << 10
# Frames are padded so that blocks of this many bytes, or three messages of any size, fill a socket.
# `send` then waits, as it would for the bytes themselves, so no sender can fill the arena.
_UNREAD = 16 << 20
_ANCILLARY = socket.CMSG_SPACE(MAX_DESCRIPTORS * array.array("i").itemsize)


def pipe(duplex: bool, reducers: Reducers, sends_main: bool) -> tuple[Connection, Connection]:
    first, second = socket.socketpair()
    first.setblocking(True)
    second.setblocking(True)
    return (
        Connection(first.detach(), True, duplex, reducers, sends_main),
        Connection(second.detach(), duplex, True, reducers, sends_main),
    )


class _InFrame(WithDescriptors):
    """Each block goes by a voucher. If it `copies`, only memory that is shared on purpose does."""

    def __init__(self, end: socket.socket, copies: bool) -> None:
        super().__init__()
        self._socket, self._copies = end, copies
        #: The bytes of the blocks that it has made.
        self._placed = 0

    def copy(self, source: object, size: int, fill: Fill, locate: Locate = None) -> object:
        if self._copies or size < _SHARED_FROM:
            return super().copy(source, size, fill)
        fill(block := Block.for_voucher(size))
        self._placed += size
        return self.handle(block)

    def attach(self, reduce: Callable[[], Any]) -> Any:
        """Other descriptors are fetched from the sender, so that a standard end can read them."""
        return descriptors.attaching(reduce, descriptors.Attacher([], False))

    def finish(self, parts: list[Any]) -> Message:
        if self._placed:
            room = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
            parts = [*parts, bytes(room * min(self._placed, _UNREAD // 3) // _UNREAD)]
            self._placed = 0
        return super().finish([b"".join(parts)])


class _Borrowed(socket.socket):
    """A socket object on a descriptor that it neither changes nor closes."""

    def __init__(self, fd: int) -> None:
        # With this flag, Python applies no default timeout. The descriptor still blocks.
        super().__init__(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)

    def __del__(self) -> None:
        self.detach()


class Connection(connection.Connection):
    _check_closed: Callable[[], None]
    _check_readable: Callable[[], None]
    _check_writable: Callable[[], None]
    _send: Callable[[Any], None]
    _send_bytes: Callable[[Any], None]
    _recv: Callable[[int], io.BytesIO]

    def __init__(
        self, fd: int, readable: bool, writable: bool, reducers: Reducers, sends_main: bool
    ) -> None:
        super().__init__(fd, readable, writable)
        self._socket = _Borrowed(fd)
        #: Whether blocks that it has carried may have left pages that nobody else will give back.
        self._must_tidy = False
        self._options = EncoderOptions(reducers=reducers, sends_main=sends_main)
        self._encoder = self._new_encoder(copies=False)

    def send(self, obj: Any) -> None:
        self._check_closed()
        self._check_writable()
        try:
            self._send_message(self._encoder.encode(obj))
        except (OSError, SharedMemoryError) as error:
            # None of the frame has gone, and the standard connection needs neither of these.
            if isinstance(error, OSError) and error.errno not in (errno.EMFILE, errno.ETOOMANYREFS):
                raise
            self._send_message(self._new_encoder(copies=True).encode(obj))

    def _new_encoder(self, copies: bool) -> Encoder[Message]:
        return Encoder(self._options, functools.partial(_InFrame, self._socket, copies))

    def _send_message(self, message: Message) -> None:
        body: Any = message.pickle
        if not (vouchers := message.descriptors):
            self._must_tidy = self._must_tidy and tidy() is not None
            return self._send_bytes(body)
        self._must_tidy = True
        frame = struct.pack("!iQ", -1, len(body)) + body
        rights = array.array("i", [voucher.fileno() for voucher in vouchers])
        sent = self._socket.sendmsg([frame], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
        return self._send(memoryview(frame)[sent:]) if sent < len(frame) else None

    def recv(self) -> Any:
        self._check_closed()
        self._check_readable()
        size, vouchers = self._recv_header()
        return _decode(self._recv(size), vouchers)

    def _recv_bytes(self, maxsize: int | None = None) -> io.BytesIO | None:
        size, vouchers = self._recv_header()
        if not vouchers:
            return None if maxsize is not None and size > maxsize else self._recv(size)
        # Whoever asks for bytes gets a pickle that needs nothing else.
        whole = io.BytesIO()
        reduction.dump(_decode(self._recv(size), vouchers), whole)
        return None if maxsize is not None and whole.tell() > maxsize else whole

    def _tidy_while_waiting(self) -> None:
        """As a queue's reader does, it wakes once to give cached pages back."""
        if (seconds := tidy()) is not None:
            (poller := select.poll()).register(self._socket, select.POLLIN)
            if poller.poll(1000 * seconds):
                return
            tidy()
        self._must_tidy = False

    def _recv_header(self) -> tuple[int, list[Descriptor]]:
        if self._must_tidy:
            self._tidy_while_waiting()
        start, ancillary, _, _ = self._socket.recvmsg(4, _ANCILLARY, socket.MSG_CMSG_CLOEXEC)
        vouchers = [Descriptor.adopt(fd) for *_, fds in ancillary for fd in array.array("i", fds)]
        self._must_tidy |= bool(vouchers)
        if not start:
            raise EOFError
        if len(start) < 4:
            start += self._recv(4 - len(start)).getvalue()
        (size,) = struct.unpack("!i", start)
        return struct.unpack("!Q", self._recv(8).getvalue())[0] if size == -1 else size, vouchers

    def __reduce__(self) -> Any:
        # The pickler at work may be the standard one, which takes no lambda.
        reducers = dumps(self._options.reducers) if self._options.reducers else None
        options = self.readable, self.writable, reducers, self._options.sends_main
        return _rebuild, (reduction.DupFd(self.fileno()), *options)

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        return writer.placement.attach(self.__reduce__)


def _decode(body: io.BytesIO, vouchers: list[Descriptor]) -> Any:
    if not vouchers:
        return loads(body.getvalue())
    with descriptors.reading(vouchers):
        return loads(body.getvalue())


def _rebuild(
    handle: descriptors.Handle, readable: bool, writable: bool, table: bytes | None, sends: bool
) -> Connection:
    reducers = pickle.loads(table) if table else Reducers()
    return Connection(handle.detach(), readable, writable, reducers, sends)
