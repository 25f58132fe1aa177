"""What torch's DataLoader does differently in our context.

This file notices that a process is a loader's worker, without importing torch. `torch_hooks` does
the rest, and is imported only then.
"""

from typing import Any

from .._processes.process import BEFORE_RUN, Process
from .._processes.spawn_arguments import SNAPSHOT_FINDERS, Snapshots
from .._queues.queue import Queue


def _loader_arguments(process: Process) -> dict[str, Any] | None:
    """Its arguments by name, if it is the worker of a DataLoader that uses our queues."""
    code = getattr(vars(process).get("_target"), "__code__", None)
    if code is None or code.co_name != "_worker_loop" or code.co_argcount < len(process._args):
        return None
    arguments = dict(zip(code.co_varnames, process._args, strict=False))
    is_torch = {"dataset_kind", "worker_id", "num_workers"} <= arguments.keys()
    return arguments if is_torch and isinstance(arguments.get("data_queue"), Queue) else None


def _find_snapshots(process: Process) -> Snapshots | None:
    if (arguments := _loader_arguments(process)) is None:
        return None
    from . import torch_hooks

    return torch_hooks.snapshots_for(arguments)


def _prepare(process: Process) -> None:
    if (arguments := _loader_arguments(process)) is not None:
        from . import torch_hooks

        torch_hooks.prepare(arguments)
        process._args = tuple(arguments.values())


SNAPSHOT_FINDERS.append(_find_snapshots)
BEFORE_RUN.append(_prepare)
