"""The loop's side of its workers: starting them, sending them jobs, and what comes of those."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import util
from typing import Any

from .._contexts.context import Context
from .._errors import SharedMemoryError
from .._memory.stats import stats
from .._native import Message, Queue
from .._pickling import main_module
from .._pickling.decoder import decode
from .._pickling.encoder import dumps
from .._pickling.frozen import Frozen
from .._pickling.options import EncoderOptions
from .._torch_workers import stacking
from .._workers.driver import Death, Driver, JobLimits, Owner
from .._workers.launchers import LAUNCHERS
from .._workers.worker import Options
from . import seeds
from .makers import BatchConfig, failure
from .staging import Loan, Slots
from .task import Task, TimedOut
from .worker import LoaderArgs

# The seconds between looks at the shards that the loop is not waiting for, or if it waits for any.
_LOOK_EVERY = 0.05
_LOOK_AT_ANY_EVERY = 0.001
# The seconds for each busy worker to finish its batch and exit, as in the stock loader. They add
# up, since workers may take turns at a lock, which one that is killed would never release.
_GRACE = 5
# An engine has two queues and a bell, and each of its workers a link and a pidfd.
_DESCRIPTORS_FOR_A_SHARD, _DESCRIPTORS_FOR_A_WORKER = 16, 3


class _Driver(Driver):
    replaced = 0
    #: How many workers have ended and are yet to be replaced, and have been told to leave.
    lost = leaving = 0

    def _start_worker(self, seat: int) -> None:
        super()._start_worker(seat)
        if self.lost:
            self.lost, self.replaced = self.lost - 1, self.replaced + 1

    def _on_end(self, pid: int | None, exitcode: int | None, why: str, was_ready: bool) -> None:
        if self.leaving and exitcode == 0:
            self.leaving -= 1
        else:
            self.lost += 1

    def _on_last_death(self, number: int, owner: Owner, death: Death) -> None:
        """The epoch has decided what comes of it."""
        self._forget(number)


class _Dismissal:
    """Owns a job that makes whichever worker takes it leave."""

    def _describe(self, number: int) -> str:
        return "a worker's dismissal"

    def _finish(self, number: int, message: Message | BaseException) -> None:
        pass

    def _note_death(self, number: int, death: Death) -> None:
        pass


class Workers:
    """An indexed dataset's workers share one engine. A stream has one for each shard."""

    #: Is told of each worker that dies with a task. Unless it was the last try, another follows.
    on_death: Callable[[Task, Death], None] | None = None
    #: The process that has started them, from when there may be any.
    pid: int | None = None

    def __init__(
        self,
        config: BatchConfig,
        count: int | None,
        context: Context,
        limits: JobLimits,
        slots: Slots | None,
    ) -> None:
        """With a `count`, it starts that many of the `config`'s workers, and needs only one."""
        self._count, self._limits, self._slots = count or config.workers, limits, slots
        self._needs_all = count is None
        #: When their number last changed, and their time until then.
        self._resized, self._earlier_time = time.perf_counter(), 0.0
        self.is_closed = False
        self._numbers, self._last_look = itertools.count(), 0.0
        #: The nanoseconds that the workers have spent on each.
        self._loading = self._collating = self._sending = 0
        #: For each job that the engines have: its task, and the slot that it may write.
        self._jobs: dict[int, tuple[Task, Loan | None]] = {}
        self._drivers: list[_Driver] = []
        method = context.get_start_method()
        daemon: Any = functools.partial(context.Process, daemon=True)
        self._launcher = LAUNCHERS[method](daemon)
        sends_main = method != "fork" and not main_module.is_importable()
        self._options = Options(1, context._reducers, sends_main, thread_limits={})
        self.pid = os.getpid()
        try:
            self._start(config, is_inherited=method == "fork")
        except BaseException:
            self.close(at_once=True)
            raise

    def __del__(self, is_exiting: Callable[[], bool] = util.is_exiting) -> None:
        # Ctrl-C may come before an epoch has them, or in the middle of `close`.
        if not is_exiting() and self.pid == os.getpid():
            self._clean_up()

    def _start(self, config: BatchConfig, is_inherited: bool) -> None:
        shards, seats = (config.workers, 1) if config.is_stream else (1, config.workers)
        logging.getLogger("pickling_queue").info("pq.DataLoader starts %d workers", self._count)
        stacking.warn_if_unknown()
        _allow_descriptors(_DESCRIPTORS_FOR_A_SHARD * shards)
        given: Any = config if is_inherited else self._frozen(config)
        table, staging = seeds.new_table(), self._slots.file if self._slots else None
        for shard in range(shards):
            args = LoaderArgs(given, shard, table, staging)
            options = dataclasses.replace(self._options, seats=seats, runner=args)
            self._drivers.append(_Driver(options, self._launcher.launch))
            self._drivers[-1].engine.stop_waiting()
        self._launcher.expect([driver.args_for(0) for driver in self._drivers])
        for driver in self._drivers:
            driver.start_workers(min(self._count, seats))

    def _frozen(self, config: BatchConfig) -> Frozen:
        """`config` is pickled once, so that a replacement gets the first workers' dataset."""
        reducers, sends_main = self._options.reducers, self._options.sends_main
        encoding = EncoderOptions(reducers=reducers, sends_main=sends_main, shares_tensors=True)
        return Frozen(config, Queue(), encoding)

    @property
    def replaced(self) -> int:
        return sum(driver.replaced for driver in self._drivers)

    def resize(self, count: int) -> None:
        """For an indexed dataset. The workers come and go as the loop waits."""
        if count == self._count:
            return
        (driver,), now = self._drivers, time.perf_counter()
        _allow_descriptors(_DESCRIPTORS_FOR_A_WORKER * count)
        driver.engine.want(count)
        for _ in range(len(self.ready()) - driver.leaving - count):
            driver.leaving += 1
            driver.encode_and_send(next(self._numbers), _Dismissal(), (None, None), JobLimits())
        self._count, self._resized, self._earlier_time = count, now, self.all_time(now)

    def ready(self) -> list[int]:
        """The ids of an indexed dataset's workers that are set up."""
        return self._drivers[0].engine.ready_workers()

    def cannot_add(self) -> bool:
        """Whether a worker's set-up has kept failing."""
        return self._drivers[0].engine.failed_set_up() is not None

    def unfinished(self) -> int:
        return len(self._jobs)

    def all_time(self, until: float) -> float:
        """The seconds that the workers have had between them, by `perf_counter`."""
        return self._earlier_time + self._count * (until - self._resized)

    def seconds(self) -> list[float]:
        """All that the workers have spent on loading, on collating and on sending."""
        return [it / 1e9 for it in (self._loading, self._collating, self._sending)]

    def dumps(self, obj: object) -> bytes:
        """A pickle that a worker can load."""
        return dumps(obj, self._options.encoding())

    def submit(self, task: Task, arguments: tuple[Any, ...]) -> None:
        slot = task.slot = self._slots.lend() if self._slots else None
        task.job = number = next(self._numbers)
        task.outcome = task.transfer = None
        job = slot and slot.place, arguments
        self._drivers[task.shard].encode_and_send(number, self, job, self._limits)
        self._jobs[number] = task, slot

    def cancel(self, task: Task, takes_back: bool = True) -> None:
        """Its job's result is dropped, unless the job can be taken back before it begins."""
        job, task.job, task.outcome, task.transfer = task.job, None, None, None
        if job is not None and takes_back and self._drivers[task.shard].take_back(job, kills=False):
            del self._jobs[job]

    def restart(self, shard: int) -> None:
        """Gives a shard a fresh worker, and drops all its jobs."""
        driver = self._drivers[shard]
        for number in list(driver.owners):
            if driver.take_back(number, kills=True):
                del self._jobs[number]
        for process in driver.processes.values():
            process.kill()
            process.join()

    def wait(self, tasks: list[Task]) -> None:
        """Waits a little for one of `tasks`, and deals with whatever comes meanwhile."""
        first, now = tasks[0], time.monotonic()
        if first.shard == tasks[-1].shard:
            driver = self._drivers[first.shard]
            driver.engine.wait_for(first.job if len(tasks) == 1 else None)
            driver.take_event(now + _LOOK_EVERY)
            awaited, is_due = [driver], now - self._last_look >= _LOOK_EVERY
        else:
            awaited, is_due = [self._drivers[it.shard] for it in tasks], True
            for driver in awaited:
                driver.engine.wait_for(None)
            awaited[0].take_event(now + _LOOK_AT_ANY_EVERY)
        if is_due:
            self._last_look = now
            for driver in self._drivers:
                driver.take_event(0)
                self._check_set_ups(driver)
        for task in tasks:
            if task.outcome is not None:
                for driver in awaited:
                    driver.engine.stop_waiting()
                break

    def look(self, shard: int) -> None:
        """Deals with what has come already."""
        self._drivers[shard].take_event(0)

    def _describe(self, number: int) -> str:
        return "a batch"

    def _note_death(self, number: int, death: Death) -> None:
        task, _ = self._jobs.pop(number) if death.is_last else self._jobs[number]
        if task.job == number and self.on_death is not None:
            task.job = None if death.is_last else number
            self.on_death(task, death)

    def _finish(self, number: int, message: Message | BaseException) -> None:
        if (job := self._jobs.pop(number, None)) is None or (task := job[0]).job != number:
            return
        task.job = None
        if isinstance(message, BaseException):
            self._fail(task, message)
            return
        try:
            task.in_arena, task.in_files, task.in_pickle = message.sizes
            task.outcome, loading, collating, sending = decode(message)
        except Exception as error:
            error.add_note(f"This was raised while unpickling batch {task.batch}.")
            task.outcome = failure(error)
            return
        self._loading += loading
        self._collating += collating
        self._sending += sending

    def _fail(self, task: Task, error: BaseException) -> None:
        if isinstance(error, BrokenProcessPool):
            self._check_set_ups(self._drivers[task.shard])
        if not isinstance(error, CancelledError):
            task.outcome = failure(error)

    def _check_set_ups(self, driver: Driver) -> None:
        """The stock loader needs all its workers too, and ours may wait for worker 0's seeds."""
        if (why := driver.engine.failed_set_up()) is None or (not self._needs_all and self.ready()):
            return
        if "timed out" in why:
            raise TimedOut(f"DataLoader timed out in worker_init_fn: {why}")
        raise BrokenProcessPool(f"the DataLoader lacks a worker, since none could be set up: {why}")

    def check_room(self, task: Task, later: int, why: str) -> None:
        """For a batch that came around the arena: raises unless `later` bytes were in its way."""
        figures = stats()
        own = sum(it.bytes for it in figures.processes if it.pid == self.pid)
        if own - later + task.in_files > figures.bytes_limit:
            raise SharedMemoryError(why)

    def close(self, at_once: bool = False) -> None:
        """Ends the workers. Unless it is `at_once`, they may first finish what they have begun."""
        if self.is_closed or self.pid != os.getpid():
            return
        self.is_closed, self.on_death = True, None
        for task, _ in self._jobs.values():
            task.job = None
        try:
            if not at_once:
                self._drain()
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        while self._drivers:
            self._drivers[-1].clean_up()
            self._drivers.pop()
        self._launcher.close()
        self._jobs.clear()

    def _drain(self) -> None:
        for driver in self._drivers:
            for number in reversed(list(driver.owners)):
                driver.take_back(number, kills=False)
            driver.engine.wait_for(None)
            driver.engine.drain()
            driver.take_event(0)
        deadline = time.monotonic() + _GRACE * max(sum(len(it.owners) for it in self._drivers), 1)
        for driver in self._drivers:
            while time.monotonic() < deadline and driver.take_event(deadline):
                pass


def _allow_descriptors(count: int) -> None:
    """Raises the soft limit if need be: the usual 1,024 would not do for a stream's 64 workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 4 * count > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 4 * count, hard), hard))
