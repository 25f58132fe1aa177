"""A template that is a fork of the caller, so that all workers begin from that one moment."""

from __future__ import annotations

import os
import pickle
import signal
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from .._pickling.reducers import Reducers
from .._private import stdlib
from . import fork_arguments
from .process import Process
from .template import Template
from .template_server import Server, fork


class ForkedTemplate(Template):
    """Each worker is a `kind` of process that runs `target(*args, ...)`, and inherits those."""

    def __init__(
        self,
        kind: Callable[..., Process],
        target: Callable[..., object],
        args: tuple[Any, ...],
        reducers: Reducers,
        prepare: Callable[[], None],
    ) -> None:
        """The template calls `prepare` before it forks any worker."""
        super().__init__()
        self._kind, self._prepare = kind, prepare
        rebuilt = (fork_arguments.pack(args, reducers) if reducers else None) or (lambda: args)
        try:
            self._fork(lambda *more_args: target(*rebuilt(), *more_args))
        except BaseException:
            self.close()  # Ctrl-C's traceback would keep it running.
            raise

    def _fork(self, target: Callable[..., object]) -> None:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        server = Server(self._far_end, blocked)
        stdlib.flush_streams()
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            with self._far_end:
                if not fork(self._started):
                    self._serve(server, target)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def start(self, *more_args: object) -> Process:
        """Starts a worker. `more_args` must be small and picklable."""
        process = self._kind()
        identity = {name: getattr(process, name) for name in stdlib.PROCESS_IDENTITY}
        orders = pickle.dumps((identity, more_args))
        stdlib.start_through(process, lambda _: self.new_worker(orders))
        return process

    def _serve(self, server: Server, target: Callable[..., object]) -> NoReturn:
        """Each worker ends as one that `multiprocessing` has forked does."""
        code = 1
        try:
            stdlib.keep_only_multiprocessings_exit_function()
            self._prepare()
            code = self._work(server.run(), target)
        finally:
            os._exit(code)

    def _work(self, link: socket.socket, target: Callable[..., object]) -> int:
        if not (orders := link.recv(1 << 16)):
            return 1  # Nobody wanted this worker.
        identity, args = pickle.loads(orders)
        vars(process := self._kind(target=target, args=args)).update(identity)
        code = stdlib.run_forked(process, link.fileno())
        stdlib.run_exit_functions()
        return code
