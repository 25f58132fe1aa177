"""The loop's side of its workers: starting them, sending them jobs, and what comes of those."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import resource
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from pickle import loads
from typing import TYPE_CHECKING, Any

from .._contexts.context import Context
from .._data import datasets, stacking
from .._errors import SharedMemoryError, WorkerDied
from .._memory.stats import stats
from .._native import Block
from .._pickling import main_module
from .._pickling.decoder import decode
from .._pickling.handover import Shared
from .._workers.driver import Driver, Job, JobLimits
from .._workers.worker import Kit, Options
from . import generators, makers, worker
from .activity import ANY_JOB, BEGAN, JOB, NO_JOB, NO_PLACE, PLACE, SETTING_UP, Activity
from .makers import Recipe, Remarks
from .staging import Slots
from .task import Loss, Task, TimedOut

if TYPE_CHECKING:
    from .._native import _Incoming

# The seconds between looks at the clock, and at the shards that the loop is not waiting for.
_LOOK_EVERY = 0.05
_LOOK_AT_ANY_EVERY = 0.001
# How many seconds workers get to finish their batches and exit.
_GRACE = 5
# An engine has two queues and a bell, and each of its workers two pipes and a pidfd.
_DESCRIPTORS_FOR_A_SHARD = 16


class Here:
    """In place of workers, it makes each batch in the loop's process when it is waited for."""

    replaced = 0
    on_loss: Callable[[Task, Loss], None] | None = None

    def __init__(self, recipe: Recipe) -> None:
        self.activity = Activity(memoryview(bytearray(Activity.size(1))))
        self._maker = makers.maker_for(recipe, self.activity.rows[0], 0)
        # The dataset's random numbers are not taken from the loop's.
        states = {name: it.get() for name, it in generators.GLOBAL.items()}
        self._own = generators.Swapped(states, is_seeded_inside=not recipe.is_stream)
        self._arguments: tuple[Any, ...] = ()

    def submit(self, task: Task, arguments: tuple[Any, ...]) -> None:
        self._arguments = arguments

    def wait(self, tasks: list[Task]) -> None:
        with self._own:
            tasks[0].outcome = self._maker.make(*self._arguments)

    def look(self, shard: int) -> None:
        pass

    def cancel(self, task: Task) -> None:
        pass

    def check_room(self, task: Task, later: int, why: str) -> None:
        pass

    def close(self, at_once: bool = False) -> None:
        pass


class Workers:
    """An indexed dataset's workers share one engine. A stream has one for each shard."""

    #: Called as soon as a worker has died with a task, before another takes its seat.
    on_loss: Callable[[Task, Loss], None] | None = None

    def __init__(
        self, recipe: Recipe, context: Context, timeout: float, retries: int, slots: Slots | None
    ) -> None:
        self.recipe, self._context, self._slots = recipe, context, slots
        self._timeout, self._retries = timeout, retries
        self.pid, self.is_closed, self.replaced = os.getpid(), False, 0
        table = Block.shared(Activity.size(recipe.workers))
        memoryview(table)[:] = bytes(len(table))
        self._table, self.activity = table, Activity(memoryview(table))
        self._numbers, self._last_look = itertools.count(1), 0.0
        #: For each job that the engine has: its task, and the slot that it may write.
        self._jobs: dict[int, tuple[Task, object]] = {}
        self._overdue: set[int] = set()
        self._hung_setups: Counter[int] = Counter()
        self._processes: dict[int, Any] = {}
        self._drivers: list[Driver] = []
        self._copies: datasets.Copies | None = datasets.Copies()
        try:
            self._start()
        except BaseException:
            self.close(at_once=True)
            raise
        self._copies = None

    def _start(self) -> None:
        count, context = self.recipe.workers, self._context
        shards, seats = (count, 1) if self.recipe.is_stream else (1, count)
        logging.getLogger("pickling_queue").info("pq.DataLoader starts %d workers", count)
        stacking.warn_if_unknown()
        _allow_descriptors(_DESCRIPTORS_FOR_A_SHARD * shards)
        sends_main = context.get_start_method() != "fork" and not main_module.is_importable()
        for shard in range(shards):
            options = Options(seats, context._reducers, sends_main, thread_limits={})
            self._drivers.append(Driver(options, functools.partial(self._launch, shard)))
            self._drivers[-1].start_workers()

    def _launch(self, shard: int, kit: Kit) -> Any:
        number, staging = shard + kit.seat, self._slots and self._slots.file
        row = self.activity.rows[number]
        row[JOB] = row[BEGAN] = NO_JOB
        arguments = kit, number, self.recipe, Shared(self._table), staging
        process = self._context.Process(target=worker.serve, args=arguments, daemon=True)
        with datasets.sharing(process, self._copies or datasets.Copies()):
            process.start()
        self.replaced += number in self._processes
        self._processes[number] = process
        return process

    def submit(self, task: Task, arguments: tuple[Any, ...]) -> None:
        driver, number = self._drivers[task.shard], next(self._numbers)
        slot = task.slot = self._slots.lend() if self._slots else None
        message = driver.encode((number, slot and slot.place, arguments))
        task.job, task.outcome = number, None
        # The epoch tries again itself, since it must know of each death.
        if (error := driver.send(Job(self, number, JobLimits()), message)) is not None:
            raise error
        self._jobs[number] = task, slot

    def cancel(self, task: Task) -> None:
        """Its job's result is dropped, if a worker has begun that."""
        number, task.job, task.outcome = task.job, NO_JOB, None
        if number in self._jobs and self._drivers[task.shard].take_back(number, kills=False):
            del self._jobs[number]

    def wait(self, tasks: list[Task]) -> None:
        """Waits a little for one of `tasks`, and deals with whatever comes meanwhile."""
        first, now = tasks[0], time.monotonic()
        is_one_engine = first.shard == tasks[-1].shard
        every = _LOOK_EVERY if is_one_engine else _LOOK_AT_ANY_EVERY
        self.activity.wanted[0] = first.job if len(tasks) == 1 else ANY_JOB
        self._drivers[first.shard].take_event(now + every)
        if not is_one_engine or now - self._last_look >= every:
            self._last_look = now
            self._kill_overdue()
            for shard in range(len(self._drivers)):
                self.look(shard)
        if any(task.outcome is not None for task in tasks):
            self.activity.wanted[0] = NO_JOB

    def look(self, shard: int) -> None:
        """Deals with what has come already."""
        self._drivers[shard].take_event(0)

    def _kill_overdue(self) -> None:
        latest = time.monotonic_ns() - self._timeout * 1e9
        for number, row in enumerate(self.activity.rows if self._timeout else ()):
            job, process = row[JOB], self._processes[number]
            if not (0 < row[BEGAN] < latest and process.is_alive()):
                continue
            process.kill()
            row[BEGAN] = 0
            if job != SETTING_UP:
                self._overdue.add(job)
                continue
            self._hung_setups[number] += 1
            if self._hung_setups[number] > self._retries:
                raise TimedOut(
                    f"DataLoader timed out after {self._timeout:g} seconds in worker_init_fn"
                )

    def _describe(self, number: int) -> str:
        return "a batch"

    def _finish(self, number: int, is_failure: bool, message: _Incoming | BaseException) -> None:
        task = self._jobs.pop(number, (None,))[0]
        is_overdue = number in self._overdue
        self._overdue.discard(number)
        if task is None or task.job != number or isinstance(message, CancelledError):
            return
        if isinstance(message, WorkerDied) and self.on_loss is not None:
            row = self.activity.row_with(number)
            timeout = self._timeout if is_overdue else None
            self.on_loss(task, Loss(NO_PLACE if row is None else row[PLACE], message, timeout))
        elif isinstance(message, BaseException):
            task.outcome = None, Remarks(error=message)
        else:
            task.outcome = self._decode(task, message)

    def _decode(self, task: Task, message: Any) -> Any:
        try:
            if type(message) is bytes:
                return loads(message)
            _, blocks, files, _ = message
            task.arena_bytes = sum(map(len, blocks))
            task.file_bytes = sum(os.fstat(it.fileno()).st_size for it in files) if files else 0
            return decode(message)
        except Exception as error:
            error.add_note(f"This was raised while unpickling batch {task.batch}.")
            return None, Remarks(error=error)

    def check_room(self, task: Task, later: int, why: str) -> None:
        """For a batch that came around the arena: raises unless `later` bytes were in its way."""
        figures = stats()
        own = sum(it.bytes for it in figures.processes if it.pid == self.pid)
        if own - later + task.file_bytes > figures.bytes_limit:
            raise SharedMemoryError(why)

    def close(self, at_once: bool = False) -> None:
        """Ends the workers. Unless it is `at_once`, they may first finish what they have begun."""
        if self.is_closed or self.pid != os.getpid():
            return
        self.is_closed, self.activity.wanted[0] = True, ANY_JOB
        try:
            if not at_once:
                self._drain()
        finally:
            while self._drivers:
                self._drivers.pop().clean_up()
            self._jobs.clear()
            self._processes.clear()

    def _drain(self) -> None:
        for task, _ in list(self._jobs.values()):
            self.cancel(task)
        for driver in self._drivers:
            driver.engine.drain()
            driver.take_event(0)
        deadline = time.monotonic() + _GRACE
        for driver in self._drivers:
            while time.monotonic() < deadline and driver.take_event(deadline):
                pass


def _allow_descriptors(count: int) -> None:
    """Raises the soft limit if need be: the usual 1,024 would not do for a stream's 64 workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 4 * count > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 4 * count, hard), hard))
