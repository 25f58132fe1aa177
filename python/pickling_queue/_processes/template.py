"""Forking all of a pool's workers from one moment of the program, the moment when the pool began.

    caller --- requests ---> template <--- twin line ---> template
       ^                        | fork
       +-------- link ------- worker

A fork of the live program would inherit whatever locks, sockets and arrays it has just then, and
could freeze it. So the caller forks a *template* once. That has one thread, runs none of the
program's code, and forks a worker for each request.

- **There are two templates,** and either takes a request. When one is killed, the other forks a
  new twin.
- **A worker starts blank.** The template sends the caller its id and its *link*, a socket on which
  the caller then tells it who it is. So any worker answers any request, and a request that gets no
  answer can safely be made again.
- **The link is also the worker's sentinel.** The template writes the exit code there. If that
  template is dead, the link ends when the worker does.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing import connection, popen_fork, util
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from .._native import Assigned
from . import fork_arguments
from .context import Context
from .process import UNKNOWN_EXIT

_NUMBER = struct.Struct("i")
#: The seconds after which a template is taken to have been killed or stopped with its task.
_PATIENCE = 1.0
#: What makes a worker the process that the caller has an object for.
_FIELDS = "_name", "_identity", "_parent_pid", "_parent_name"


class TemplateLost(OSError):
    """Both templates were killed, before either could replace the other."""


class Template:
    """The caller's side. Each worker runs `target(*args, ...)`, and inherits those."""

    def __init__(self, context: Context, target: Callable[..., object], args: tuple[Any, ...]):
        self._context = context
        rebuild = fork_arguments.pack(args, context._reducers) if context._reducers else None
        self._requests, self._far_end = _socket_pair()
        self._thread = threading.get_ident()
        _open.add(self)
        server = _Server(self._far_end, context, target, rebuild or (lambda: args))
        util._flush_std_streams()  # type: ignore[attr-defined]
        # No handler of the program's may run in a template.
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            with self._far_end:
                if not (pid := _fork()):
                    server.run()
            #: Ends the templates. The exit code of a worker that still runs is lost.
            self.close = weakref.finalize(self, _end, self._requests, pid, os.getpid())
            self.close.atexit = False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, server.callers_mask)

    def process(self, *more_args: object) -> BaseProcess:
        """A process that is yet to be started. `more_args` must be small and picklable."""
        process: Any = self._context.Process(args=more_args)
        process._Popen = lambda process: _Popen(process, self)
        return process  # type: ignore[no-any-return]

    def _blank_worker(self) -> tuple[int, socket.socket]:
        patience = 0.0  # One may be left over from a request that was made twice.
        try:
            while not connection.wait([self._requests], patience):
                self._requests.send(b"?", socket.MSG_NOSIGNAL)
                patience = 2 * patience or _PATIENCE
            answer, fds, _, _ = socket.recv_fds(self._requests, 4096, 1)
        except ConnectionError:
            answer = b""
        if not answer:
            raise TemplateLost("the processes that workers are forked from were killed")
        if isinstance(pid := pickle.loads(answer), OSError):
            raise pid
        if not fds:
            raise OSError("there is no free descriptor for a new worker; raise `ulimit -n`")
        os.set_inheritable(fds[0], False)
        (link := socket.socket(fileno=fds[0])).setblocking(True)
        return pid, link


def _end(requests: socket.socket, template: int, caller: int) -> None:
    if os.getpid() != caller:
        return
    with requests, contextlib.suppress(OSError):
        requests.shutdown(socket.SHUT_RDWR)
    # The program may have reaped the first template itself, by waiting for any child.
    with contextlib.suppress(ChildProcessError):
        if not os.waitpid(template, os.WNOHANG)[0]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(template, signal.SIGCONT)
            os.waitpid(template, 0)


class _Popen(popen_fork.Popen):
    """What `multiprocessing` knows a worker by."""

    def __init__(self, process: Any, template: Template) -> None:
        self.pid, self._link = template._blank_worker()
        self.sentinel, self.returncode = self._link.fileno(), None
        self.finalizer = util.Finalize(self, self._link.close)
        fields = {name: getattr(process, name) for name in _FIELDS}
        # If the worker is dead already, its sentinel says so.
        with contextlib.suppress(ConnectionError):
            self._link.send(pickle.dumps((fields, process._args)), socket.MSG_NOSIGNAL)

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        return self.wait(0 if flag == os.WNOHANG else None)

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.returncode is None:
            left = deadline - time.monotonic()
            if connection.wait([self._link], min(max(left, 0), _PATIENCE)):
                self._read_exit_code()
            elif left <= _PATIENCE:
                break
            elif _has_ended(self.pid) and not connection.wait([self._link], _PATIENCE):
                # Its template is stopped, or is dead while the worker's children hold the link.
                self.returncode = UNKNOWN_EXIT
        return self.returncode

    def _read_exit_code(self) -> None:
        # A reset comes once, before the code, if the worker died with its orders unread.
        with contextlib.suppress(ConnectionResetError):
            # The code stays on the link, for any other thread that waits.
            code = self._link.recv(_NUMBER.size, socket.MSG_PEEK)
            self.returncode = _NUMBER.unpack(code)[0] if code else UNKNOWN_EXIT

    def _send_signal(self, number: int) -> None:
        # Once the template has reaped it, its id may be another's.
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class _Server:
    """A template's side, and the first steps of each worker."""

    def __init__(
        self,
        requests: socket.socket,
        context: Context,
        target: Callable[..., object],
        args: Callable[[], tuple[Any, ...]],
    ) -> None:
        self._requests, self._context, self._target, self._args = requests, context, target, args
        # What a worker gets back, so that it begins as a fork of the caller would.
        self.callers_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        self._on_child = signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL
        self._group, self._collects = os.getpgrp(), gc.isenabled()
        #: The link of each worker that this template has forked, by its id.
        self._links: dict[int, socket.socket] = {}

    def run(self) -> NoReturn:
        try:
            gc.disable()  # Finalisers are the program's code.
            os.setpgid(0, 0)
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            self._hear_of_exits()
            self._fork_twin()
            while self._serve():
                pass
            # The caller waits for the first template, so it is the last to end.
            if self._twin:
                os.waitpid(self._twin, 0)
        finally:
            os._exit(0)

    def _hear_of_exits(self) -> None:
        self._exits = socket.socketpair()
        self._exits[1].setblocking(False)
        signal.set_wakeup_fd(self._exits[1].fileno(), warn_on_full_buffer=False)

    def _fork_twin(self) -> None:
        ends = _socket_pair()
        self._twin = _fork()
        self._twin_line = ends[bool(self._twin)]
        ends[not self._twin].close()
        if not self._twin:
            self._forget_workers()
            self._hear_of_exits()

    def _forget_workers(self) -> None:
        signal.set_wakeup_fd(-1)
        for own in *self._exits, *self._links.values():
            own.close()
        self._links.clear()

    def _serve(self) -> bool:
        """Waits for something to do, and does it. Returns False once the caller is gone."""
        ready = connection.wait([self._requests, self._exits[0], self._twin_line])
        if self._exits[0] in ready:
            self._exits[0].recv(4096)
            self._report_exits()
        try:
            if not self._requests.recv(1, socket.MSG_DONTWAIT):
                return False
            self._fork_worker()
        except BlockingIOError:
            pass  # There was no request, or the twin has taken it.
        except ConnectionError:
            return False
        if self._twin_line in ready:
            self._twin_line.close()
            self._fork_twin()
        return True

    def _report_exits(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (link := self._links.pop(ended[0], None)) is not None:
                    with link, contextlib.suppress(ConnectionError):
                        link.send(_NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))

    def _fork_worker(self) -> None:
        try:
            self._new_link = callers_end, own_end = _socket_pair()
            (popen := popen_fork.Popen(self)).close()  # type: ignore[arg-type]
        except OSError as error:
            self._requests.send(pickle.dumps(error))
            return
        self._links[popen.pid] = own_end
        with callers_end:
            socket.send_fds(self._requests, [pickle.dumps(popen.pid)], [callers_end.fileno()])

    def _bootstrap(self, parent_sentinel: int) -> int:
        """The standard `Popen` calls this in a new worker, which exits with what it returns."""
        self._forget_workers()
        callers_end, link = self._new_link
        for templates in self._requests, self._twin_line, callers_end:
            templates.close()
        os.close(parent_sentinel)
        # The caller may have left that group, and been its last member.
        with contextlib.suppress(PermissionError):
            os.setpgid(0, self._group)
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.callers_mask)
        if not (orders := link.recv(1 << 16)):
            return 1  # Nobody wanted this worker.
        if self._collects:
            gc.enable()
        fields, more_args = pickle.loads(orders)
        process: Any = self._context.Process(target=lambda: self._target(*self._args(), *more_args))
        vars(process).update(fields)
        return process._bootstrap(parent_sentinel=link.fileno())  # type: ignore[no-any-return]


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # The program may have set a default timeout.
    return ends


def _fork() -> int:
    """From Python 3.15, only a fork that says so keeps using the program's resource tracker."""
    intent = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_fork_intent", None)
    if intent is None:
        return os.fork()
    with Assigned(intent, "preserve_fd", True):
        return os.fork()


def _has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return True


def _after_fork() -> None:
    """Each side learns of the other's end from the socket, so no other process may hold it."""
    for template in _open:
        template._requests.close()
        if template._thread != threading.get_ident():
            template._far_end.close()  # Another thread was about to fork that template.
    _open.clear()


_open: weakref.WeakSet[Template] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
