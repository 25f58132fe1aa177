"""Keeping torch from moving a tensor out of memory that is shared on purpose.

`share_memory_()` and torch's reducers move a storage into a file of torch's own, which would part
it from those who have it through us. So such a storage counts as shared already, and travels on a
standard queue by a descriptor that stands for its block.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any

import torch
import torch.multiprocessing
from torch import UntypedStorage

from .._native import Block, Descriptor, Voucher, find_shared, has_shared
from .._private import stdlib
from .._private import torch as torch_private


def hook() -> None:
    _wrap("is_shared", lambda *_: True)
    _wrap("share_memory_", lambda storage, _: storage)
    for name in torch_private.MOVES_TO_FILE:
        _wrap(name, _refuse)
    table = stdlib.FORKING_TABLE
    table[UntypedStorage] = _unless_shared(table[UntypedStorage], _reduce)


def _wrap(name: str, instead: Callable[[Any, Block], Any]) -> None:
    setattr(UntypedStorage, name, _unless_shared(getattr(UntypedStorage, name), instead))


def _unless_shared(stock: Any, instead: Callable[[Any, Block], Any]) -> Any:
    @functools.wraps(stock)
    def method(storage: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = has_shared() and storage.device.type == "cpu"
        try:
            block = find_shared(storage.data_ptr()) if is_plain else None
        except RuntimeError:  # A wrapper's storage has no address.
            block = None
        return stock(storage, *args, **kwargs) if block is None else instead(storage, block)

    return method


def _refuse(*_: object) -> None:
    raise RuntimeError("a tensor from pq.share or pq.empty would no longer be shared; send a clone")


def _reduce(storage: Any, block: Block) -> Any:
    voucher = Voucher(block)
    place = voucher.add(block), storage.data_ptr() - block.address, storage.nbytes()
    if (popen := context.get_spawning_popen()) is not None:
        # Its descriptor must stay open until the process has it.
        vars(popen).setdefault("_handovers", []).append(voucher)
    return _redeem, (reduction.DupFd(voucher.fileno()), *place)


def _redeem(handle: Any, number: int, offset: int, size: int) -> UntypedStorage:
    block = Voucher.attach(Descriptor.adopt(handle.detach())).redeem(number)
    return torch.frombuffer(block, dtype=torch.uint8, count=size, offset=offset).untyped_storage()
