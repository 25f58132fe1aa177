"""A template's own side, and the first steps of each worker. template.py has the protocol."""

from __future__ import annotations

import contextlib
import gc
import operator
import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Iterable
from multiprocessing import connection

from .._native import Assigned

EXIT_CODE = struct.Struct("i")


class Server:
    """Run the server with all signals blocked, so that no handler of the program's is called."""

    def __init__(self, requests: socket.socket, blocked: Iterable[int]) -> None:
        """`blocked` is the signal mask that workers get."""
        self._requests, self._blocked = requests, blocked
        self._on_child = signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL
        self._collects = gc.isenabled()
        #: The link of each worker that this template has forked, by its id.
        self._links: dict[int, socket.socket] = {}

    def run(self) -> socket.socket:
        """Never returns in a template. In each new worker, it returns that worker's link."""
        try:
            gc.disable()  # Finalisers are the program's code.
            signal.signal(signal.SIGCHLD, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            self._hear_of_exits()
            _reseed()  # torch's first call takes milliseconds, which each worker would spend again.
            self._fork_twin()
            with contextlib.suppress(ConnectionError):
                while self._next_request():
                    if (link := self._fork_worker()) is not None:
                        return link
            # The caller waits for the first template, so it is the last to end.
            if self._twin and not os.waitpid(self._twin, os.WNOHANG)[0]:
                os.kill(self._twin, signal.SIGCONT)
                os.waitpid(self._twin, 0)
        except BaseException:
            os._exit(1)
        os._exit(0)

    def _hear_of_exits(self) -> None:
        self._exits = socket.socketpair()
        self._exits[1].setblocking(False)
        signal.set_wakeup_fd(self._exits[1].fileno(), warn_on_full_buffer=False)

    def _fork_twin(self) -> None:
        ends = socket_pair()
        self._twin = fork()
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

    def _next_request(self) -> bytes:
        """Meanwhile it reports exits and replaces the twin. Empty means that the caller is gone."""
        while True:
            ready = connection.wait([self._requests, self._exits[0], self._twin_line])
            if self._exits[0] in ready:
                self._exits[0].recv(4096)
                self._report_exits()
            # A twin that has ended with the caller needs no successor.
            if self._twin_line in ready and self._peek() != b"":
                self._twin_line.close()
                self._fork_twin()
            # There may be no request, or the twin may have taken it.
            with contextlib.suppress(BlockingIOError):
                return self._requests.recv(1, socket.MSG_DONTWAIT)

    def _peek(self) -> bytes | None:
        with contextlib.suppress(BlockingIOError):
            return self._requests.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        return None

    def _report_exits(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (link := self._links.pop(ended[0], None)) is not None:
                    with link, contextlib.suppress(ConnectionError):
                        link.send(EXIT_CODE.pack(os.waitstatus_to_exitcode(ended[1])))

    def _fork_worker(self) -> socket.socket | None:
        try:
            callers_end, link = socket_pair()
            pid = fork()
        except OSError as error:
            self._requests.send(pickle.dumps(error))
            return None
        with callers_end:
            if not pid:
                self._become_worker()
                return link
            self._links[pid] = link
            socket.send_fds(self._requests, [pickle.dumps(pid)], [callers_end.fileno()])
            return None

    def _become_worker(self) -> None:
        self._forget_workers()
        self._requests.close()
        self._twin_line.close()
        _reseed()
        if self._collects:
            gc.enable()
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)


def _reseed() -> None:
    """A fork copies the global generators, and only `random` seeds itself again."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # The program may have set a default timeout.
    return ends


def fork(ids: list[int] | None = None) -> int:
    """The result is also added to `ids`, before a signal handler can raise and lose it."""
    ids = [] if ids is None else ids
    # From Python 3.15, only a fork that says so keeps using the program's resource tracker.
    intent = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_fork_intent", None)
    with contextlib.nullcontext() if intent is None else Assigned(intent, "preserve_fd", True):
        ids += map(operator.call, [os.fork])
    return ids[-1]
