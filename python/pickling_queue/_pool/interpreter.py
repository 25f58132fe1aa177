"""A worker in a new interpreter that does not run the parent's script, which so needs no guard."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import weakref
from typing import Any

from .._native import Channel, Descriptor
from .._pickling.decoder import decode
from .._pickling.encoder import Encoder
from . import worker

_PROGRAM = """
import os, sys
sys.path[:] = sys.argv[1].split(os.pathsep)
from pickling_queue._pool.interpreter import main
main(*map(int, sys.argv[2:]))
"""


class Interpreter:
    """A worker's process, as the driver needs it."""

    def __init__(self, environment: dict[str, str], kit: worker.Kit) -> None:
        channel, parent = Channel(), multiprocessing.current_process()
        message = kit, parent._identity, bytes(parent.authkey), sys.argv
        encoder = kit.options.applied_to(Encoder(channel, kit.options.reducers))
        channel.put(encoder.encode(message, None), None)
        channel.close(send=True, receive=False)
        # Each pipe tells one of the two processes of the other's end.
        (self.sentinel, held_by_worker), (parents_end, held_here) = os.pipe(), os.pipe()
        for own in self.sentinel, held_here:
            weakref.finalize(self, os.close, own).atexit = False
        passed = [held_by_worker, parents_end, *channel.lend()]
        path = os.pathsep.join(os.path.abspath(it) for it in sys.path if isinstance(it, str))
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        try:
            self._popen = subprocess.Popen(
                [sys.executable, *flags, "-c", _PROGRAM, path, *map(str, passed)],
                pass_fds=passed,
                env=os.environ | environment,
            )
        finally:
            os.close(held_by_worker)
            os.close(parents_end)
        self.pid = self._popen.pid

    @property
    def exitcode(self) -> int | None:
        return self._popen.returncode

    def join(self) -> None:
        self._popen.wait()

    def terminate(self) -> None:
        self._popen.terminate()


class InNewInterpreters:
    """A launcher of such workers."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment

    def launch(self, kit: worker.Kit) -> Interpreter:
        return Interpreter(self._environment, kit)

    def repair(self) -> None:
        pass

    def close(self) -> None:
        pass


def main(held: int, parents_end: int, *queue: int) -> None:
    for fd in held, parents_end, *queue:
        os.set_inheritable(fd, False)
    channel = Channel.attach([Descriptor.adopt(fd) for fd in queue])
    channel.adopt_arena()
    channel.get(taken := list[Any](), 1, None)
    kit, identity, authkey, sys.argv = decode(taken.pop())
    process = multiprocessing.current_process()
    process._identity, process.authkey = (*identity, kit.seat + 1), authkey  # type: ignore[misc, unused-ignore]
    worker.serve(kit, parents_end)
