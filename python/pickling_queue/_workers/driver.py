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
    """Who waits for a job: its future, or its map. The driver's thread calls these."""

    def _describe(self, number: int) -> str: ...
    def _finish(self, number: int, is_failure: bool, message: Message | BaseException) -> None: ...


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


class Job:
    __slots__ = "call", "deaths", "limits", "number", "owner", "tag"

    def __init__(self, owner: Owner, number: int, limits: JobLimits, call: Any = None) -> None:
        self.owner, self.number, self.limits = owner, number, limits
        #: What its message is made from. It is kept, so that later jobs can share its arrays.
        self.call = call
        #: The engine's name for it, once it is sent.
        self.tag: int | None = None
        #: How many workers have died with it.
        self.deaths = 0


class Driver:
    """A driver has no thread: its user calls `start_workers`, `take_event` and `clean_up`."""

    def __init__(self, options: Options, launch: Callable[[WorkerArgs], Process]) -> None:
        self._options, self._launch = options, launch
        self._jobs: Queue[Any] = Queue()
        self._results: Queue[Any] = Queue()
        self.engine = Engine(options.seats, self._jobs._channel, self._results._channel)
        self._notes = Block.shared(NOTE * options.seats)
        #: The jobs that have not been answered, by their numbers.
        self.jobs: dict[int, Job] = {}
        self.pid = os.getpid()
        self.processes: dict[int, Process] = {}
        self._failed_setups: set[int] = set()
        self.encoder = encoder_for(self.channel, options.encoding())

    def start_workers(self) -> None:
        for seat in range(self._options.seats):
            self._start_worker(seat)

    @property
    def channel(self) -> _native.Queue:
        return self._jobs._channel

    def send(self, job: Job, message: Message) -> None:
        """Gives a job to the engine."""
        # The result may come before the engine has returned.
        self.jobs[job.number] = job
        try:
            job.tag = self.engine.submit(job.number, message, job.limits)
        except (BrokenProcessPool, CancelledError, QueueRefused) as error:
            failures.naming(job.owner._describe(job.number), error)
            raise

    def take_back(self, number: int, kills: bool) -> bool:
        if (job := self.jobs.get(number)) is None or job.tag is None:
            return False
        if not (self.engine.kill(job.tag) if kills else self.engine.cancel(job.tag)):
            return False
        self.jobs.pop(number, None)
        self.engine.wake()
        return True

    def take_event(self, deadline: float | None) -> bool:
        """Waits for the engine's next event, and deals with it. Returns False after the last."""
        match self.engine.next(deadline):
            case Event.Results(results):
                self._hand_on(results)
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

    def _hand_on(self, results: list[tuple[int, bool, Message | BaseException]]) -> None:
        # From the front, so that each is let go of as it is handed on.
        results.reverse()
        while results:
            number, is_failure, message = results.pop()
            if (job := self.jobs.pop(number, None)) is not None:
                job.owner._finish(number, is_failure, message)

    def fail(self, number: int, error: BaseException) -> None:
        if (job := self.jobs.pop(number, None)) is not None:
            job.owner._finish(number, True, error)

    def fail_with(self, number: int, error: BaseException) -> None:
        """For an error of the engine's."""
        if (job := self.jobs.get(number)) is not None:
            self.fail(number, failures.naming(job.owner._describe(number), error))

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
        if (it := self.engine.ended(seat, why, killer)) and (job := self.jobs.get(it.number)):
            job.deaths += 1
            self._on_death(job, Death(pid, exitcode, it.is_last, it.place, it.tries, it.timeout))

    def _on_death(self, job: Job, death: Death) -> None:
        if death.is_last:
            tries = f" (try {death.tries} of {death.tries})" if job.limits.retries else ""
            text = f"{job.owner._describe(job.number)} failed: {death}{tries}"
            self.fail(job.number, WorkerDied(text, death.pid, death.exitcode))

    def clean_up(self) -> None:
        """However the events end, no worker is left and no job goes unanswered."""
        unanswered = dict(self.engine.abandon())
        while self.processes:
            self.processes.popitem()[1].join()
        for number in list(self.jobs):
            error = unanswered.get(number, CancelledError("was stopped with its pool"))
            self.fail_with(number, error)
