"""A driver that has a thread, and keeps the jobs that the engine has no room for."""

from __future__ import annotations

import dataclasses
import errno
import functools
import itertools
import os
import threading
import time
import weakref
from collections import deque
from multiprocessing import connection
from typing import Any, Protocol

from .._errors import QueueRefused, SharedMemoryError
from .._native import Message
from .._pickling.encoder import Encoder
from .._pickling.snapshot import Copies, InSnapshot, Snapshot
from .._signals import is_interrupt
from .driver import Driver, Job
from .launchers import Launcher
from .worker import Options

#: A cancelled job's message stays on the queue until a worker comes to it, or until such messages
#: may hold this many bytes.
_MOST_CANCELLED_BYTES = 1 << 16


class Unfinished(Protocol):
    """A map that has inputs left to read."""

    def _before_closing(self) -> None: ...
    def cancel(self) -> None: ...


class Dispatcher(Driver):
    """No reference leads from here to the executor, so one that is dropped can shut down."""

    def __init__(self, options: Options, launcher: Launcher) -> None:
        super().__init__(options, launcher.launch)
        self.launcher = launcher
        #: Held while a job is sent or taken back, and while the pool is closed to new ones.
        self._gate = threading.RLock()
        self.numbers = itertools.count()
        #: One that is cancelled stays here, without its `call`, until its turn.
        self._held_back: deque[Job] = deque()
        self.maps: set[Unfinished] = set()
        self.is_closed = self._is_stopped = self._is_draining = False
        self.copies: Copies = weakref.WeakValueDictionary()
        self.job_encoding = dataclasses.replace(options.encoding(), inherited=options.inherited)
        #: By whether the job must wait.
        self._snapshots = [
            Encoder(
                self.job_encoding, functools.partial(InSnapshot, self.channel, waits, self.copies)
            )
            for waits in (False, True)
        ]
        self._cancelled_bytes, self._grace = 0, 0.0

    def start(self) -> None:
        """Starts the workers before the thread, so that a fork finds as few threads as can be."""
        self._thread = threading.Thread(target=self._run, name="pq dispatcher", daemon=True)
        try:
            self.start_workers()
            self._thread.start()
        except BaseException:
            if self._thread.ident is None:
                self.clean_up()
            raise

    def check_owner(self) -> None:
        if self.pid != os.getpid():
            raise RuntimeError("a pool can be used only by the process that started it")

    def is_backed_up(self) -> bool:
        return bool(self._held_back)

    def snapshot(self, obj: object) -> Snapshot | bytes:
        # The native encoder for jobs that wait gives only short pickles, which need no finishing.
        short: Any = self._snapshots[True].native.encode(obj, None)
        if short is not None:
            return short  # type: ignore[no-any-return]
        return self._snapshots[bool(self._held_back)].encode(obj)

    def submit(self, job: Job) -> None:
        """Sends a job, now or in its turn. Its `call` is a snapshot."""
        with self._gate:
            if self.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not self._held_back and self.engine.room() and self._try_to_send(job) is None:
                return
            self.jobs[job.number] = job
            self._held_back.append(job)
            # The results that made room may all have been dealt with just now.
            if len(self._held_back) == 1:
                self.engine.wake()

    def _try_to_send(self, job: Job) -> BaseException | None:
        call = job.call
        try:
            try:
                if type(call) is bytes:
                    self.send(job, Message([call]))
                else:
                    self.send(job, call.in_arena(self.channel, self.encoder))
                return None
            except SharedMemoryError:
                pass
            self.send(job, Snapshot.of(call).in_file(self.encoder))
            return None
        except Exception as error:
            if job.tag is not None or is_interrupt(error):
                raise
            # Its frames would keep the job's arrays for as long as the future has the error.
            return error.with_traceback(None)

    def _send_held_back(self) -> None:
        while (failed := self._send_while_there_is_room()) is not None:
            self.fail(*failed)
        if self.is_closed and not self._held_back and not self._is_draining:
            self._is_draining = True
            self.engine.drain()

    def _send_while_there_is_room(self) -> tuple[int, BaseException] | None:
        """Returns a job that cannot be sent, whose callbacks must not run under the gate."""
        held_back, room = self._held_back, 0
        with self._gate:
            while held_back and not self._is_stopped and (room := room or self.engine.room()):
                job, room = held_back[0], room - 1
                error = None if job.call is None else self._try_to_send(job)
                # The jobs under way will give back what is short.
                if error is not None and _is_shortage(error) and self.engine.unfinished():
                    return None
                held_back.popleft()
                if error is not None:
                    return job.number, error
        return None

    def cancel(self, job: Job, kills: bool) -> bool:
        """Takes a job back if it has not started, or if it `kills`. Returns whether it did."""
        with self._gate:
            if job.tag is None:
                job.call = None
                return self.jobs.pop(job.number, None) is not None
            size = len(job.call) if type(job.call) is bytes else _MOST_CANCELLED_BYTES
            if not self.take_back(job.number, kills):
                return False
            self._cancelled_bytes += size
            if self._cancelled_bytes < _MOST_CANCELLED_BYTES:
                return True
            self._cancelled_bytes, lost = 0, self.engine.purge()
        for number, error in lost:
            self.fail_with(number, error)
        return True

    def cancel_all(self) -> None:
        """Cancels the jobs that have not started. The last go first, so none starts meanwhile."""
        with self._gate:
            owners: list[Any] = [*(job.owner for job in list(self.jobs.values())), *self.maps]
        for owner in reversed({id(owner): owner for owner in owners}.values()):
            owner.cancel()

    def close(self) -> None:
        """Takes no new jobs, and lets the workers exit once the old ones are done."""
        while self.maps and not self._is_stopped:
            self.maps.pop()._before_closing()
        with self._gate:
            self.is_closed = True
        self.engine.wake()

    def stop(self, grace: float = 0) -> None:
        """Kills the workers, `grace` seconds after a SIGTERM, and cancels whatever is not done."""
        self.is_closed, self._is_stopped, self._grace = True, True, grace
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
                if self._held_back or self.is_closed:
                    self._send_held_back()
        finally:
            self.clean_up()

    def clean_up(self) -> None:
        with self._gate:
            self.is_closed = self._is_stopped = True
            self._held_back.clear()
        try:
            if self._grace:
                self._terminate_workers()
            super().clean_up()
        finally:
            self.maps.clear()
            self.launcher.close()

    def _terminate_workers(self) -> None:
        for process in self.processes.values():
            process.terminate()
        # One that outlives the signal must find no more work, and so exit.
        for job in list(self.jobs.values()):
            if job.tag is not None:
                self.engine.cancel(job.tag)
        self._jobs.shutdown()
        self._wait_for_workers(self._grace)

    def _wait_for_workers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self.processes.values():
            connection.wait([process.sentinel], max(deadline - time.monotonic(), 0))


def _is_shortage(error: BaseException) -> bool:
    is_of_descriptors = isinstance(error, OSError) and error.errno == errno.EMFILE
    return is_of_descriptors or isinstance(error, MemoryError | QueueRefused)
