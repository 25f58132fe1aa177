"""Sending a dataset to the workers of one loader, under spawn and forkserver.

The workers read one copy of each large array between them. Tensors that are views of one storage,
such as overlapping windows on a series, get one copy of the part of it that they cover.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._adapters import Locate, Memory
from .._adapters.torch import is_plain, reduce_tensor, span_of
from .._native import Block, Channel, find_shared
from .._pickling import handover
from .._pickling.encoder import Call
from .._pickling.frozen import COPY_ON_WRITE_FROM
from .._pickling.reducers import Reducers
from .._processes.spawn_arguments import ENCODER_MAKERS
from .._queues.queue import Queue

# A part of a storage starts at a multiple of this, so that its views are aligned as they were.
_ALIGNMENT = 64


@dataclass
class Copies:
    """What has been made for a loader's earlier workers."""

    #: By the identity of their source, which is kept so that no other takes its place.
    snapshots: dict[int, tuple[object, Block]] = field(default_factory=dict)
    #: Parts of storages as tensors of bytes, by their address and their length.
    parts: dict[tuple[int, int], Tensor] = field(default_factory=dict)


_copies: weakref.WeakKeyDictionary[Queue[Any], Copies] = weakref.WeakKeyDictionary()


def encoder_for(arguments: dict[str, Any], channel: Channel, reducers: Reducers) -> DatasetEncoder:
    copies = _copies.setdefault(arguments["data_queue"], Copies())
    if arguments["worker_id"] == arguments["num_workers"] - 1:
        del _copies[arguments["data_queue"]]
    return DatasetEncoder(channel, reducers, copies)


#: The processes that are being started inside `sharing`.
_starting: dict[object, Copies] = {}


@contextlib.contextmanager
def sharing(process: object, copies: Copies) -> Iterator[None]:
    """If `process` is started inside this, its arguments are sent as a dataset is."""
    _starting[process] = copies
    try:
        yield
    finally:
        del _starting[process]


def _encoder_if_sharing(
    process: object, channel: Channel, reducers: Reducers
) -> DatasetEncoder | None:
    copies = _starting.get(process)
    return None if copies is None else DatasetEncoder(channel, reducers, copies)


ENCODER_MAKERS.append(_encoder_if_sharing)


class _View(NamedTuple):
    """A tensor, and the bytes of its storage that it spans."""

    start: int
    end: int
    position: int
    tensor: Tensor


class DatasetEncoder(handover.HandoverEncoder):
    def __init__(self, channel: Channel, reducers: Reducers, copies: Copies) -> None:
        super().__init__(channel, reducers)
        self._allocate, self._copies = channel.allocate, copies
        #: `None` once they are being sent.
        self._tensors: list[Tensor] | None = []

    def snapshot(
        self, source: object, size: int, fill: Callable[[Memory], None], locate: Locate = None
    ) -> object:
        if size < COPY_ON_WRITE_FROM:
            return super().snapshot(source, size, fill)
        snapshots = self._copies.snapshots
        if id(source) not in snapshots:
            fill(block := self._allocate(size, None))
            snapshots[id(source)] = source, block
        return Call(Block.private_view, self.handle(snapshots[id(source)][1]))

    def adapt(self, adapter: Callable[..., Any], obj: Any) -> Any:
        if self._tensors is None or adapter is not reduce_tensor or not _is_private(obj):
            return super().adapt(adapter, obj)
        self._tensors.append(obj)
        return handover.deferred, (len(self._tensors) - 1,)

    def deferred(self) -> list[object]:
        tensors, self._tensors = self._tensors or [], None
        forms: list[object] = list(tensors)
        by_storage = defaultdict[int, list[_View]](list)
        for position, tensor in enumerate(tensors):
            start = int(tensor.storage_offset()) * tensor.itemsize
            view = _View(start, start + span_of(tensor), position, tensor)
            by_storage[tensor.data_ptr() - start].append(view)
        for views in by_storage.values():
            for group in filter(lambda group: len(group) > 1, _close_together(views)):
                start = group[0].start // _ALIGNMENT * _ALIGNMENT
                part = self._part(group, start)
                for view in group:
                    tensor = view.tensor
                    layout = (view.start - start) // tensor.itemsize, tensor.shape, tensor.stride()
                    forms[view.position] = Call(_view_of, part, tensor.dtype, *layout)
        return forms

    def _part(self, group: list[_View], start: int) -> Tensor:
        """The same object for each worker, so that they share its snapshot."""
        last = max(group, key=lambda view: view.end)
        storage, size = last.tensor.untyped_storage(), last.end - start
        part = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, start, (size,), (1,))
        return self._copies.parts.setdefault((storage.data_ptr() + start, size), part)


def _is_private(tensor: Tensor) -> bool:
    """Whether it is no more than some elements, and those are not shared on purpose."""
    return (
        is_plain(tensor)
        and bool(tensor.numel() and tensor.data_ptr())
        and not (tensor.untyped_storage().is_shared() or find_shared(tensor.data_ptr()))
    )


def _close_together(views: list[_View]) -> Iterator[list[_View]]:
    """Groups in which each view overlaps those before it, or lies within its own length of them."""
    group, end = list[_View](), 0
    for view in sorted(views, key=lambda view: view.start):
        if group and view.start - end > view.end - view.start:
            yield group
            group = []
        group.append(view)
        end = max(end, view.end)
    yield group


def _view_of(part: Tensor, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(part.untyped_storage(), *layout)
