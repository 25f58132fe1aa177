"""Making torch's collate functions stack a worker's batch where the loop will read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._adapters.torch import is_dense, is_wrapper
from .._errors import SharedMemoryError
from .._native import SHARED_FROM, Block
from .._private import torch as torch_private
from .._private import warn_of_change
from .._private.torch import COLLATE_FUNCTIONS, IS_COLLATING_KNOWN, collate, collate_tensors
from .._torch import untyped, view

#: Fewer bytes are copied into the arena sooner than a tensor can be made there.
_IN_PLACE_FROM = 128 << 10


def warn_if_unknown() -> None:
    """For the loop's process, where a warning is seen once and not from each worker."""
    if not IS_COLLATING_KNOWN:
        warn_of_change(
            "torch's default_collate", "batches may be stacked in torch's own shared memory"
        )


def hook() -> None:
    """For a worker."""
    if IS_COLLATING_KNOWN:
        if COLLATE_FUNCTIONS.get(torch.Tensor) is collate_tensors:
            COLLATE_FUNCTIONS[torch.Tensor] = _stack
        torch_private.replace_new_shared(_new_shared)


def default_collate_into(allocate: Callable[[int], Any], samples: Any) -> Any:
    """Like `default_collate`, but `allocate` is asked for a tensor's bytes before the arena is."""
    if not IS_COLLATING_KNOWN or COLLATE_FUNCTIONS.get(torch.Tensor) is not _stack:
        return torch.utils.data.default_collate(samples)
    stack = functools.partial(_stack, allocate=allocate)
    functions = COLLATE_FUNCTIONS | {torch.Tensor: stack}
    return collate(samples, collate_fn_map=functions)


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
    is_wrapped = type(first) is not torch.Tensor and is_wrapper(first)
    if is_wrapped or first.requires_grad or not is_dense(first):
        return collate_tensors(batch, collate_fn_map=collate_fn_map)
    size, dtype = len(batch) * first.nbytes, first.dtype
    if size < _IN_PLACE_FROM and allocate is None:
        stacked = torch.stack(batch)  # type: ignore[arg-type]
        # Otherwise it is `out` that decides the result, as it does in torch's worker.
        if stacked.dtype is dtype and stacked.is_contiguous():
            return stacked
    shape = len(batch), *first.shape
    if memory := (allocate and allocate(size)) or _loan(size):
        out = view(memory, dtype, shape)
    else:
        out = torch.empty(shape, dtype=dtype, device="cpu")
    return torch.stack(batch, 0, out=out)  # type: ignore[arg-type]


def _new_shared(size: int, *, device: Any = "cpu") -> Any:
    if torch.device(device).type != "cpu":
        return torch_private.new_shared(size, device=device)
    block = _loan(size)
    # A new file is all zeros, and a function that pads may count on that.
    storage: Any = torch.UntypedStorage(size) if block is None else untyped(block)  # type: ignore[no-untyped-call]
    return storage.fill_(0)
