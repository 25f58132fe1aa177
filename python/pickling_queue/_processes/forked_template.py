"""A template that is a fork of the caller, so that all workers begin from that one moment."""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import socket
from collections.abc import Callable
from multiprocessing import util
from typing import Any, NoReturn

from .._pickling.reducers import Reducers
from . import fork_arguments
from .process import Process
from .template import Template
from .template_server import Server, fork

#: What makes a worker the process that the caller has an object for.
_FIELDS = "_name", "_identity", "_parent_pid", "_parent_name"


class ForkedTemplate(Template):
    """Each worker is a `kind` of process that runs `target(*args, ...)`, and inherits those."""

    def __init__(
        self,
        kind: Callable[..., Process],
        target: Callable[..., object],
        args: tuple[Any, ...],
        reducers: Reducers,
    ) -> None:
        super().__init__()
        self._kind = kind
        rebuilt = (fork_arguments.pack(args, reducers) if reducers else None) or (lambda: args)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        server = Server(self._far_end, blocked)
        util._flush_std_streams()  # type: ignore[attr-defined]
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            with self._far_end:
                if not (pid := fork()):
                    self._serve(server, lambda *more_args: target(*rebuilt(), *more_args))
            self._has_started(pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def start(self, *more_args: object) -> Process:
        """Starts a worker. `more_args` must be small and picklable."""
        process: Any = self._kind()
        fields = {name: getattr(process, name) for name in _FIELDS}
        orders = pickle.dumps(fields | {"_args": more_args})
        process._Popen = lambda _: self.new_worker(orders)
        process.start()
        del process._Popen
        return process  # type: ignore[no-any-return]

    def _serve(self, server: Server, target: Callable[..., object]) -> NoReturn:
        """Each worker ends as one that `multiprocessing` has forked does."""
        code = 1
        try:
            atexit._clear()
            atexit.register(util._exit_function)  # type: ignore[attr-defined]
            code = self._work(server.run(), target)
        finally:
            os._exit(code)

    def _work(self, link: socket.socket, target: Callable[..., object]) -> int:
        if not (orders := link.recv(1 << 16)):
            return 1  # Nobody wanted this worker.
        process: Any = self._kind(target=target)
        vars(process).update(pickle.loads(orders))
        code: int = process._bootstrap(parent_sentinel=link.fileno())
        atexit._run_exitfuncs()
        return code
