"""A worker's life.

A job's pickle is `(function, args, kwargs)`. In a `map`, the function is a snapshot that was taken
once. Each job unpickles it again, and so has its own copy of all that is bound to it.
"""

from __future__ import annotations

import logging
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pickle import MEMOIZE, STACK_GLOBAL, STOP
from typing import Any

from .._errors import SharedMemoryError, TooManyDescriptors
from .._native import (
    Block,
    Descriptor,
    Message,
    Seat,
    end_with_parent,
    shield_from_ctrl_c,
    shield_from_sigterm,
)
from .._pickling import worker_globals
from .._pickling.decoder import decode_job, loads
from .._pickling.encoder import encoder_for
from .._pickling.options import EncoderOptions
from .._pickling.redefined import Inherited
from .._pickling.reducers import Reducers
from .._pickling.snapshot import around_the_arena
from .._queues.queue import Queue
from . import failures, threads

#: The bytes in which a worker may say why it could not be set up.
NOTE = 4096
#: The seconds between tries to send a result for which the queue has no room.
_LOOK_EVERY = 0.01
#: A pickle that ends so gives the same object each time, and need not be loaded again.
_END_OF_A_NAME = STACK_GLOBAL + MEMOIZE + STOP


@dataclass
class Options:
    """What all of a pool's workers have in common."""

    seats: int
    reducers: Reducers
    sends_main: bool
    thread_limits: dict[str, str]
    max_jobs: int | None = None
    #: The function and its arguments. In a worker that was not forked from the program, what
    #: `worker_globals.receive` takes.
    initializer: Any = None
    inherited: Inherited | None = None
    acts_as_joblib: bool = False
    #: Whether Ctrl-C, and a SIGTERM from outside the program, reach the workers.
    gets_signals: bool = False
    #: Whether the driver gets the initializer's exception as a notice, in place of a log's entry.
    reports_set_up: bool = False
    #: Makes what a worker uses in place of a `Runner`, from its seat and its arguments.
    runner: Callable[[Seat, WorkerArgs], Any] | None = None

    def encoding(self) -> EncoderOptions:
        """For jobs and their results."""
        return EncoderOptions(
            reducers=self.reducers,
            sends_main=self.sends_main,
            acts_as_joblib=self.acts_as_joblib,
            is_job=True,
            shares_devices=False,
        )


@dataclass
class WorkerArgs:
    """All that one worker is given."""

    options: Options
    seat: int
    parent: int
    jobs: Queue[Any]
    results: Queue[Any]
    board: Block
    notes: Block
    #: Whether the last worker in this seat could not be set up, and has said so.
    is_retry: bool


def serve(worker_args: WorkerArgs, parent_sentinel: int) -> None:
    """The whole life of a pool's worker."""
    _detach(worker_args, parent_sentinel)
    _set_up(worker_args, seat := _take_seat(worker_args))
    runner = (worker_args.options.runner or Runner)(seat, worker_args)
    seat.declare_ready()
    while runner.run_next():
        pass


def _detach(worker_args: WorkerArgs, parent_sentinel: int) -> None:
    """Leaves Ctrl-C and SIGTERM to the parent, and ends with it."""
    # A fork inherits the parent's handlers, and the descriptor by which they wake its event loop.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    if not worker_args.options.gets_signals:
        signal.signal(signal.SIGINT, _interrupt)
        shield_from_ctrl_c()
        shield_from_sigterm(worker_args.parent)
    end_with_parent(worker_args.parent, Descriptor.copy(parent_sentinel))


def _interrupt(*_: object) -> None:
    """For a job that interrupts itself. asyncio would replace Python's own, and so the shield."""
    raise KeyboardInterrupt


def _take_seat(worker_args: WorkerArgs) -> Seat:
    options, channels = (
        worker_args.options,
        (worker_args.jobs._channel, worker_args.results._channel),
    )
    return Seat(
        *channels,
        worker_args.board,
        seats=options.seats,
        number=worker_args.seat,
        max_jobs=options.max_jobs,
    )


def _set_up(worker_args: WorkerArgs, seat: Seat) -> None:
    options = worker_args.options
    try:
        threads.apply(options.thread_limits)
        worker_globals.start(inherits_main=options.inherited is not None)
        if callable(options.initializer):
            # Its arguments last as long as the worker, which may keep only a view of one.
            options.initializer = worker_globals.receive(options.initializer, options.sends_main)
        if options.initializer is not None:
            worker_globals.run_initializer(*options.initializer)
    except BaseException as error:
        text = "".join(traceback.format_exception(error)).encode(errors="replace")[-NOTE:]
        memoryview(worker_args.notes)[worker_args.seat * NOTE :][: len(text)] = text
        if options.reports_set_up:
            Runner(seat, worker_args).notify(failures.pack(error, options.encoding()), True)
        elif not worker_args.is_retry:
            logging.getLogger("concurrent.futures").critical(
                "Exception in initializer:", exc_info=True
            )
        sys.exit(1)


class Runner:
    def __init__(self, seat: Seat, worker_args: WorkerArgs) -> None:
        self._seat, self._worker_args = seat, worker_args
        self._encoder = encoder_for(worker_args.results._channel, worker_args.options.encoding())
        #: The last function that a map has sent as no more than its name.
        self._named: Any = None
        self._its_pickle = b""

    def run_next(self) -> bool:
        """A call for each job, so that the worker holds nothing of one as it waits for the next."""
        if (job := self._seat.next_job()) is None:
            return False
        stage = "unpickling the job in its worker"
        try:
            function, args, kwargs = decode_job(job) if type(job) is Message else job
            if type(function) is bytes:
                function = self._named if function == self._its_pickle else self._load(function)
            stage = ""
            result = function(*args, **kwargs) if kwargs else function(*args)
            if self._seat.is_inherited():
                sys.exit()
            stage = "sending the result of the job"
            self._reply(result, False)
        except BaseException as error:
            if self._seat.is_inherited():
                raise  # The job forked, and this is its child on the way out.
            self._fail(error, stage)
        if worker_globals.covered:
            worker_globals.uncover()
        return True

    def _fail(self, error: BaseException, stage: str) -> None:
        if stage:
            failures.add_note(error, f"This was raised while {stage}.")
        self._reply(failures.pack(error, self._encoder.options), True)

    def _load(self, pickled: bytes) -> Any:
        function = loads(pickled)
        if pickled.endswith(_END_OF_A_NAME):
            self._named, self._its_pickle = function, pickled
        return function

    def _reply(self, outcome: object, is_failure: bool) -> None:
        try:
            if is_failure or not self._seat.encode_and_reply(self._encoder.native, outcome):
                self._seat.reply(self._encoder.encode_declined(outcome, None), is_failure)
            return
        except (SharedMemoryError, TooManyDescriptors):
            pass
        self._send_around_the_arena(outcome, is_failure, self._seat.reply)

    def notify(self, outcome: object, is_failure: bool = False) -> None:
        """Sends a message that finishes no job."""
        try:
            return self._seat.notify(self._encoder.encode(outcome), is_failure)
        except (SharedMemoryError, TooManyDescriptors):
            pass
        return self._send_around_the_arena(outcome, is_failure, self._seat.notify)

    def _send_around_the_arena(
        self, outcome: object, is_failure: bool, send: Callable[[Message, bool], None]
    ) -> None:
        results = self._worker_args.results._channel
        while True:
            # The queue itself may be short of room, until the parent has taken what it holds.
            taken = results.taken()
            try:
                return send(around_the_arena(outcome, results, self._encoder.options), is_failure)
            except (SharedMemoryError, TooManyDescriptors):
                if not results.waiting() and results.taken() == taken:
                    raise  # It was empty all along.
            time.sleep(_LOOK_EVERY)


def opened(snapshot: Any) -> Any:
    """A short snapshot arrives as its pickle, and any other as its object."""
    return loads(snapshot) if type(snapshot) is bytes else snapshot


def run_chunk(function: Any, items: list[Any]) -> list[Any]:
    """The items of a chunk share one copy of the function, as with the standard executor."""
    function = opened(function)
    return [function(*opened(item)) for item in items]
