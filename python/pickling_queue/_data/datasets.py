"""Sending a dataset to the workers of one loader, under spawn and forkserver.

Its tensors are moved to shared memory where they are, as torch's own context does, so that all
processes see each other's writes. Of each large array, the workers read one copy between them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._adapters import Locate, Memory
from .._adapters.torch import is_dense, reduce_storage, reduce_tensor, untyped
from .._native import Block, Channel, find_shared, gather
from .._pickling.encoder import Call, Encoder
from .._pickling.frozen import COPY_ON_WRITE_FROM
from .._pickling.reducers import Reducers
from .._queues.queue import Queue

#: By the identity of their source, which is kept so that no other takes its place.
Snapshots = dict[int, tuple[object, Block]]

_snapshots: weakref.WeakKeyDictionary[Queue[Any], Snapshots] = weakref.WeakKeyDictionary()


class SharesTensors(Encoder):
    def adapt(self, adapter: Callable[..., Any], obj: Any) -> Any:
        if adapter is reduce_storage:
            _move_to_shared_memory(obj)
        elif adapter is reduce_tensor and _has_storage(obj):
            _move_to_shared_memory(obj.untyped_storage())
        return super().adapt(adapter, obj)


def _has_storage(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and is_dense(tensor)


def _move_to_shared_memory(storage: Any) -> None:
    """All its views go with it."""
    if storage.device.type != "cpu" or not storage.nbytes() or storage.is_shared():
        return
    if find_shared(storage.data_ptr()) is not None:
        return
    if not hasattr(storage, "_swap_data_ptr_"):
        storage.share_memory_()  # An older torch can move a storage only into memory of its own.
        return
    gather(block := Block.shared(storage.nbytes()), storage.data_ptr(), storage.nbytes())
    storage._swap_data_ptr_(other := untyped(block))
    if not storage.resizable():
        # It may have been lent to NumPy, whose arrays still point at the old memory.
        storage._before_sharing = other


def encoder_for(arguments: dict[str, Any], channel: Channel, reducers: Reducers) -> Encoder:
    """For a worker of torch's own loader."""
    snapshots = _snapshots.setdefault(arguments["data_queue"], {})
    if arguments["worker_id"] == arguments["num_workers"] - 1:
        del _snapshots[arguments["data_queue"]]
    return _DatasetEncoder(channel, reducers, snapshots)


class _DatasetEncoder(SharesTensors):
    """`snapshots` are those that have been made for the loader's earlier workers."""

    def __init__(self, channel: Channel, reducers: Reducers, snapshots: Snapshots) -> None:
        super().__init__(channel, reducers)
        self._allocate, self._snapshots = channel.allocate, snapshots

    def snapshot(
        self, source: object, size: int, fill: Callable[[Memory], None], locate: Locate = None
    ) -> object:
        if size < COPY_ON_WRITE_FROM:
            return super().snapshot(source, size, fill)
        if id(source) not in self._snapshots:
            fill(block := self._allocate(size, None))
            self._snapshots[id(source)] = source, block
        return Call(Block.private_view, self.handle(self._snapshots[id(source)][1]))
