"""The private parts of the standard queues that pools, executors and much other code reach for."""

from __future__ import annotations

from queue import Empty
from typing import TYPE_CHECKING, Any

from ._codec import decode
from ._deadline import deadline_of
from ._errors import ShutDown

if TYPE_CHECKING:
    from ._queue import BaseQueue


class Reader:
    """`_reader`. Its descriptor is readable exactly while a message is pending."""

    def __init__(self, queue: BaseQueue[Any]) -> None:
        self._queue = queue

    def fileno(self) -> int:
        return self._queue._channel.fileno()

    def poll(self, timeout: float | None = 0.0) -> bool:
        queue, deadline = self._queue, deadline_of(True, timeout)
        try:
            if queue._reserved:
                pass
            elif queue._is_read_locked:
                queue._reserved.append(queue._channel.get(deadline))
            else:
                queue._channel.peek(deadline)
        except Empty:
            return False
        except (EOFError, ShutDown):
            pass  # As with a pipe, `recv` would not wait.
        return True

    def recv(self) -> Any:
        queue = self._queue
        message = queue._reserved.pop() if queue._reserved else queue._channel.get(None)
        return decode(message, queue._tensors)

    def close(self) -> None:
        self._queue._channel.close(send=False, receive=True)

    @property
    def closed(self) -> bool:
        return not self._queue._channel.ends()[1]


class Writer:
    """`_writer`. Once every process has closed its own, readers get `EOFError`."""

    def __init__(self, queue: BaseQueue[Any]) -> None:
        self._queue = queue

    def send(self, obj: object) -> None:
        self._queue._put(obj, None, obj is None)

    def close(self) -> None:
        self._queue._channel.close(send=True, receive=False)

    @property
    def closed(self) -> bool:
        return not self._queue._channel.ends()[0]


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
