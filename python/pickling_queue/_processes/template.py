"""Forking all of a pool's workers from a process that is kept for that purpose.

    caller --- requests ---> template <--- twin line ---> template
       ^                        | fork
       +-------- link ------- worker

A fork of the live program would inherit whatever locks, sockets and arrays it has just then, and
could freeze it. So the caller starts a *template* once. That runs none of the program's code, and
forks a worker for each request. It is a fork of the caller (forked_template.py), or a new
interpreter (fresh_template.py). This file is the caller's side, and template_server.py the other.

- **There are two templates,** and either takes a request. When one is killed, the other forks a
  new twin.
- **A worker starts blank.** The template sends the caller its id and its *link*, a socket on which
  the caller then tells it who it is. So any worker answers any request, and a request that gets no
  answer can safely be made again.
- **The link is also the worker's sentinel.** The template writes the exit code there. If that
  template is dead, the link ends when the worker does.
- **A template stays in the program's process group.** From another, it would tie that group to its
  session, and the kernel would send a daemon `SIGHUP` when the last worker's exit cut the tie.
"""

from __future__ import annotations

import array
import contextlib
import os
import pickle
import signal
import socket
import struct
import threading
import time
import weakref
from collections.abc import Sequence
from multiprocessing import connection, popen_fork, util
from typing import Any

from .process import UNKNOWN_EXIT
from .procfs import status_of
from .template_server import EXIT_CODE, socket_pair

#: The seconds after which a template is taken to have been killed or stopped with its task.
_PATIENCE = 1.0
_DESCRIPTOR = struct.Struct("i")


class TemplateLost(OSError):
    """Both templates were killed, before either could replace the other."""

    def __init__(self) -> None:
        super().__init__("the processes that workers are forked from were killed")


class Template:
    """A subclass starts a process that serves `_far_end`, and adds its id to `_started`."""

    def __init__(self) -> None:
        self._requests, self._far_end = socket_pair()
        self._thread, self._lock = threading.get_ident(), threading.Lock()
        self._started: list[int] = []
        #: Ends the templates. The exit code of a worker that still runs is lost.
        self.close = weakref.finalize(self, _end, self._requests, self._started, os.getpid())
        self.close.atexit = False
        _open.add(self)

    def new_worker(self, orders: bytes, fds: Sequence[int] = ()) -> Popen:
        """Has a worker forked, and sends it `orders` with `fds`."""
        with self._lock:
            pid, link = self._blank_worker()
        # If the worker is dead already, its sentinel says so.
        with contextlib.suppress(ConnectionError):
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))]
            link.sendmsg([orders], rights, socket.MSG_NOSIGNAL)
        return Popen(pid, link, self)

    def _blank_worker(self) -> tuple[int, socket.socket]:
        answers: list[Any] = []
        try:
            with contextlib.suppress(ConnectionError):
                self._ask_for_worker()
                # A signal handler cannot come between taking the answer and noting it.
                room, flags = socket.CMSG_LEN(_DESCRIPTOR.size), socket.MSG_CMSG_CLOEXEC
                answers += map(self._requests.recvmsg, [4096], [room], [flags])
            if not answers or not answers[0][0]:
                raise TemplateLost
            return _worker_in(*answers[0][:2])
        except BaseException:
            # If its link is still open, that worker would wait for orders for good.
            if answers and answers[0][1]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pickle.loads(answers[0][0]), signal.SIGKILL)
            raise

    def _ask_for_worker(self) -> None:
        patience = 0.0  # One may be left over from a request that was made twice.
        while not connection.wait([self._requests], patience):
            self._requests.send(b"?", socket.MSG_NOSIGNAL)
            patience = 2 * patience or _PATIENCE


def _worker_in(answer: bytes, rights: list[tuple[int, int, bytes]]) -> tuple[int, socket.socket]:
    if isinstance(pid := pickle.loads(answer), OSError):
        raise pid
    if not rights:
        raise OSError("there is no free descriptor for a new worker; raise `ulimit -n`")
    (link := socket.socket(fileno=_DESCRIPTOR.unpack(rights[0][2])[0])).setblocking(True)
    return pid, link


def _end(requests: socket.socket, started: list[int], caller: int) -> None:
    if os.getpid() != caller:
        return
    with requests, contextlib.suppress(OSError):
        requests.shutdown(socket.SHUT_RDWR)
    # The program may have reaped the first template itself, by waiting for any child.
    with contextlib.suppress(ChildProcessError):
        for template in started:
            if not os.waitpid(template, os.WNOHANG)[0]:
                os.kill(template, signal.SIGCONT)
                os.waitpid(template, 0)


class Popen(popen_fork.Popen):
    """What `multiprocessing` knows a worker by."""

    def __init__(self, pid: int, link: socket.socket, template: Template) -> None:
        """It keeps the `template`, whose end a worker of torch's would take for the loop's."""
        self.pid, self._link, self._template = pid, link, template
        self.sentinel, self.returncode = link.fileno(), None
        self.finalizer = util.Finalize(self, link.close)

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
            code = self._link.recv(EXIT_CODE.size, socket.MSG_PEEK)
            self.returncode = EXIT_CODE.unpack(code)[0] if code else UNKNOWN_EXIT

    def _send_signal(self, number: int) -> None:
        # Once the template has reaped it, its id may be another's.
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _has_ended(pid: int) -> bool:
    try:
        return status_of(pid).is_zombie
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
