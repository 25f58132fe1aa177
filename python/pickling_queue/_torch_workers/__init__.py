"""What a worker of torch's DataLoader does differently in our context.

`pq.DataLoader`'s workers collate and send their batches in the same way. This file notices that a
process is a loader's worker, without importing torch. The others are imported only then.
"""

from typing import Any

from .._private import stdlib, warn_of_change
from .._processes.process import Process
from .._processes.spawn_arguments import Role
from .._queues.queue import Queue

_LOOPS = "torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker"
_NEEDED = {"dataset_kind", "index_queue", "data_queue", "done_event", "worker_id", "num_workers"}


def _loader_arguments(process: Process) -> dict[str, Any] | None:
    """Its arguments by name, if it is the worker of a DataLoader that uses our queues."""
    function, args, _ = stdlib.target_of(process)
    code = getattr(function, "__code__", None)
    if code is None or code.co_name != "_worker_loop" or code.co_argcount < len(args):
        return None
    arguments = dict(zip(code.co_varnames, args, strict=False))
    is_known = arguments.keys() >= _NEEDED and isinstance(arguments["data_queue"], Queue)
    return arguments if is_known else None


def find_role(process: Process) -> Role | None:
    if (arguments := _loader_arguments(process)) is not None:
        from .role import LoaderWorker

        return LoaderWorker(arguments)
    if getattr(stdlib.target_of(process).function, "__module__", None) in _LOOPS:
        warn_of_change(
            "torch's DataLoader workers", "each batch is copied once more than it need be"
        )
    return None
