"""Sending a batch of torch's own loader when the arena is at its limit.

The worker waits, since the loop will let go of earlier batches. But the loop takes batches in
order, and later ones may have filled the arena. So the loop and its workers keep a shared table:

    | messages that the loop had taken when it last asked | for each worker: batch, state, sent |

Of the workers that wait, only the one with the earliest batch tries again, or each could hold a
part of what the other needs.

If the loop is waiting and nothing is on its way, no room will come. The worker with the earliest
batch then acts. If other batches that the loop has not had yet hold the room, it sends its own
around the arena. If not, the loop's own batches fill it, and that is an error.
"""

from __future__ import annotations

import functools
import multiprocessing
import weakref
from typing import Any

from .._errors import SharedMemoryError, TooManyDescriptors
from .._native import Block, Message, has_loans
from .._pickling.encoder import Encoder
from .._queues.event import Event
from .._queues.queue import Queue
from .batches import Batches

#: The seconds between a waiting worker's tries to find room.
_LOOK_EVERY = 0.01

# A worker's columns. The first and the last hold a batch's number plus one, or zero for none.
_BATCH, _STATE, _SENT, _COLUMNS = range(4)
_WORKING, _TRYING_AGAIN, _WAITING, _WAITING_WITH_BLOCKS = range(4)

_tables: weakref.WeakKeyDictionary[Queue[Any], Block] = weakref.WeakKeyDictionary()


def table_for(queue: Queue[Any], workers: int) -> Block:
    """The table of the loader that reads `queue`, whose `get` writes to it from now on."""
    if queue not in _tables:
        size = 8 * (1 + _COLUMNS * workers)
        memoryview(block := Block.shared(size))[:] = bytes(size)
        _tables[queue] = block
        vars(queue)["get"] = functools.partial(_get, weakref.proxy(queue), _words(block))
    return _tables[queue]


def _words(block: Block) -> memoryview:
    return memoryview(block).cast("q")


def _get(queue: Queue[Any], table: memoryview, *args: Any, **kwargs: Any) -> Any:
    if not queue._closed:
        table[0] = queue._channel.taken() + 1
    return Queue.get(queue, *args, **kwargs)


class BatchSender:
    """One worker's end of the queue of batches."""

    def __init__(self, queue: Queue[Any], table: Block, worker: int, done: Event) -> None:
        self._queue, self._done, self._table = queue, done, _words(table)
        rows = range(1, len(self._table), _COLUMNS)
        self._others = [self._table[start : start + _COLUMNS] for start in rows]
        self._own = self._others.pop(worker)
        self._batches = Batches(queue._channel, queue._encoder.options)

    def begin(self, batch: int | None) -> None:
        """Says which batch this worker makes next. With none, an epoch is over."""
        self._own[_BATCH] = 0 if batch is None else batch + 1
        if batch is None:
            self._own[_SENT] = 0

    def rest(self) -> None:
        """Says that it is done with that batch, whether or not it has sent anything for it."""
        self._own[_BATCH], self._own[_STATE] = 0, _WORKING

    def send(self, message: object) -> None:
        """Sends nothing if the loader ends meanwhile."""
        is_stuck = False
        while (error := self._try_to_send(message)) is not None:
            if is_stuck:
                # We were stuck even before that try, so the loop has let go of all that it will.
                self._go_around(message, error)
                break
            while True:
                self._own[_STATE] = _WAITING_WITH_BLOCKS if has_loans() else _WAITING
                if not (is_stuck := self._is_stuck()) and self._ends_meanwhile():
                    return
                self._own[_STATE] = _TRYING_AGAIN
                if not any(
                    0 < row[_BATCH] < self._own[_BATCH] and row[_STATE] for row in self._others
                ):
                    break
        self._own[_SENT] = self._own[_BATCH]

    def _ends_meanwhile(self) -> bool:
        parent = multiprocessing.parent_process()
        return self._done.wait(_LOOK_EVERY) or parent is None or not parent.is_alive()

    def _try_to_send(self, message: object) -> str | None:
        """Returns why there was no room."""
        try:
            try:
                self._batches.send(message, self._put)
            except TooManyDescriptors:
                self._queue.put(message)
        except SharedMemoryError as error:
            return str(error)
        return None

    def _put(self, encoder: Encoder[Message], message: object) -> None:
        if not encoder.native.put(message, None):
            self._queue._channel.put(encoder.encode_declined(message, None), None)

    def _is_stuck(self) -> bool:
        """Whether the loop waits for this batch, and nobody else can do anything about that."""
        channel, busy = self._queue._channel, [row for row in self._others if row[_BATCH]]
        return (
            all(row[_BATCH] > self._own[_BATCH] and row[_STATE] >= _WAITING for row in busy)
            and not channel.waiting()
            and self._table[0] == channel.taken() + 1
        )

    def _go_around(self, message: object, error: str) -> None:
        batch, others = self._own[_BATCH], self._others
        if not any(row[_SENT] > batch or row[_STATE] == _WAITING_WITH_BLOCKS for row in others):
            raise SharedMemoryError(error)
        self._queue._channel.put(self._batches.around_the_arena(message), None)
