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
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from multiprocessing import connection
from typing import Any, Protocol

from .._errors import QueueRefused, SharedMemoryError
from .._pickling.snapshot import Copies, InSnapshot, Snapshot, SnapshotEncoder
from .._signals import is_interrupt
from .driver import Driver, JobLimits, Owner
from .launchers import Launcher
from .worker import Options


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
        self._held_back: OrderedDict[int, tuple[Snapshot | bytes, JobLimits]] = OrderedDict()
        self.maps: set[Unfinished] = set()
        self.is_closed = self._is_stopped = self._is_draining = False
        self.copies: Copies = weakref.WeakValueDictionary()
        self.job_encoding = dataclasses.replace(options.encoding(), inherited=options.inherited)
        #: By whether the job must wait.
        self._snapshots = [self._new_snapshot_encoder(must_wait) for must_wait in (False, True)]
        #: Gives a short pickle, which is a snapshot as it is, or else `None`.
        self.short_snapshot: Callable[[object, None], Any] = self._snapshots[True].native.encode
        #: When its thread must wake, even if nothing has happened.
        self._deadline: float | None = None
        self._grace = 0.0

    def _new_snapshot_encoder(self, must_wait: bool) -> SnapshotEncoder:
        new_placement = functools.partial(InSnapshot, self.channel, must_wait, self.copies)
        return SnapshotEncoder(self.job_encoding, new_placement)

    def start(self) -> None:
        """Starts the workers before the thread, so that a fork finds as few threads as can be."""
        self._thread = threading.Thread(target=self._run, name="pq dispatcher", daemon=True)
        try:
            self.start_workers()
            self._thread.start()
        except BaseException:
            self.stop()  # The thread may be about to run.
            if self._thread.ident is None:
                self.clean_up()
            raise

    def check_owner(self) -> None:
        if self.pid != os.getpid():
            raise RuntimeError("a pool can be used only by the process that started it")

    def check_before_job(self) -> None:
        if self.pid != os.getpid() or self.launcher.is_lost:
            self.check_owner()
            self.launcher.repair()

    def is_backed_up(self) -> bool:
        return bool(self._held_back)

    def has_started(self, number: int) -> bool:
        return self.engine.has_started(number)

    def snapshot(self, obj: object) -> Any:
        return self.short_snapshot(obj, None) or self.long_snapshot(obj)

    def long_snapshot(self, obj: object) -> Snapshot | bytes:
        return self._snapshots[bool(self._held_back)].encode(obj)

    def submit(self, number: int, owner: Owner, call: Snapshot | bytes, limits: JobLimits) -> None:
        """Sends a job, now or in its turn."""
        with self._gate:
            if self.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                self.owners[number] = owner
                if not self._held_back and (
                    self.engine.offer(number, call, limits)
                    if type(call) is bytes
                    else self.engine.room() and self._try_to_send(number, call, limits) is None
                ):
                    return
                self._held_back[number] = call, limits
                # The results that made room may all have been dealt with just now.
                if len(self._held_back) == 1:
                    self.engine.wake()
            except BaseException:
                # After Ctrl-C, no answer would come to free a job that the engine has not got.
                self._held_back.pop(number, None)
                if not self.engine.has(number):
                    self._forget(number)
                raise

    def _try_to_send(self, number: int, call: Any, limits: JobLimits) -> BaseException | None:
        if type(call) is bytes and self.engine.offer(number, call, limits):
            return None
        owner, snapshot = self.owners[number], Snapshot.of(call)
        self._sources[number] = snapshot
        try:
            try:
                self.send(number, owner, snapshot.in_arena(self.channel, self.encoder), limits)
                return None
            except SharedMemoryError:
                pass
            self.send(number, owner, snapshot.in_file(self.encoder), limits)
            return None
        except Exception as error:
            if self.engine.has(number) or is_interrupt(error):
                raise
            # Its frames would keep the job's arrays for as long as the future has the error.
            return error.with_traceback(None)

    def _send_held_back(self) -> None:
        while (failed := self._send_while_there_is_room()) is not None:
            self.fail(*failed)
        if self.is_closed and not self.is_backed_up() and not self._is_draining:
            self._is_draining = True
            self.engine.drain()

    def _send_while_there_is_room(self) -> tuple[int, BaseException] | None:
        """Returns a job that cannot be sent, whose callbacks must not run under the gate."""
        held_back, room = self._held_back, 0
        if not held_back:
            return None
        with self._gate:
            while held_back and not self._is_stopped and (room := room or self.engine.room()):
                (number, job), room = next(iter(held_back.items())), room - 1
                error = self._try_to_send(number, *job)
                # The jobs under way will give back what is short.
                if error is not None and _is_shortage(error) and self.engine.unfinished():
                    return None
                held_back.pop(number, None)
                if error is not None:
                    return number, error
        return None

    def cancel(self, number: int, kills: bool) -> None:
        """Takes a job back if it has not started, or if it `kills`. Its owner is then told."""
        taken: list[object] = []
        try:
            with self._gate:
                # A signal handler cannot come between taking the job and noting that.
                taken += filter(None, map(self._held_back.pop, [number], [None]))
                taken += filter(None, map(self.engine.take_back, [number], [kills]))
                lost = self.engine.purge() if taken else []
            for other, error in lost:
                self.fail_with(other, error)
            if taken:
                self._end_cancelled(number)
        except BaseException:
            if taken:
                self._end_cancelled(number)
            raise

    def _end_cancelled(self, number: int) -> None:
        if (owner := self.owners.get(number)) is not None:
            owner._finish(number, CancelledError())
        self._forget(number)
        self.engine.wake()

    def cancel_all(self) -> None:
        """Cancels the jobs that have not started. The last go first, so none starts meanwhile."""
        with self._gate:
            owners: list[Any] = [*self.owners.values(), *self.maps]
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
            while self.take_event(self._deadline):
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
        for number in list(self.owners):
            self.engine.take_back(number, kills=False)
        self._jobs.shutdown()
        self._wait_for_workers(self._grace)

    def _wait_for_workers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self.processes.values():
            connection.wait([process.sentinel], max(deadline - time.monotonic(), 0))


def _is_shortage(error: BaseException) -> bool:
    is_of_descriptors = isinstance(error, OSError) and error.errno == errno.EMFILE
    return is_of_descriptors or isinstance(error, MemoryError | QueueRefused)
