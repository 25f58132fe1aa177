"""Processes whose arguments travel as messages do."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from multiprocessing import context
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar, SupportsIndex

from . import _inherit, _parcel
from ._queue import Queue
from ._reducers import Reducers


class Process(BaseProcess):
    """What the three start methods have in common."""

    _reducers: ClassVar[Reducers] = Reducers()
    _target: Any
    _args: tuple[Any, ...]

    @classmethod
    def _with(cls, reducers: Reducers) -> type[Process]:
        """This class for one context. It stays a class, since users derive from `ctx.Process`."""
        return type(cls.__name__, (cls,), {"_reducers": reducers, "__module__": cls.__module__})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        kind = type(self)
        if "_reducers" not in vars(kind):
            return super().__reduce_ex__(protocol)
        return copyreg._reconstructor, (kind.__base__, object, None), vars(self)  # type: ignore[attr-defined]

    def _after_fork(self) -> None:
        """Called in the child just before `run`, under every start method."""
        rebuild: Callable[[], dict[str, Any]] | None = vars(self).pop("_rebuild", None)
        super()._after_fork()  # type: ignore[misc]
        if rebuild is not None:
            vars(self).update(rebuild())
        if (arguments := self._loader_arguments()) is not None:
            from . import _loader

            _loader.prepare(arguments)
            self._args = tuple(arguments.values())

    def _loader_arguments(self) -> dict[str, Any] | None:
        """Its arguments by name, if this is the worker of a DataLoader that uses our queues."""
        code = getattr(vars(self).get("_target"), "__code__", None)
        if code is None or code.co_name != "_worker_loop" or code.co_argcount < len(self._args):
            return None
        arguments = dict(zip(code.co_varnames, self._args, strict=False))
        is_torch = {"dataset_kind", "worker_id", "num_workers"} <= arguments.keys()
        return arguments if is_torch and isinstance(arguments.get("data_queue"), Queue) else None


class ForkProcess(Process, context.ForkProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        if process._reducers:
            vars(process)["_rebuild"] = _inherit.pack(dict(vars(process)), process._reducers)
        try:
            return context.ForkProcess._Popen(process)
        finally:
            vars(process).pop("_rebuild", None)


class SpawnProcess(Process, context.SpawnProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        return _start(context.SpawnProcess._Popen, process)


class ForkServerProcess(Process, context.ForkServerProcess):
    @staticmethod
    def _Popen(process: Any) -> Any:
        return _start(context.ForkServerProcess._Popen, process)


def _start(launch: Callable[[Any], object], process: Process) -> object:
    popen = launch(_StandIn(process))
    _parcel.release(popen)
    return popen


class _StandIn:
    """What the standard launcher pickles. It arrives as the process."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def __reduce__(self) -> Any:
        process, snapshots = self._process, None
        if (arguments := process._loader_arguments()) is not None:
            from . import _loader

            snapshots = _loader.snapshots_for(arguments)
        return _parcel.reduce(process, process._reducers, snapshots)
