"""The parent's side of a pool: pickling jobs for the engine, and doing what its events ask."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, Protocol

from .. import _native
from .._errors import QueueRefused, WorkerDied
from .._native import Block, Descriptor, Engine, Event, Message
from .._pickling.encoder import encoder_for
from .._processes.process import UNKNOWN_EXIT, how_it_ended
from .._queues.queue import Queue
from . import failures
from .worker import NOTE, Options, WorkerArgs


class Process(Protocol):
    """What the driver needs of a worker's process, which has been started."""

    @property
    def pid(self) -> int | None: ...
    @property
    def sentinel(self) -> int: ...
    @property
    def exitcode(self) -> int | None: ...
    def join(self) -> None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class Owner(Protocol):
    """Who waits for a job, such as its future or its map. The driver's thread calls these."""

    def _describe(self, number: int) -> str: ...
    def _finish(self, number: int, message: Message | BaseException) -> None: ...
    def _note_death(self, number: int, death: Death) -> None: ...


class JobLimits(NamedTuple):
    #: How often a job is started again after its worker has died.
    retries: int = 0
    #: The seconds that each try may take.
    timeout: float | None = None
    #: Whether passing the timeout counts as a death. Otherwise it fails the job.
    retries_timeouts: bool = False


class Death(NamedTuple):
    """A worker has died with a job."""

    pid: int | None
    exitcode: int | None
    #: Whether that was the job's last try.
    is_last: bool
    #: Where in the job the worker had said that it was, and how many have died there.
    place: int | None
    tries: int
    #: The timeout that it was killed for passing.
    timeout: float | None

    def __str__(self) -> str:
        if self.timeout is not None:
            return f"process {self.pid} timed out after {self.timeout:g} seconds"
        return f"process {self.pid} {how_it_ended(self.exitcode)}"


class Driver:
    """A driver has no thread: its user calls `start_workers`, `take_event` and `clean_up`."""

    def __init__(self, options: Options, launch: Callable[[WorkerArgs], Process]) -> None:
        self._options, self._launch = options, launch
        self._jobs: Queue[Any] = Queue()
        self._results: Queue[Any] = Queue()
        self.engine = Engine(options.seats, self._jobs._channel, self._results._channel)
        self._notes = Block.shared(NOTE * options.seats)
        #: The owner of each job that has not been answered. A job is known by its number.
        self.owners: dict[int, Owner] = {}
        #: What the messages of some were made from, so that later jobs can share those arrays.
        self._sources: dict[int, object] = {}
        self.pid = os.getpid()
        self.processes: dict[int, Process] = {}
        self._failed_setups: set[int] = set()
        self.encoder = encoder_for(self.channel, options.encoding())

    def start_workers(self, count: int | None = None) -> None:
        """Fills `count` seats, or all."""
        if count is not None:
            self.engine.want(count)
        for seat in range(count or self._options.seats):
            self._start_worker(seat)

    @property
    def channel(self) -> _native.Queue:
        return self._jobs._channel

    def send(self, number: int, owner: Owner, message: Message, limits: JobLimits) -> None:
        """Gives a job to the engine."""
        # The result may come before the engine has returned.
        self.owners[number] = owner
        try:
            self.engine.submit(number, message, limits)
        except (BrokenProcessPool, CancelledError, QueueRefused) as error:
            failures.naming(owner._describe(number), error)
            raise

    def encode_and_send(self, number: int, owner: Owner, job: object, limits: JobLimits) -> None:
        self.owners[number] = owner
        if not self.engine.encode_and_offer(number, self.encoder.native, job, limits):
            self.send(number, owner, self.encoder.encode(job), limits)

    def take_back(self, number: int, kills: bool) -> bool:
        if not self.engine.take_back(number, kills):
            return False
        self._forget(number)
        self.engine.wake()
        return True

    def _forget(self, number: int) -> Owner | None:
        self._sources.pop(number, None)
        return self.owners.pop(number, None)

    def take_event(self, deadline: float | None) -> bool:
        """Waits for the engine's next event, and deals with it. Returns False after the last."""
        if type(event := self.engine.next(deadline)) is dict:
            self._hand_on(event)
            return True
        match event:
            case Event.Failed(number, error):
                self.fail_with(number, error)
            case Event.Ended(seat):
                self._reap(seat)
            case Event.Start(seat):
                try:
                    self._start_worker(seat)
                except Exception as error:
                    self.engine.not_started(seat, repr(error))
            case None:
                return False
        return True

    def _hand_on(self, results: dict[Any, Message | BaseException]) -> None:
        """Each is let go of as it is handed on."""
        owners, sources = self.owners, self._sources
        while results:
            number, message = results.popitem()
            owner = self._forget(number) if sources else owners.pop(number, None)
            if owner is not None:
                owner._finish(number, message)
            elif type(number) is tuple:
                self._on_notice(number[0], message)

    def _on_notice(self, number: int | None, message: Message | BaseException) -> None:
        """For a message that finishes no job. With no `number`, it says why a set-up failed."""

    def fail(self, number: int, error: BaseException) -> None:
        if (owner := self._forget(number)) is not None:
            owner._finish(number, error)

    def fail_with(self, number: int, error: BaseException) -> None:
        """For an error of the engine's."""
        if (owner := self.owners.get(number)) is not None:
            self.fail(number, failures.naming(owner._describe(number), error))

    def args_for(self, seat: int) -> WorkerArgs:
        shared = self.engine.board(), self._notes
        is_retry = seat in self._failed_setups
        return WorkerArgs(
            self._options, seat, self.pid, self._jobs, self._results, *shared, is_retry
        )

    def _start_worker(self, seat: int) -> None:
        memoryview(self._notes)[seat * NOTE :][:NOTE] = bytes(NOTE)
        process = self.processes[seat] = self._launch(self.args_for(seat))
        assert process.pid is not None
        self.engine.started(seat, process.pid, Descriptor.copy(process.sentinel))

    def _reap(self, seat: int) -> None:
        process = self.processes.pop(seat)
        process.join()
        pid, exitcode = process.pid, process.exitcode
        note = bytes(memoryview(self._notes)[seat * NOTE :][:NOTE]).rstrip(b"\0")
        (self._failed_setups.add if note else self._failed_setups.discard)(seat)
        how = f"process {pid} {how_it_ended(exitcode)}"
        why = f"the initializer raised:\n{note.decode(errors='replace')}" if note else how
        killer = signal.SIGKILL if exitcode == UNKNOWN_EXIT else max(-(exitcode or 0), 0) or None
        was_ready = pid in self.engine.ready_workers()
        it = self.engine.ended(seat, why, killer)
        self._on_end(pid, exitcode, why, was_ready)
        if it is not None and (owner := self.owners.get(it.number)) is not None:
            death = Death(pid, exitcode, it.is_last, it.place, it.tries, it.timeout)
            owner._note_death(it.number, death)
            if death.is_last:
                self._on_last_death(it.number, owner, death)

    def _on_end(self, pid: int | None, exitcode: int | None, why: str, was_ready: bool) -> None:
        """Is told of each worker that ends, before the owner of its job is."""

    def _on_last_death(self, number: int, owner: Owner, death: Death) -> None:
        tries = f" (try {death.tries} of {death.tries})" if death.tries > 1 else ""
        text = f"{owner._describe(number)} failed: {death}{tries}"
        self.fail(number, WorkerDied(text, death.pid, death.exitcode))

    def clean_up(self) -> None:
        """However the events end, no worker is left and no job goes unanswered."""
        unanswered = dict(self.engine.abandon())
        while self.processes:
            # After Ctrl-C as a worker starts, the engine may not have been told of that one.
            (process := self.processes.popitem()[1]).kill()
            process.join()
        for number in list(self.owners):
            error = unanswered.get(number, CancelledError("was stopped with its pool"))
            self.fail_with(number, error)
        # Nor may we have been. Such a worker now exits as it asks for its first job.
        self.channel.shutdown()
