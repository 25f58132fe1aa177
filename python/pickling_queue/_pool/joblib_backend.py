"""joblib's tasks on an `Executor`. This module imports joblib."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pickle import PicklingError
from typing import Any, TypeAlias

import joblib
from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    LokyBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from .._adapters.placement import Fill, Locate
from .._pickling.encoder import Encoder
from .._pickling.snapshot import Copy, InSnapshot
from .._signals import is_interrupt
from .._workers import worker
from .._workers.dispatcher import Dispatcher
from .._workers.driver import JobLimits
from .._workers.launchers import Launcher, WithoutMain
from .executor import Executor
from .future import Future

#: How long workers wait for the next call, as by joblib's default backend.
_IDLE_SECONDS = 300

#: By an array's `id`: the array, and its copy for as long as some task has that.
_Trusted: TypeAlias = "dict[int, tuple[weakref.ref[Any], weakref.ref[Copy]]]"


class _InTask(InSnapshot):
    def __init__(self, dispatcher: Dispatcher, trusted: _Trusted, max_nbytes: int | None) -> None:
        super().__init__(dispatcher.channel, dispatcher.is_backed_up(), dispatcher.copies)
        #: What the tasks of this call of `Parallel` have taken so far.
        self.trusted = trusted
        #: joblib's default backend takes a larger array not to change during a call, as this does.
        self.max_nbytes = max_nbytes

    def copy_of(self, source: object, size: int, fill: Fill, locate: Locate) -> Copy:
        if self.max_nbytes is None or size <= self.max_nbytes:
            return super().copy_of(source, size, fill, locate)
        known = self.trusted.get(id(source))
        if known is None or known[0]() is not source or (copy := known[1]()) is None:
            copy = super().copy_of(source, size, fill, locate)
            self.trusted[id(source)] = weakref.ref(source), weakref.ref(copy)
        return copy


def _run_batch(nested_backend: Any, nested_jobs: int | None, tasks: list[Any]) -> list[Any]:
    results = []
    with joblib.parallel_config(backend=nested_backend, n_jobs=nested_jobs):
        for function, arguments in tasks:
            args, kwargs = worker.opened(arguments)
            results.append(function(*args, **kwargs))
    return results


@dataclass
class _Setup:
    """What a worker takes over as it starts. If any of it changes, new workers start."""

    count: int
    environment: dict[str, str]
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    folder: str
    path: list[str]

    def is_same(self, other: _Setup) -> bool:
        try:
            return self == other
        except (ValueError, RuntimeError):  # Arrays and tensors do not compare to a bool.
            return False


class _Workers(Executor):
    def __init__(self, setup: _Setup) -> None:
        super().__init__(setup.count, initializer=setup.initializer, initargs=setup.initargs)
        self._setup, options = setup, self._options
        options.sends_main = options.acts_as_joblib = True
        options.thread_limits = setup.environment
        #: Reloading a module gives it a new `__spec__`.
        self._specs: dict[str, object] = {}

    def _new_launcher(self) -> Launcher:
        return WithoutMain()

    def can_serve(self, setup: _Setup) -> bool:
        running = self._dispatcher
        if running is not None and (running.pid != os.getpid() or running.is_closed):
            return False
        return self._setup.is_same(setup) and not self.has_old_modules()

    def has_old_modules(self) -> bool:
        """Whether this process has loaded a module again since this was last asked."""
        specs = {name: _spec_of(module) for name, module in sys.modules.copy().items()}
        has_old = any(self._specs.get(name, spec) is not spec for name, spec in specs.items())
        self._specs.update(specs)
        return has_old


def _spec_of(module: object) -> object:
    """Runs none of the module's own code, which may load it lazily."""
    try:
        return object.__getattribute__(module, "__spec__")
    except AttributeError:
        return None


class _Keeper:
    """Keeps the last call's workers for the next. Any others shut down once no call has them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: _Workers | None = None
        self._timer: threading.Timer | None = None

    def workers_for(self, setup: _Setup) -> _Workers:
        with self._lock:
            self._set_timer(None)
            if self._workers is None or not self._workers.can_serve(setup):
                self._workers = _Workers(setup)
                self._workers.has_old_modules()
            return self._workers

    def let_go_after(self, seconds: float | None) -> None:
        with self._lock:
            self._set_timer(seconds)

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if seconds is None else threading.Timer(seconds, self._let_go)
        if self._timer is not None:
            self._timer.daemon = True
            self._timer.start()

    def _let_go(self) -> None:
        with self._lock:
            if self._timer is threading.current_thread():
                self._workers = None


_keeper = _Keeper()
os.register_at_fork(after_in_child=_keeper.__init__)  # type: ignore[misc]


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Takes from joblib's default how many jobs to use, how to batch them, and how to nest.

    All the calls under one `parallel_config` share it, and several may be under way at once.
    """

    supports_retrieve_callback = supports_inner_max_num_threads = True
    effective_n_jobs = LokyBackend.effective_n_jobs

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._executor: _Workers | None = None
        self._trusted: _Trusted = {}
        #: The jobs that are not done, each with the `Parallel` that it belongs to.
        self._futures: dict[Any, Any] = {}

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        count: int = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self._count, self._options = count, self.backend_kwargs | options
        self.parallel = parallel
        return count

    def start_call(self) -> None:
        self._setup = _Setup(
            count=self._count,
            environment=self._prepare_worker_env(self._count),
            initializer=self._options.get("initializer"),
            initargs=tuple(self._options.get("initargs", ())),
            folder=os.getcwd(),
            path=list(sys.path),
        )
        self._executor, self._trusted = _keeper.workers_for(self._setup), {}

    def stop_call(self) -> None:
        self._executor, self._trusted = None, {}
        _keeper.let_go_after(self._options.get("idle_worker_timeout", _IDLE_SECONDS))

    def submit(self, func: Any, callback: Any) -> Future[Any]:
        executor = self._executor or _keeper.workers_for(self._setup)
        future = executor._submit((func, (), None), JobLimits(), self._snapshot)
        self._futures[future] = callback.parallel
        future.add_done_callback(self._futures.pop)
        future.add_done_callback(callback)
        return future

    def _snapshot(self, dispatcher: Dispatcher, call: Any) -> Any:
        """Each task's arguments are pickled apart, so that no two tasks of a batch share one."""
        batch, placement = (
            call[0],
            _InTask(dispatcher, self._trusted, self._options.get("max_nbytes")),
        )
        encode = Encoder(dispatcher.job_encoding, lambda: placement).encode
        try:
            tasks = [(task[0], encode(task[1:])) for task in batch.items]
            return encode((_run_batch, (batch._backend, batch._n_jobs, tasks), None))
        except Exception as error:
            if is_interrupt(error):
                raise
            # The default backend raises this type, whatever the cause.
            raise PicklingError(f"could not pickle the task to send it: {error!r}") from error

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        futures = [it for it, parallel in self._futures.copy().items() if parallel._aborting]
        # Waiting jobs go first, or a worker that is spared would start one.
        for stop in Future.cancel, Future.kill:
            for future in futures:
                stop(future)

    def terminate(self) -> None:
        self.reset_batch_stats()
