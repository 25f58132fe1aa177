"""The parent's side of a pool: pickling jobs for the engine, and doing what its events ask."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing import util
from typing import TYPE_CHECKING, Any, Protocol

from .._errors import WorkerDied
from .._native import Block, Channel, Descriptor, Engine
from .._pickling.encoder import Encoder
from .._pickling.handover import Shared
from .._processes.process import how_it_ended
from .._queues.queue import Queue
from . import failures
from .worker import NOTE, Kit, Options

if TYPE_CHECKING:
    from .._native import _Incoming, _Outgoing


class Process(Protocol):
    """What the driver needs of a worker's process, which has been started."""

    @property
    def pid(self) -> int | None: ...
    @property
    def sentinel(self) -> int: ...
    @property
    def exitcode(self) -> int | None: ...
    def join(self) -> None: ...


class Owner(Protocol):
    """Who waits for a job: its future, or its map. The driver's thread calls these."""

    def _describe(self, number: int) -> str: ...
    def _finish(
        self, number: int, is_failure: bool, message: _Incoming | BaseException
    ) -> None: ...


class HeldBack(Protocol):
    """Something with jobs that there was no room for."""

    def _send_next(self) -> bool:
        """Sends one, if any is left. Returns whether more may be."""

    def _cancel_unsent(self) -> None: ...


class Unfinished(Protocol):
    """A map, which may still have jobs to add."""

    def _before_closing(self) -> None: ...


class Driver:
    """It does not refer to its executor, so that one which is dropped can shut down."""

    def __init__(
        self,
        options: Options,
        launch: Callable[[Kit], Process],
        encoder_type: Callable[..., Encoder] = Encoder,
    ) -> None:
        self._options, self._launch, self._encoder_type = options, launch, encoder_type
        self._jobs: Queue[Any] = Queue()
        self._results: Queue[Any] = Queue()
        self.engine = Engine(options.seats, self._jobs._channel, self._results._channel)
        self._notes = Block.shared(NOTE * options.seats)
        #: Held while a job is sent or taken back, and while the pool is closed to new ones.
        self.gate = threading.RLock()
        self.numbers = itertools.count()
        self.owners: dict[int, Owner] = {}
        self.held_back: deque[HeldBack] = deque()
        #: The maps that have inputs left to read.
        self.maps: set[Unfinished] = set()
        self.is_closed = self.is_stopped = self._is_draining = False
        self.pid = os.getpid()
        self.processes: dict[int, Process] = {}
        self._failed_setups: set[int] = set()
        self._encoders: list[Encoder] = []

    def start(self) -> None:
        """Starts the workers before the thread, so that a fork finds as few threads as can be."""
        self._thread = threading.Thread(target=self._run, name="pq.Executor", daemon=True)
        try:
            self.start_workers()
            self._thread.start()
        except BaseException:
            if self._thread.ident is None:
                self.clean_up()
            raise
        _running.add(self)
        # A child of `multiprocessing` waits for its own children before it runs the other hook.
        if not _exit_hook or not _exit_hook[0].still_active():
            _exit_hook[:] = [util.Finalize(None, _at_exit, exitpriority=20)]

    def start_workers(self) -> None:
        """In place of `start`, for a caller that runs `take_event` and `clean_up` itself."""
        for seat in range(self._options.seats):
            self._start_worker(seat)

    def new_encoder(self) -> Encoder:
        encoder = self._encoder_type(self._jobs._channel, self._options.reducers)
        encoder.sends_main = self._options.sends_main
        return encoder

    @property
    def channel(self) -> Channel:
        return self._jobs._channel

    def encode(self, job: object) -> _Outgoing:
        encoder = self._encoders.pop() if self._encoders else self.new_encoder()
        message = encoder.encode(job, None)
        # Only an encoder that has got to the end is sure to hold nothing of its message.
        self._encoders.append(encoder)
        return message

    def send(
        self, owner: Owner, number: int, message: _Outgoing, retries: int, timeout: float | None
    ) -> int | BaseException:
        """Returns the job's tag, or else why it has failed already. The caller holds the gate."""
        self.owners[number] = owner
        try:
            tag = self.engine.submit(number, message, retries, timeout)
        except Exception as error:
            self.owners.pop(number, None)
            return error
        if isinstance(tag, int):
            return tag
        del self.owners[number]
        return failures.of_engine(owner._describe(number), tag)

    def hold_back(self, jobs: HeldBack) -> None:
        self.held_back.append(jobs)
        # The results that made room may all have been dealt with just now.
        if len(self.held_back) == 1:
            self.engine.wake()

    def take_back(self, number: int, tag: int, kills: bool) -> bool:
        if not (self.engine.kill(tag) if kills else self.engine.cancel(tag)):
            return False
        self.owners.pop(number, None)
        self.engine.wake()
        return True

    def check_owner(self) -> None:
        if self.pid != os.getpid():
            raise RuntimeError("an executor can be used only by the process that started it")

    def close(self) -> None:
        """Takes no new jobs, and lets the workers exit once the old ones are done."""
        while self.maps and not self.is_stopped:
            self.maps.pop()._before_closing()
        with self.gate:
            self.is_closed = True
        self.engine.wake()

    def stop(self) -> None:
        """Kills the workers, and cancels whatever is not done."""
        self.is_closed = self.is_stopped = True
        self.engine.stop()

    def join(self) -> None:
        """Waits for the workers to end. An exception meanwhile, as from Ctrl-C, kills them."""
        if threading.current_thread() is self._thread:
            return  # A future's callback has shut the executor down.
        try:
            self._thread.join()
        except BaseException:
            self.stop()
            raise

    def _run(self) -> None:
        try:
            while self.take_event(None):
                if self.held_back or self.is_closed:
                    self._send_held_back()
        finally:
            self.clean_up()

    def take_event(self, deadline: float | None) -> bool:
        """Waits for the engine's next event, and deals with it. Returns False after the last."""
        if (event := self.engine.next(deadline)) is None:
            return False
        kind, details = event
        if kind == "results":
            pop = self.owners.pop
            # From the front, so that each is let go of as it is handed on.
            details.reverse()
            while details:
                number, is_failure, message = details.pop()
                if (owner := pop(number, None)) is not None:
                    owner._finish(number, is_failure, message)
        elif kind == "failed":
            self._fail(details[0], functools.partial(failures.of_engine, why=details[1]))
        elif kind == "ended":
            self._reap(details)
        elif kind == "start":
            try:
                self._start_worker(details)
            except Exception as error:
                self.engine.not_started(details, repr(error))
        return True

    def _fail(self, number: int, make_error: Callable[[str], BaseException]) -> None:
        if (owner := self.owners.pop(number, None)) is not None:
            owner._finish(number, True, make_error(owner._describe(number)))

    def _send_held_back(self) -> None:
        held_back = self.held_back
        while held_back and self.engine.room()[0] and not self.is_stopped:
            if not held_back[0]._send_next():
                held_back.popleft()
        if self.is_closed and not held_back and not self._is_draining:
            self._is_draining = True
            self.engine.drain()

    def _start_worker(self, seat: int) -> None:
        memoryview(self._notes)[seat * NOTE :][:NOTE] = bytes(NOTE)
        shared = Shared(self.engine.board()), Shared(self._notes)
        is_retry = seat in self._failed_setups
        kit = Kit(self._options, seat, self.pid, self._jobs, self._results, *shared, is_retry)
        process = self.processes[seat] = self._launch(kit)
        assert process.pid is not None
        self.engine.started(seat, process.pid, Descriptor.copy(process.sentinel))

    def _reap(self, seat: int) -> None:
        process = self.processes.pop(seat)
        process.join()
        pid, exitcode = process.pid, process.exitcode
        if exitcode != 0 and pid is not None:
            # What its job had started must not run on beside the next try.
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        note = bytes(memoryview(self._notes)[seat * NOTE :][:NOTE]).rstrip(b"\0")
        (self._failed_setups.add if note else self._failed_setups.discard)(seat)
        how = f"process {pid} {how_it_ended(exitcode)}"
        why = f"the initializer raised:\n{note.decode(errors='replace')}" if note else how
        was_killed = exitcode in (-signal.SIGKILL, -signal.SIGTERM)
        if (lost := self.engine.ended(seat, why, was_killed)) is not None:
            tries = f"try {lost[1]} of {lost[1]}"
            self._fail(
                lost[0], lambda job: WorkerDied(f"{job} failed: {how} ({tries})", pid, exitcode)
            )

    def clean_up(self) -> None:
        """However the events end, no worker is left and no job goes unanswered."""
        with self.gate:
            self.is_closed = self.is_stopped = True
        unanswered = dict(self.engine.abandon())
        while self.processes:
            self.processes.popitem()[1].join()
        for number in list(self.owners):
            why = unanswered.get(number, ("cancelled", "", 0.0, None))
            self._fail(number, functools.partial(failures.of_engine, why=why))
        while self.held_back:
            self.held_back.popleft()._cancel_unsent()
        self.maps.clear()
        self._encoders.clear()


_running: weakref.WeakSet[Driver] = weakref.WeakSet()
_exit_hook: list[Any] = []
is_exiting = False


def _at_exit() -> None:
    """Jobs are finished before the program ends, as by the standard executor, but for Ctrl-C."""
    drivers = [driver for driver in _running if driver.pid == os.getpid()]
    for driver in drivers:
        if (
            isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
            and not _is_interactive()
        ):
            driver.stop()
        else:
            driver.close()
    try:
        for driver in drivers:
            driver.join()
    except BaseException:
        for driver in drivers:
            driver.stop()
        raise


def _is_interactive() -> bool:
    """There, the last exception need not be what ends the program."""
    return hasattr(sys, "ps1")


def _at_interpreter_exit() -> None:
    global is_exiting
    is_exiting = True
    _at_exit()


def _after_fork() -> None:
    global is_exiting
    is_exiting = False


os.register_at_fork(after_in_child=_after_fork)
# This runs before threads are joined, while workers can still be replaced.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_at_interpreter_exit)  # type: ignore[attr-defined]
