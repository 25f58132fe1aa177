"""How a pool's workers are started, under each start method."""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

from .._pickling import main_module, worker_globals
from .._pickling.frozen import Frozen
from .._processes.forked_template import ForkedTemplate
from .._processes.process import ForkServerProcess, Process
from .._processes.template import TemplateLost
from . import threads, worker
from .worker import Kit


class Launcher:
    """Under spawn: each worker is a new interpreter, which gets the first one's arguments."""

    def __init__(self, kind: Callable[..., Process]) -> None:
        self._kind = kind
        self._initializer: Frozen | None = None

    def launch(self, kit: Kit) -> Process:
        """The first call is made on the user's thread."""
        options = kit.options
        if options.initializer is not None and self._initializer is None:
            # The standard pools share a GPU's memory with their initializers, and joblib does not.
            encoding = dataclasses.replace(
                options.encoding(), shares_devices=not options.acts_as_joblib
            )
            named = worker_globals.given_to(*options.initializer) if options.sends_main else {}
            self._initializer = Frozen((*options.initializer, named), kit.jobs._channel, encoding)
        options = dataclasses.replace(options, initializer=self._initializer)
        process = self._kind(target=_serve, args=(dataclasses.replace(kit, options=options),))
        self._start(process, kit)
        return process

    def _start(self, process: Process, kit: Kit) -> None:
        process.start()

    def expect(self, kits: list[Kit]) -> None:
        """If it is to serve several engines, it must first be shown a kit from each."""

    def repair(self) -> None:
        """Is called on the user's thread before each job, for what is unsafe on any other."""

    def close(self) -> None:
        self._initializer = None


class FromFreshTemplate(Launcher):
    """Under forkserver."""

    _starter: Any = None

    def _start(self, process: Process, kit: Kit) -> None:
        if self._starter is None:
            # Importing the standard forkserver takes a while, and most programs never need it.
            from .._processes.fresh_template import Starter, Surroundings

            preparation, options = self._preparation(), kit.options
            surroundings = Surroundings.now(options.thread_limits)
            self._starter = Starter(surroundings, preparation, options.acts_as_joblib)
        self._starter.start(process)

    def _preparation(self) -> dict[str, Any]:
        steps = spawn.get_preparation_data("")
        if not main_module.is_importable():
            steps.pop("init_main_from_path", None)
        return steps | {"sys_argv": list(sys.argv)}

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
        self._is_lost = False
        #: One from each engine, which the template inherits.
        self._kits: list[Kit] = []

    def expect(self, kits: list[Kit]) -> None:
        self._kits = kits

    def launch(self, kit: Kit) -> Process:
        with self._lock:
            if self._template is None:
                self._kits = self._kits or [kit]
                self._template = self._fork_template()
            engine = next(n for n, it in enumerate(self._kits) if it.jobs is kit.jobs)
            try:
                return self._template.start(engine, kit.seat, kit.is_retry)
            except TemplateLost:
                self._is_lost = True
                raise

    def _fork_template(self) -> ForkedTemplate:
        options = self._kits[0].options
        if limits := options.thread_limits | threads.end_openmp_team():
            threads.find_libraries()
        if not main_module.is_importable():
            main_module.before_fork()
        return ForkedTemplate(self._kind, _serve_in_seat, (self._kits, limits), options.reducers)

    def repair(self) -> None:
        if not self._is_lost:
            return
        with self._lock:
            if self._is_lost and (old := self._template) is not None:
                self._template, self._is_lost = self._fork_template(), False
                old.close()

    def close(self) -> None:
        with self._lock:
            template, self._template, self._kits = self._template, None, []
        if template is not None:
            template.close()


#: By start method.
LAUNCHERS = {"fork": FromForkedTemplate, "forkserver": FromFreshTemplate, "spawn": Launcher}


def _serve_in_seat(
    kits: list[Kit], thread_limits: dict[str, str], engine: int, seat: int, is_retry: bool
) -> None:
    options = dataclasses.replace(kits[engine].options, thread_limits=thread_limits)
    _serve(dataclasses.replace(kits[engine], options=options, seat=seat, is_retry=is_retry))


def _serve(kit: Kit) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    worker.serve(kit, parent.sentinel)
