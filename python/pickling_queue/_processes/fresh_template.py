"""A template that is a new interpreter, with the slow libraries imported. Pools share it.

A worker's orders are what the standard forkserver would send it: how to prepare, and its process.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing import reduction, resource_tracker, spawn
from pathlib import Path
from typing import Any, NamedTuple

from .._native import MAX_DESCRIPTORS, Descriptor
from .._pickling import descriptors, main_module
from .._private import stdlib
from . import spawn_arguments
from .process import Process
from .template import Popen, Template, TemplateLost
from .template_server import Server

#: Importing these leaves no thread, lock or device that a fork would break.
_SAFE_TO_FORK = "numpy scipy torch torchvision PIL.Image joblib sklearn cloudpickle"
#: What the workers of both loaders need of ours. It is imported after torch.
_WITH_TORCH = "pickling_queue._torch_workers.role", "pickling_queue._loader.worker"
#: How many templates are kept for later pools.
_KEPT = 2
#: A worker's orders, by how it is to end: at once as a fork does, or as an interpreter does.
_EXIT_AT_ONCE, _EXIT_IN_FULL = b"fork", b"interpreter"

_PROGRAM = """
import os, sys
sys.path[:] = sys.argv[1].split(os.pathsep)
from pickling_queue._processes.fresh_template import main
main(int(sys.argv[2]), sys.argv[3:])
"""


class Surroundings(NamedTuple):
    """All that a template takes over as it starts. A kept one serves only if this is the same."""

    modules: tuple[str, ...]
    environment: dict[str, str]
    path: tuple[str, ...]
    group: int
    #: Who the caller is, the cores that it may use, and where its output goes.
    inherited: tuple[object, ...]

    @classmethod
    def now(cls, variables: dict[str, str]) -> Surroundings:
        """The caller's, with some more environment `variables`."""
        modules = [name for name in _SAFE_TO_FORK.split() if name in sys.modules]
        modules += _WITH_TORCH if "torch" in modules else ()
        modules += [name for name in stdlib.forkserver_preloads() if name != "__main__"]
        path = [os.path.abspath(it) for it in sys.path if isinstance(it, str)]
        status = Path("/proc/self/status").read_bytes()
        inherited: list[object] = re.findall(rb"(?m)^(?:Umask|Uid|Gid|Groups|Cpus_a).*", status)
        inherited += [os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(3)]
        environment = os.environ | variables
        return cls(tuple(modules), environment, tuple(path), os.getpgrp(), tuple(inherited))


class FreshTemplate(Template):
    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__()
        self.surroundings, fd = surroundings, self._far_end.fileno()
        flags = stdlib.interpreter_flags()
        arguments = os.pathsep.join(surroundings.path), str(fd)
        command = [
            spawn.get_executable(),
            *flags,
            "-c",
            _PROGRAM,
            *arguments,
            *surroundings.modules,
        ]
        # The template inherits the mask, so that Ctrl-C does not reach it even as it starts.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            with self._far_end:
                program = subprocess.Popen(command, pass_fds=[fd], env=surroundings.environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        try:
            # The imports take seconds, which a request would take for a sign of trouble.
            if not self._requests.recv(1):
                raise OSError("the process that workers are forked from ended as it started")
        except BaseException:
            program.kill()
            program.wait()
            raise
        self._started.append(program.pid)
        program.returncode = 0  # It is reaped by its id.


def standard_preparation() -> dict[str, Any]:
    """What a child of the standard forkserver would do first, such as running the script."""
    steps = spawn.get_preparation_data("")
    if not main_module.is_importable():
        steps.pop("init_main_from_path", None)
    return steps | {"sys_argv": list(sys.argv)}


class Starter:
    """Starts one pool's workers, from a template that it replaces if that is lost."""

    def __init__(
        self, surroundings: Surroundings, preparation: dict[str, Any], exits_in_full: bool
    ) -> None:
        """`preparation` is for `multiprocessing.spawn.prepare`."""
        self._template, self._preparation = _kept_or_new(surroundings), preparation
        self._orders = _EXIT_IN_FULL if exits_in_full else _EXIT_AT_ONCE

    def start(self, process: Process) -> None:
        stdlib.start_through(process, lambda it: spawn_arguments.start(self.launch, it))

    def launch(self, process: Any) -> Popen:
        with open(Descriptor.anonymous_file().detach(), "wb") as file:
            attached = [
                Descriptor.copy(it) for it in (file.fileno(), resource_tracker.getfd() or 0)
            ]
            # The attacher holds what is handed over until the worker has that.
            attacher = descriptors.Attacher(attached, has_room=True)
            with stdlib.spawning(attacher):
                reduction.dump(self._preparation | {"name": process.name}, file)
                reduction.dump(process, file)
            file.seek(0)
        fds = [it.fileno() for it in attached]
        try:
            return self._template.new_worker(self._orders, fds)
        except TemplateLost:
            self._template = _kept_or_new(self._template.surroundings, lost=self._template)
            return self._template.new_worker(self._orders, fds)


def _kept_or_new(surroundings: Surroundings, lost: FreshTemplate | None = None) -> FreshTemplate:
    with _lock:
        others = [it for it in _kept if it is not lost]
        template = next((it for it in others if it.surroundings == surroundings), None)
        template = template or FreshTemplate(surroundings)
        _kept[:] = [template, *(it for it in others if it is not template)][:_KEPT]
        return template


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _kept.clear()


_lock = threading.Lock()
#: The one that was last asked for is first.
_kept: list[FreshTemplate] = []
os.register_at_fork(after_in_child=_after_fork)
atexit.register(_kept.clear)


def main(fd: int, modules: list[str]) -> None:
    """The template's program."""
    os.set_inheritable(fd, False)
    (requests := socket.socket(fileno=fd)).setblocking(True)
    for name in modules:
        # A worker that needs it imports it again, and reports the error.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()  # Collecting would write to, and so copy, each page in each worker.
    requests.send(b".")
    _work(Server(requests, blocked=()).run())


def _work(link: socket.socket) -> None:
    orders, fds, _, _ = socket.recv_fds(link, 64, MAX_DESCRIPTORS)
    if not orders:
        os._exit(1)  # Nobody wanted this worker.
    for fd in fds:
        os.set_inheritable(fd, False)
    attached = list(map(Descriptor.adopt, fds))
    stdlib.use_resource_tracker(attached[1].detach())
    with descriptors.reading(attached):
        code = stdlib.run_spawned(attached[0].detach(), link.fileno())
    if orders == _EXIT_IN_FULL:
        link.detach()  # It tells the caller of the end, so it must stay open until then.
        sys.exit(code)
    stdlib.run_exit_functions()
    os._exit(code)
