"""What pickles call to rebuild torch's tensors. Rust and saved files have these names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._native import Block
from .._private import torch as torch_private
from . import native, sharing

DTYPES = {str(kind)[6:]: kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}


def rebuild(
    shape: Sequence[int],
    dtype: str,
    data: Block | bytearray,
    offset: int,
    strides: Sequence[int],
    requires_grad: bool,
) -> Tensor:
    """Rust reads this call as a tensor, so its name and arguments are fixed."""
    tensor = view(
        data if type(data) is bytearray else _own(data), DTYPES[dtype], shape, strides, offset
    )
    return tensor.requires_grad_() if requires_grad else tensor


def rebuild_shared(
    shape: Sequence[int],
    dtype: str,
    storage: UntypedStorage,
    offset: int,
    strides: Sequence[int],
    requires_grad: bool,
) -> Tensor:
    """Like `rebuild`, on a storage in torch's own shared memory. Rust reads this call too."""
    tensor = torch.empty(0, dtype=DTYPES[dtype], device="cpu")
    return tensor.set_(storage, offset, shape, strides).requires_grad_(requires_grad)


def _own(data: Block | bytearray | bytes) -> Block | bytearray:
    """Rust may send on what it has loaded from a file, and still hold it."""
    return data.writable() if isinstance(data, Block) else bytearray(data)


def storage(dtype: str, data: Block | bytearray | bytes) -> torch.TypedStorage:
    """Rust reads and writes this call as a storage, so its name and arguments are fixed."""
    return typed(untyped(_own(data)), dtype)


def untyped(data: Block | bytearray) -> UntypedStorage:
    return (
        rebuild_storage(data, 0, len(data))
        if len(data)
        else torch.empty(0, device="cpu").untyped_storage()
    )


def typed(storage: UntypedStorage, dtype: str) -> torch.TypedStorage:
    return torch_private.typed_storage(storage, DTYPES[dtype])


def rebuild_lazy(is_conj: bool, is_neg: bool, *arguments: Any) -> Tensor:
    tensor = rebuild(*arguments)
    torch_private.set_conj(tensor, is_conj)
    torch_private.set_neg(tensor, is_neg)
    return tensor


def view(
    data: Block | bytearray,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    offset: int = 0,
) -> Tensor:
    """A tensor on `data` that is no other tensor's view."""
    count = len(data) // dtype.itemsize
    if count:
        flat = torch.frombuffer(data, dtype=dtype, count=count)
        if strides == (1,) and shape == (count,) and not offset:
            return flat
    else:
        flat = torch.empty(0, dtype=dtype, device="cpu")
    return flat.resize_(shape) if strides is None else flat.as_strided_(shape, strides, offset)


def rebuild_storage(data: Block | bytearray, offset: int, size: int) -> UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


sharing.hook()
native.introduce(rebuild)
