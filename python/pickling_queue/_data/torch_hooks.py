"""What a DataLoader's worker does differently in our context. It needs torch to be loaded."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import collate

from .._adapters.torch import is_dense, view
from .._native import SHARED_FROM, Block
from .._processes.context import NAME
from .._processes.spawn_arguments import Snapshots
from .._queues.queue import Queue

_snapshots: weakref.WeakKeyDictionary[Queue[Any], Snapshots] = weakref.WeakKeyDictionary()


def snapshots_for(arguments: dict[str, Any]) -> Snapshots:
    """The dataset's arrays, as copied for the other workers of the same loader."""
    results = arguments["data_queue"]
    if arguments["worker_id"] == arguments["num_workers"] - 1:
        return _snapshots.pop(results, {})
    return _snapshots.setdefault(results, {})


def prepare(arguments: dict[str, Any]) -> None:
    """Readies this process to be a worker, and changes the `arguments` of its loop."""
    arguments["data_queue"] = _Results(arguments["data_queue"], arguments["worker_id"])
    table = collate.default_collate_fn_map
    if table.get(torch.Tensor) is collate.collate_tensor_fn:
        table[torch.Tensor] = _stack


def _stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    """The call that torch's own function makes, but into the arena instead of a new file."""
    first = batch[0]
    is_wrapper = type(first).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or first.requires_grad or not is_dense(first):
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    shape, dtype = (len(batch), *first.shape), first.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < SHARED_FROM:
        out = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        out = view(Block.loan(size), dtype, shape)
    return torch.stack(batch, 0, out=out)  # type: ignore[arg-type]


class _Results:
    """The worker's queue of batches. It hands on what `_stack` made without a copy."""

    def __init__(self, queue: Queue[Any], worker: int) -> None:
        queue._lends = True
        queue._spare.clear()
        self._queue, self._worker = queue, worker

    def put(self, result: tuple[object, object]) -> None:
        try:
            self._queue.put(result)
        except Exception:
            # The loop raises it in its turn, like an error from the dataset.
            where = f"in DataLoader worker process {self._worker}, as it sent a batch"
            self._queue.put((result[0], ExceptionWrapper(where=where)))  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


def install(choose: Callable[[Any], Any]) -> None:
    """Makes each loader start its workers in the context that `choose` gives for its own."""
    iterator: Any = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    start = getattr(iterator.__init__, "_uninstalled", iterator.__init__)

    # The loader keeps its own setting, since frameworks copy loaders attribute by attribute.
    @functools.wraps(start)
    def start_in_context(self: object, loader: Any, *args: object, **kwargs: object) -> None:
        own = loader.multiprocessing_context
        loader.multiprocessing_context = choose(own)
        try:
            start(self, loader, *args, **kwargs)
        finally:
            loader.multiprocessing_context = own

    vars(start_in_context)["_uninstalled"] = start
    iterator.__init__ = start_in_context
    # A loader takes only the names in this list, which before Python 3.14 is a fixed one.
    if NAME not in (methods := torch.multiprocessing.get_all_start_methods()):
        vars(torch.multiprocessing)["get_all_start_methods"] = lambda: [*methods, NAME]
