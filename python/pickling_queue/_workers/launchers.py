"""How a pool's workers are started, under each start method."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._pickling import main_module, worker_globals
from .._pickling.frozen import Frozen
from .._private import stdlib
from .._processes.forked_template import ForkedTemplate
from .._processes.process import ForkServerProcess, Process
from .._processes.template import TemplateLost
from . import threads, worker
from .worker import WorkerArgs


class Launcher:
    """Under spawn: each worker is a new interpreter, which gets the first one's arguments."""

    def __init__(self, kind: Callable[..., Process]) -> None:
        self._kind = kind
        self._initializer: Frozen | None = None
        #: Whether no worker can be started until `repair` is called.
        self.is_lost = False

    def launch(self, worker_args: WorkerArgs) -> Process:
        """The first call is made on the user's thread."""
        options = worker_args.options
        if options.initializer is not None and self._initializer is None:
            # The standard pools share a GPU's memory with their initializers, and joblib does not.
            encoding = dataclasses.replace(
                options.encoding(), shares_devices=not options.acts_as_joblib
            )
            named = worker_globals.given_to(*options.initializer) if options.sends_main else {}
            self._initializer = Frozen(
                (*options.initializer, named), worker_args.jobs._channel, encoding
            )
        options = dataclasses.replace(options, initializer=self._initializer)
        process = self._kind(
            target=_serve, args=(dataclasses.replace(worker_args, options=options),)
        )
        self._start(process, worker_args)
        return process

    def _start(self, process: Process, worker_args: WorkerArgs) -> None:
        stdlib.start_through(process, process._Popen)  # type: ignore[attr-defined]

    def expect(self, all_args: list[WorkerArgs]) -> None:
        """To serve several engines, a launcher must first see one worker's arguments from each."""

    def repair(self) -> None:
        """Is called on the user's thread before a job, since it would be unsafe on any other."""

    def close(self) -> None:
        self._initializer = None


class FromFreshTemplate(Launcher):
    """Under forkserver."""

    _starter: Any = None

    def _start(self, process: Process, worker_args: WorkerArgs) -> None:
        if self._starter is None:
            # Importing the standard forkserver takes a while, and most programs never need it.
            from .._processes.fresh_template import Starter, Surroundings

            preparation, options = self._preparation(), worker_args.options
            surroundings = Surroundings.now(options.thread_limits)
            self._starter = Starter(surroundings, preparation, options.acts_as_joblib)
        self._starter.start(process)

    def _preparation(self) -> dict[str, Any]:
        from .._processes.fresh_template import standard_preparation

        return standard_preparation()

    def close(self) -> None:
        super().close()
        self._starter = None


class WithoutMain(FromFreshTemplate):
    """For joblib: the workers do not run the caller's script, which so needs no guard."""

    def __init__(self) -> None:
        super().__init__(_WithNoStartMethod)

    def _preparation(self) -> dict[str, Any]:
        return {
            "authkey": multiprocessing.current_process().authkey,
            "sys_path": list(sys.path),
            "sys_argv": list(sys.argv),
            "dir": os.getcwd(),
        }


class _WithNoStartMethod(ForkServerProcess):
    _start_method = None  # type: ignore[assignment]


class FromForkedTemplate(Launcher):
    """Under fork."""

    def __init__(self, kind: Callable[..., Process]) -> None:
        super().__init__(kind)
        self._lock = threading.Lock()
        self._template: ForkedTemplate | None = None
        #: One from each engine, which the template inherits.
        self._all_args: list[WorkerArgs] = []

    def expect(self, all_args: list[WorkerArgs]) -> None:
        self._all_args = all_args

    def launch(self, worker_args: WorkerArgs) -> Process:
        with self._lock:
            if self._template is None:
                self._all_args = self._all_args or [worker_args]
                self._template = self._fork_template()
            engine = next(n for n, it in enumerate(self._all_args) if it.jobs is worker_args.jobs)
            try:
                return self._template.start(engine, worker_args.seat, worker_args.is_retry)
            except TemplateLost:
                self.is_lost = True
                raise

    def _fork_template(self) -> ForkedTemplate:
        options = self._all_args[0].options
        if limits := options.thread_limits | threads.end_openmp_team():
            threads.find_libraries()
        if not main_module.is_importable():
            main_module.before_fork()
        args, prepare = (self._all_args, limits), functools.partial(threads.tell_libraries, limits)
        return ForkedTemplate(self._kind, _serve_in_seat, args, options.reducers, prepare)

    def repair(self) -> None:
        with self._lock:
            if self.is_lost and (old := self._template) is not None:
                self._template, self.is_lost = self._fork_template(), False
                old.close()

    def close(self) -> None:
        with self._lock:
            template, self._template, self._all_args = self._template, None, []
        if template is not None:
            template.close()


#: By start method.
LAUNCHERS = {"fork": FromForkedTemplate, "forkserver": FromFreshTemplate, "spawn": Launcher}


def _serve_in_seat(
    all_args: list[WorkerArgs],
    thread_limits: dict[str, str],
    engine: int,
    seat: int,
    is_retry: bool,
) -> None:
    options = dataclasses.replace(all_args[engine].options, thread_limits=thread_limits)
    _serve(dataclasses.replace(all_args[engine], options=options, seat=seat, is_retry=is_retry))


def _serve(worker_args: WorkerArgs) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    worker.serve(worker_args, parent.sentinel)
