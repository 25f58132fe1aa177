"""A service's dispatcher: it makes jobs of the calls, and decides what a death means."""

from __future__ import annotations

import copy
import signal
import time
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from .._errors import WorkerDied
from .._native import Message
from .._workers import failures
from .._workers.dispatcher import Dispatcher
from .._workers.driver import Death, JobLimits
from .._workers.launchers import Launcher
from .._workers.worker import Options
from . import worker
from .calls import Call, StreamCall
from .line import Group, Line
from .running_streams import RunningStreams, collect_if_dropped

_LOOK_EVERY = 0.005
#: The exit status after an exception, such as Ctrl-C's. One of the constructor's comes as a notice.
_BY_EXCEPTION = 1


class Host(Dispatcher):
    """Every call has a number and an owner. Those in a batch have no job of their own."""

    def __init__(
        self, options: Options, launcher: Launcher, limits: JobLimits, restart: bool
    ) -> None:
        super().__init__(options, launcher)
        self._limits, self._restart = limits, restart
        self._line, self.workers = Line(), options.seats
        #: The numbers of the calls whose batch has been sent.
        self.in_batches: set[int] = set()
        self.streams = RunningStreams()
        #: Why it takes no more calls, and the latest error of the constructor's.
        self._refusal: BaseException | None = None
        self._setup_error: Message | BaseException | None = None
        self._has_had_death = False
        #: Why we have killed a worker, until its end is seen.
        self._killed_for: str | None = None
        #: When its thread is to look at the line. It is 0 while that has been told to.
        self._wake_at: float | None = None

    def wait_ready(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self._refusal or (ready := len(self.engine.ready_workers())) < self._options.seats:
            if self._setup_error is not None:
                raise failures.outcome_of(self._setup_error)[1]
            if self._refusal is not None:
                raise _copy_of(self._refusal)
            if (why := self.engine.failed_set_up()) is not None:
                raise BrokenProcessPool(f"a worker of the service cannot be set up: {why}")
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{ready} of {self._options.seats} workers are set up")
            time.sleep(_LOOK_EVERY)

    def submit(self, number: int, owner: Any, call: Any, limits: JobLimits) -> None:
        with self._gate:
            if self._refusal is not None:
                raise _copy_of(self._refusal)
            if self.streams.calls and self.streams.look_at is None and self.streams.full():
                self.engine.wake()
            if self.is_closed or (owner.rule is None and not self._line.groups):
                return super().submit(number, owner, call, limits)
            try:
                return self._add_to_line(number, owner, call)
            except BaseException:
                # After Ctrl-C, the dispatcher's thread may never be told of this call.
                self._line.remove(number)
                self._forget(number)
                raise

    def _add_to_line(self, number: int, owner: Call, call: Any) -> None:
        self.owners[number] = owner
        self._line.add(number, owner._function, owner.rule, call)
        # Only the dispatcher's thread sends them, since Ctrl-C cannot come between its steps.
        if self._wake_at != 0 and (
            self._line.deadline() != self._wake_at
            or self._line.next_due(self._free(), self.workers)
        ):
            self.engine.wake()
            self._wake_at = 0

    def _free(self) -> int:
        return self.workers - self.engine.unfinished() - len(self._held_back)

    def is_backed_up(self) -> bool:
        return bool(self._line.groups) or super().is_backed_up()

    def has_started(self, number: int) -> bool:
        return number in self.in_batches or super().has_started(number)

    def cancel(self, number: int, kills: bool) -> None:
        is_in_line = False
        try:
            with self._gate:
                if is_in_line := number in self._line:
                    self._line.remove(number)
        finally:
            if is_in_line:
                self._end_cancelled(number)
        if kills and self.engine.has_started(number):
            self._killed_for = f"call {number} was killed"
        super().cancel(number, kills)

    def close(self) -> None:
        with self._gate:
            self.is_closed = True
            self._line.close_groups()
            for owner in list(self.owners.values()):
                if isinstance(owner, StreamCall):
                    owner.credit.close()
        super().close()

    def _send_held_back(self) -> None:
        if self._refusal is not None and not self.workers:
            self._fail_waiting(self._refusal)
        while (self._line.groups or self._wake_at is not None) and self._hold_back_groups():
            super()._send_held_back()
        super()._send_held_back()
        self._deadline = self._wake_at
        if self.streams.calls or self.streams.look_at:
            self._look_at_streams()
        if self._is_draining and not self.owners:
            ready = self.engine.ready_workers()
            for process in (it for it in self.processes.values() if it.pid not in ready):
                process.kill()

    def _look_at_streams(self) -> None:
        with self._gate:
            suspects = self.streams.plan_look(
                do_calls_wait=bool(self._line.groups) or self._free() < 0
            )
        times = self._deadline, self.streams.look_at
        self._deadline = min((it for it in times if it is not None), default=None)
        collect_if_dropped(suspects)

    def _hold_back_groups(self) -> bool:
        """Makes jobs of the groups that are due, and returns whether there were any."""
        with self._gate:
            # Asked first, so that a group which falls due meanwhile is not left without a timer.
            deadline = self._line.deadline()
            groups = [*self._line.take(self._free(), self.workers)]
            self._wake_at, errors = deadline, [*filter(None, map(self._hold_back, groups))]
        for number, error in errors:
            self.fail(number, error)
        return bool(groups)

    def _hold_back(self, group: Group) -> tuple[int, BaseException] | None:
        if group.rule is None:
            self._held_back |= {number: (it, self._limits) for number, it in group.calls.items()}
            return None
        number, snapshots = next(self.numbers), list(group.calls.values())
        self.owners[number] = _Batch(self, number, group.name, list(group.calls))
        self.in_batches.update(group.calls)
        try:
            job = self.snapshot((worker.call_with_batch, (group.name, snapshots), None))
        except Exception as error:
            return number, error
        self._held_back[number] = job, self._limits
        return None

    def _fail_waiting(self, error: BaseException) -> None:
        with self._gate:
            ways = self._line.remove, self._take_from_held_back, self._take_from_engine
            taken = [it for it in list(self.owners) if any(take(it) for take in ways)]
        for number in taken:
            self.fail(number, _copy_of(error))

    def _take_from_held_back(self, number: int) -> bool:
        return self._held_back.pop(number, None) is not None

    def _take_from_engine(self, number: int) -> bool:
        return self.engine.take_back(number, False)

    def fail_with(self, number: int, error: BaseException) -> None:
        if isinstance(error, TimeoutError) and number in self.owners:
            self._killed_for = f"{self.owners[number]._describe(number)} timed out"
        super().fail_with(number, error)

    def _on_notice(self, number: int | None, message: Message | BaseException) -> None:
        if number is not None:
            if isinstance(owner := self.owners.get(number), StreamCall):
                self.streams.calls.add(owner)
                owner.add_item(message)
            elif isinstance(owner, _Batch):
                owner.results.append(message)
            return
        self._setup_error = message
        # A replacement is tried again, since what the dead worker held may soon be free.
        if not self._has_had_death and self._refusal is None:
            refusal = BrokenProcessPool("the service's object could not be made")
            refusal.__cause__ = failures.outcome_of(message)[1]
            self._refuse(refusal, workers=0)
            self.close()

    def _on_end(self, pid: int | None, exitcode: int | None, why: str, was_ready: bool) -> None:
        # Until it has imported the script, a worker is not shielded. It has no object to lose yet.
        if not was_ready and exitcode in (-signal.SIGINT, -signal.SIGTERM, _BY_EXCEPTION):
            return
        killed_for, self._killed_for, self._has_had_death = self._killed_for, None, True
        if not self._restart:
            how = f"process {pid} was killed, since {killed_for}" if killed_for else why
            text = f"the service has lost an object, and only restart=True makes a new one: {how}"
            self._refuse(WorkerDied(text, pid, exitcode), max(self.workers - 1, 0))
        elif not self._failed_setups and self._refusal is None:
            self._setup_error = None

    def _refuse(self, refusal: BaseException, workers: int) -> None:
        with self._gate:
            self._refusal, self.workers = self._refusal or refusal, workers
            self._line.close_groups()
        self.engine.want(workers)


class _Batch:
    """Owns a batch's job, and hands each of its calls a result once that has ended."""

    def __init__(self, host: Host, number: int, name: str, calls: list[int]) -> None:
        self._host, self._number, self._name, self._calls = host, number, name, calls
        self.results: list[Message | BaseException] = []

    def _describe(self, number: int) -> str:
        return f"a batch of {len(self._calls)} calls ({self._name})"

    def _note_death(self, number: int, death: Death) -> None:
        pass

    def cancel(self) -> None:
        self._host.cancel(self._number, kills=False)

    def _finish(self, number: int, message: Message | BaseException) -> None:
        results = self.results
        # Each gets an exception of its own, since raising one adds to its traceback.
        if isinstance(message, BaseException):
            results = [_copy_of(message) for _ in self._calls]
        elif message.is_failure:
            results = [message] * len(self._calls)
        for one, result in zip(self._calls, results, strict=True):
            if (call := self._host.owners.pop(one, None)) is not None:
                call._finish(one, result)
        self._host.in_batches.difference_update(self._calls)


def _copy_of(error: BaseException) -> BaseException:
    try:
        other = copy.copy(error)
    except Exception:
        return error
    other.__cause__ = error.__cause__
    return other
