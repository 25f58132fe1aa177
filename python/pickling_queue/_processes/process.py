"""Processes whose arguments travel as messages do."""

from __future__ import annotations

import signal
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar, SupportsIndex

from .._pickling.reducers import Reducers
from .._private import stdlib
from . import fork_arguments, spawn_arguments
from .spawn_arguments import Role

#: The exit code of a worker whose template was killed, and so could not report the real one.
UNKNOWN_EXIT = 256


class Process(BaseProcess):
    """What the three start methods have in common."""

    _reducers: ClassVar[Reducers] = Reducers()

    @staticmethod
    def _find_role(process: Process) -> Role | None:
        """Is asked in the parent, as the process is started."""
        return None

    @classmethod
    def _with(
        cls, reducers: Reducers, find_role: Callable[[Process], Role | None]
    ) -> type[Process]:
        """This class for one context. It stays a class, since users derive from `ctx.Process`."""
        members = {"_reducers": reducers, "_find_role": staticmethod(find_role)}
        return type(cls.__name__, (cls,), members | {"__module__": cls.__module__})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        kind = type(self)
        if "_reducers" not in vars(kind):
            return super().__reduce_ex__(protocol)
        return stdlib.reconstruct, (kind.__base__, object, None), vars(self)

    def start(self) -> None:
        vars(self)["_role"] = self._find_role(self)
        try:
            super().start()
        finally:
            del vars(self)["_role"]

    def _after_fork(self: Process | None = None) -> None:
        """Called in the child just before `run`, under every start method."""
        if self is None:
            # With our context as the default, `multiprocessing.Process` calls it on the class.
            vars(BaseProcess)["_after_fork"]()
            return
        rebuild: Callable[[], dict[str, Any]] | None = vars(self).pop("_rebuild", None)
        super()._after_fork()  # type: ignore[misc]
        if rebuild is not None:
            vars(self).update(rebuild())
        if (role := vars(self).get("_role")) is not None:
            role.prepare(self)


class ForkProcess(Process, context.ForkProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        # With our context as the default, `multiprocessing.Process` is started here too.
        if getattr(process, "_reducers", None):
            vars(process)["_rebuild"] = fork_arguments.pack(dict(vars(process)), process._reducers)
        try:
            return context.ForkProcess._Popen(process)
        finally:
            vars(process).pop("_rebuild", None)


class SpawnProcess(Process, context.SpawnProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        return spawn_arguments.start(context.SpawnProcess._Popen, process)


class ForkServerProcess(Process, context.ForkServerProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        role: Role | None = vars(process).get("_role")
        launch = context.ForkServerProcess._Popen if role is None else role.launch_from_server
        return spawn_arguments.start(launch, process)


def how_it_ended(exitcode: int | None) -> str:
    if exitcode == UNKNOWN_EXIT:
        return "ended, and the process that could have said how was killed too"
    if exitcode is None or exitcode >= 0:
        return f"exited with status {exitcode}"
    names = {number.value: f" ({number.name})" for number in signal.Signals}
    hint = ", as happens when memory runs out" if exitcode == -signal.SIGKILL else ""
    return f"was killed by signal {-exitcode}{names.get(-exitcode, '')}{hint}"
