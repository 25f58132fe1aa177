"""What a worker of torch's DataLoader does differently in our context.

`pq.DataLoader`'s workers collate and send their batches in the same way. This file notices that a
process is a loader's worker, without importing torch. The others are imported only then.
"""

import warnings
from typing import Any

from .._processes.process import Process
from .._processes.spawn_arguments import Role
from .._queues.queue import Queue

_LOOPS = "torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker"
_NEEDED = {"dataset_kind", "index_queue", "data_queue", "done_event", "worker_id", "num_workers"}
_warned: set[str] = set()


def warn_of_change(what: str, consequence: str) -> None:
    """Says once that a private part of a library is not as we know it."""
    if what not in _warned:
        _warned.add(what)
        text = f"pickling-queue does not know this release of {what}, so {consequence}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)


def _loader_arguments(process: Process) -> dict[str, Any] | None:
    """Its arguments by name, if it is the worker of a DataLoader that uses our queues."""
    code = getattr(vars(process).get("_target"), "__code__", None)
    if code is None or code.co_name != "_worker_loop" or code.co_argcount < len(process._args):
        return None
    arguments = dict(zip(code.co_varnames, process._args, strict=False))
    is_known = arguments.keys() >= _NEEDED and isinstance(arguments["data_queue"], Queue)
    return arguments if is_known else None


def find_role(process: Process) -> Role | None:
    if (arguments := _loader_arguments(process)) is not None:
        from .role import LoaderWorker

        return LoaderWorker(arguments)
    if getattr(vars(process).get("_target"), "__module__", None) in _LOOPS:
        warn_of_change(
            "torch's DataLoader workers", "each batch is copied once more than it need be"
        )
    return None
