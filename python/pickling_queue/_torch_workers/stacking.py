"""Making torch's collate functions stack a worker's batch where the loop will read it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate

from .._adapters.torch import is_dense, is_wrapper, untyped, view
from .._errors import SharedMemoryError
from .._native import SHARED_FROM, Block
from . import warn_of_change


def warn_if_unknown() -> None:
    """For the loop's process, where a warning is seen once and not from each worker."""
    if not _is_known():
        warn_of_change(
            "torch's default_collate", "batches may be stacked in torch's own shared memory"
        )


def hook() -> None:
    """For a worker."""
    if _is_known():
        functions = collate.default_collate_fn_map
        if functions.get(torch.Tensor) is collate.collate_tensor_fn:
            functions[torch.Tensor] = _stack
        _hook_new_shared()


def default_collate_into(allocate: Callable[[int], Any], samples: Any) -> Any:
    """Like `default_collate`, but `allocate` is asked for a tensor's bytes before the arena is."""
    if not _is_known() or collate.default_collate_fn_map.get(torch.Tensor) is not _stack:
        return torch.utils.data.default_collate(samples)
    stack = functools.partial(_stack, allocate=allocate)
    functions = collate.default_collate_fn_map | {torch.Tensor: stack}
    return collate.collate(samples, collate_fn_map=functions)


def _is_known() -> bool:
    has_functions = vars(collate).keys() >= {"default_collate_fn_map", "collate_tensor_fn"}
    return has_functions and hasattr(torch.UntypedStorage, "_new_shared")


def _loan(size: int) -> Block | None:
    """Memory that is handed to the loop without a copy, if that pays and there is room now."""
    try:
        return Block.loan(size) if size >= SHARED_FROM else None
    except SharedMemoryError:
        return None


def _stack(
    batch: Sequence[torch.Tensor],
    *,
    collate_fn_map: Any = None,
    allocate: Callable[[int], Any] | None = None,
) -> Any:
    """The call that torch's own function makes, but into the arena instead of a new file."""
    first = batch[0]
    if is_wrapper(first) or first.requires_grad or not is_dense(first):
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    shape, dtype = (len(batch), *first.shape), first.dtype
    size = math.prod(shape) * dtype.itemsize
    if memory := (allocate and allocate(size)) or _loan(size):
        out = view(memory, dtype, shape)
    else:
        out = torch.empty(shape, dtype=dtype, device="cpu")
    return torch.stack(batch, 0, out=out)  # type: ignore[arg-type]


def _hook_new_shared() -> None:
    """This is how torch's collate function gets its memory, and how many copies of that do."""
    kind: Any = torch.UntypedStorage
    stock = kind._new_shared

    def new_shared(size: int, *, device: Any = "cpu") -> Any:
        if torch.device(device).type != "cpu":
            return stock(size, device=device)
        block = _loan(size)
        # A new file is all zeros, and a function that pads may count on that.
        storage: Any = kind(size) if block is None else untyped(block)
        return storage.fill_(0)

    kind._new_shared = staticmethod(new_shared)
