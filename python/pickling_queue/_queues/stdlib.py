"""The private parts of the standard queues that pools, executors and much other code reach for."""

from __future__ import annotations

import threading
from queue import Empty
from typing import TYPE_CHECKING, Any

from .._errors import ShutDown
from .._pickling.decoder import decode
from .deadline import deadline_of

if TYPE_CHECKING:
    from .base import BaseQueue


class Reader:
    """`_reader`. Its descriptor is readable exactly while a message is pending."""

    def __init__(self, queue: BaseQueue[Any]) -> None:
        self._queue = queue

    def fileno(self) -> int:
        queue = self._queue
        queue._watchers[threading.get_ident()] = queue._channel.dead_writers()
        return queue._channel.fileno()

    def poll(self, timeout: float | None = 0.0) -> bool:
        queue, deadline = self._queue, deadline_of(True, timeout)
        try:
            if queue._reserved:
                pass
            elif queue._is_read_locked:
                queue._channel.get(queue._reserved, 1, deadline)
            else:
                queue._channel.peek(deadline)
        except Empty:
            return False
        except (EOFError, ShutDown):
            pass  # As with a pipe, `recv` would not wait.
        return True

    def recv(self) -> Any:
        queue = self._queue
        if queue._reserved:
            return decode(queue._reserved.pop(), queue._tensors)
        if self.closed:
            raise OSError("handle is closed")
        dead_writers = queue._watchers.pop(threading.get_ident(), None)
        if dead_writers is not None:
            # The descriptor turns readable just before a message is published. An executor that
            # waited here for a dead worker's message would never learn of that death.
            try:
                return queue._get(False)
            except Empty:
                if queue._channel.dead_writers() > dead_writers:
                    raise OSError("the sender was killed before its message was sent") from None
        return queue._get()

    def close(self) -> None:
        self._queue._channel.close(send=False)

    @property
    def closed(self) -> bool:
        return not self._queue._channel.can_receive()


class Writer:
    """`_writer`. Once every process has closed its own, readers get `EOFError`."""

    def __init__(self, queue: BaseQueue[Any]) -> None:
        self._queue = queue

    def send(self, obj: object) -> None:
        self._queue._put_or_stop(obj)

    def close(self) -> None:
        self._queue._channel.close(receive=False)

    @property
    def closed(self) -> bool:
        return not self._queue._channel.can_send()


class ReadLock:
    """`_rlock`, which a terminating pool takes for good, and so cannot be the real lock.

    It is taken so that a message which `poll` has seen is still there for `recv`. This one keeps
    nobody out. While it is held, `poll` takes the message and saves it for `recv`.
    """

    def __init__(self, queue: BaseQueue[Any]) -> None:
        self._queue = queue

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        self._queue._is_read_locked = True
        return True

    def release(self) -> None:
        self._queue._is_read_locked = False

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
