"""A worker's life.

A job's pickle is `(function, args, kwargs)`. In a `map`, the function is pickled once, and stands
in each job as `(key, its pickle, how many blocks it has)`, with those blocks after the job's own.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pickle import loads
from typing import Any

from .._native import Block, Descriptor, Seat, end_with_parent
from .._pickling import descriptors
from .._pickling.encoder import Encoder
from .._pickling.handover import Shared
from .._pickling.reducers import Reducers
from .._queues.queue import Queue
from . import failures, threads

#: The bytes in which a worker may say why it could not be set up.
NOTE = 4096


@dataclass
class Options:
    """What all of a pool's workers have in common."""

    seats: int
    reducers: Reducers
    sends_main: bool
    thread_limits: dict[str, str]
    max_jobs: int | None = None
    #: The function, or else its pickle.
    initializer: Callable[..., object] | bytes | None = None
    initargs: tuple[Any, ...] = ()


@dataclass
class Kit:
    """All that one worker is given."""

    options: Options
    seat: int
    parent: int
    jobs: Queue[Any]
    results: Queue[Any]
    board: Shared
    notes: Shared
    #: Whether the last worker in this seat could not be set up, and has said so.
    is_retry: bool


def serve(kit: Kit, parent_sentinel: int) -> None:
    """The whole life of an executor's worker."""
    detach(kit, parent_sentinel)
    _set_up(kit)
    runner = _Runner(take_seat(kit), kit)
    while runner.run_next():
        pass


def detach(kit: Kit, parent_sentinel: int) -> None:
    """Leaves the terminal's signals to the parent, and ends with it."""
    # In a group of its own, it gets no Ctrl-C, and can be killed with the programs that it starts.
    os.setpgid(0, 0)
    # Unlike ignoring the signal, this is not inherited by those programs.
    signal.signal(signal.SIGINT, lambda *_: None)
    # A fork inherits the parent's handlers, and the descriptor by which they wake its event loop.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    # Or else a `print` could stop it, since it is no longer in the terminal's foreground.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    end_with_parent(kit.parent, Descriptor.copy(parent_sentinel))


def take_seat(kit: Kit) -> Seat:
    """Tells the parent that this worker is set up."""
    options, channels = kit.options, (kit.jobs._channel, kit.results._channel)
    return Seat(
        *channels, kit.board.block, seats=options.seats, number=kit.seat, max_jobs=options.max_jobs
    )


def _set_up(kit: Kit) -> None:
    options = kit.options
    try:
        threads.apply(options.thread_limits)
        if (initializer := options.initializer) is not None:
            (loads(initializer) if isinstance(initializer, bytes) else initializer)(
                *options.initargs
            )
    except BaseException as error:
        if not kit.is_retry:
            logging.getLogger("concurrent.futures").critical(
                "Exception in initializer:", exc_info=True
            )
        text = "".join(traceback.format_exception(error)).encode(errors="replace")[-NOTE:]
        memoryview(kit.notes.block)[kit.seat * NOTE :][: len(text)] = text
        sys.exit(1)


class _Runner:
    def __init__(self, seat: Seat, kit: Kit) -> None:
        self._seat, self._kit, self._pid = seat, kit, os.getpid()
        self._encoder = self._new_encoder(has_channel=True)
        # The key and the function of the map that the last job belonged to.
        self._mapped: tuple[int, Any] = -1, None

    def _new_encoder(self, has_channel: bool) -> Encoder:
        options = self._kit.options
        encoder = Encoder(self._kit.results._channel if has_channel else None, options.reducers)
        encoder.sends_main = options.sends_main
        return encoder

    def run_next(self) -> bool:
        """A call for each job, so that the worker holds nothing of one as it waits for the next."""
        if (message := self._seat.next_job()) is None:
            return False
        stage = "unpickling the job in its worker"
        try:
            function, args, kwargs = (
                loads(message) if type(message) is bytes else decode_job(message)
            )
            if type(function) is not tuple:
                self._mapped = -1, None
            elif function[0] == self._mapped[0]:
                function = self._mapped[1]
            else:
                function = self._load_mapped(message, *function)
            stage = ""
            result = function(*args, **kwargs) if kwargs else function(*args)
            if os.getpid() != self._pid:
                sys.exit()
            stage = "sending the result of the job"
            self._seat.reply(self._encoder.encode(result, None), False)
        except BaseException as error:
            if os.getpid() != self._pid:
                raise  # The job forked, and this is its child on the way out.
            if stage:
                self._encoder = self._new_encoder(has_channel=True)
                with contextlib.suppress(Exception):
                    error.add_note(f"This was raised while {stage}.")
            packed = failures.pack(error, self._new_encoder(has_channel=False))
            self._seat.reply(self._encoder.encode(packed, None), True)
        return True

    def _load_mapped(self, message: Any, key: int, data: bytes | None, count: int) -> Any:
        blocks = message[1][-count:] if count else []
        pickle = blocks.pop() if data is None else data
        self._mapped = key, loads(pickle, buffers=map(Block.writable, blocks))
        return self._mapped[1]


def decode_job(message: Any) -> Any:
    data, blocks, attached, _ = message
    # The parent keeps the blocks for another try, so the job gets copies. Large ones are lazy.
    with descriptors.reading(attached):
        return loads(data, buffers=map(Block.writable, blocks))
