"""torch tensors. This module is imported only once one turns up."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from .._native import SHARED_FROM, Block, find_shared, gather, has_shared
from .._private import torch as torch_private
from .._private.torch import is_lazy
from .._torch import DTYPES, rebuild, rebuild_lazy, rebuild_shared, rebuild_storage, untyped, view
from . import REBUILDERS, MessageWriter

_NAMES = {kind: name for name, kind in DTYPES.items()}
_HAS_NAMES = getattr(Tensor, "has_names", None)
_READ_LAYOUT: list[Any] = [
    *map(operator.methodcaller, ["untyped_storage", "data_ptr", "stride", "is_contiguous"]),
    operator.attrgetter("shape", "dtype", "nbytes"),
]


def is_dense(tensor: Tensor) -> bool:
    """Whether it is nothing but elements at strides in this process's memory."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or (_HAS_NAMES and _HAS_NAMES(tensor)))
    )


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is of a subclass that may have no storage of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor that is no more than its elements."""
    return (
        type(tensor) is Tensor
        and is_dense(tensor)
        and not (tensor.__dict__ or tensor.requires_grad or is_lazy(tensor))
    )


def pinned_layout(tensor: Tensor) -> Iterator[Any]:
    """Its storage, address and strides, whether it is contiguous, and its shape, dtype and size.

    Another thread may give the tensor other memory, but not while this is unpacked, and the storage
    keeps what is at the address. A second tensor would too, but dropping one aborts the process if
    a daemon thread does it during the exit.
    """
    return map(operator.call, _READ_LAYOUT, itertools.repeat(tensor))


def _span(shape: Sequence[int], strides: Sequence[int], width: int) -> int:
    """The bytes from a tensor's first element to the end of its last. It must have some."""
    steps = zip(shape, strides, strict=True)
    return width * (1 + sum((length - 1) * stride for length, stride in steps))


def reduce_tensor(tensor: Tensor, writer: MessageWriter) -> Any:
    kind = type(tensor)
    if writer.options.shares_tensors and not is_wrapper(tensor) and is_dense(tensor):
        _move_to_shared_memory(tensor.untyped_storage())
    if kind is Tensor and not tensor.__dict__ and is_dense(tensor):
        return _reduce_dense(tensor, writer) or _reduce_torch_shared(tensor)
    if not (tensor.is_cpu or tensor.is_meta) and kind in (Tensor, torch.nn.Parameter):
        if _shares_devices(writer):
            return writer.placement.attach(lambda: reductions.reduce_tensor(tensor))  # type: ignore[no-untyped-call]
        if kind is Tensor and not tensor.__dict__ and tensor.layout is torch.strided:
            return _tensor_on, (tensor.device, tensor.detach().cpu(), tensor.requires_grad)

    # What torch would write, whose parts come back here. Only a view's whole storage is avoided.
    reduced = tensor.__reduce_ex__(5)  # type: ignore[no-untyped-call]
    if (
        reduced[0] is torch_private.rebuild_subclass
        and reduced[1][0] in torch_private.PLAIN_REBUILDS
    ):
        with torch_private.as_plain_tensors():
            dense = is_dense(tensor) and _reduce_dense(tensor, writer)
        if dense:
            _, kind, _, state = reduced[1]
            return reduced[0], (dense[0], kind, dense[1], state), *reduced[2:]
    elif reduced[0] in torch_private.PARAMETER_REBUILDS:
        writer.parameters[id(reduced[1][0])] = tensor
    return reduced


def _shares_devices(writer: MessageWriter) -> bool:
    return writer.placement.has_one_reader and writer.options.shares_devices


def _tensor_on(device: torch.device, copy: Tensor, requires_grad: bool) -> Tensor:
    return copy.to(device).requires_grad_(requires_grad)


def _storage_on(device: torch.device, copy: UntypedStorage) -> UntypedStorage:
    return UntypedStorage(copy.nbytes(), device=device).copy_(copy)  # type: ignore[no-untyped-call]


def _reduce_dense(tensor: Tensor, writer: MessageWriter) -> tuple[Any, tuple[Any, ...]] | None:
    storage, address, strides, is_contiguous, (shape, dtype, size) = pinned_layout(tensor)
    shape, width, offset = tuple(shape), dtype.itemsize, 0
    if size and (not address or (writer.placement.shares_memory and _is_torch_shared(storage))):
        return None
    span = _span(shape, strides, width) if size and not is_contiguous else size

    block = None
    if span >= SHARED_FROM:
        # A small part of a batch is copied, rather than keep all of it alive.
        block = writer.placement.take_loan(address, 2 * span)
    if block is None and size and writer.placement.shares_memory and has_shared():
        block = find_shared(address)

    if size and not (block is not None and block.is_shared):
        writer.extents.append((address, address + span, tensor))

    data: object
    if block is not None:
        offset, askew = divmod(address - block.address, width)
        if askew:
            raise ValueError(f"a shared {tensor.dtype} tensor must be aligned to {width} bytes")
        data = writer.placement.handle(block)
    elif not size:
        data = b""
    elif span <= size:
        # Transposed or expanded, but with no gaps, so it keeps its strides.
        data = writer.placement.copy(
            tensor, span, lambda it: gather(it, address, span), lambda: address
        )
    else:
        view, strides = (width, shape, strides), _row_major(shape)
        data = writer.placement.copy(
            tensor, size, lambda memory: gather(memory, address, span, view)
        )

    if tensor.requires_grad:
        torch.utils.hooks.warn_if_has_hooks(tensor)
    arguments = shape, _NAMES[dtype], data, offset, strides, tensor.requires_grad
    if is_lazy(tensor):
        return rebuild_lazy, (tensor.is_conj(), tensor.is_neg(), *arguments)
    return rebuild, arguments


def _reduce_torch_shared(tensor: Tensor) -> Any:
    if not tensor.data_ptr() or is_lazy(tensor):
        return NotImplemented
    layout = tensor.storage_offset(), tensor.stride(), tensor.requires_grad
    shape, dtype = tuple(tensor.shape), _NAMES[tensor.dtype]
    return rebuild_shared, (shape, dtype, tensor.untyped_storage(), *layout)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_torch_shared(storage: UntypedStorage) -> bool:
    """Whether it has had `share_memory_`."""
    return torch_private.is_shared(storage) and torch_private.has_shared_file(storage)


def reduce_storage(storage: UntypedStorage, writer: MessageWriter) -> Any:
    if writer.options.shares_tensors:
        _move_to_shared_memory(storage)
    is_cpu = storage.device.type == "cpu"
    if storage.device.type == "meta":
        return NotImplemented
    if not (is_cpu or _shares_devices(writer)):
        return _storage_on, (storage.device, storage.cpu())  # type: ignore[no-untyped-call]
    if not is_cpu or (writer.placement.shares_memory and _is_torch_shared(storage)):
        return writer.placement.attach(lambda: reductions.reduce_storage(storage))  # type: ignore[no-untyped-call]
    address, size = storage.data_ptr(), storage.nbytes()
    if not size:
        return UntypedStorage, ()
    block = find_shared(address) if writer.placement.shares_memory else None
    if block is not None:
        return rebuild_storage, (writer.placement.handle(block), address - block.address, size)
    data = writer.placement.copy(
        storage, size, lambda it: gather(it, address, size), storage.data_ptr
    )
    return rebuild_storage, (data, 0, size)


def _move_to_shared_memory(storage: Any) -> None:
    """All of the storage's views go with it."""
    if storage.device.type != "cpu" or not storage.nbytes() or storage.is_shared():
        return
    if find_shared(storage.data_ptr()) is not None:
        return
    if not torch_private.swap_memory:
        storage.share_memory_()  # An older torch can move a storage only into memory of its own.
        return
    gather(block := Block.shared(storage.nbytes()), storage.data_ptr(), storage.nbytes())
    torch_private.swap_memory(storage, other := untyped(block))
    if not storage.resizable():
        # The storage may have been lent to NumPy, whose arrays still point at the old memory.
        storage._before_sharing = other


def empty(shape: int | Sequence[int], dtype: torch.dtype) -> Tensor:
    # torch checks and settles the shape, and a meta tensor takes no memory.
    model = torch.empty(shape, dtype=dtype, device="meta")
    tensor = view(Block.shared(model.nbytes), dtype, model.shape)
    return tensor.zero_() if dtype is torch.bool else tensor


def share(tensor: Tensor, copies: dict[tuple[int, int], Block]) -> Tensor:
    """Copies its whole storage, once for all the views that are shared with the same `copies`."""
    if not tensor.is_cpu:
        return tensor
    if not is_dense(tensor) or type(tensor) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"only a plain, dense tensor can be shared, and this is {_kind(tensor)}")
    storage = tensor.untyped_storage()
    key = address, size = storage.data_ptr(), storage.nbytes()
    if not size or find_shared(address) is not None:
        return tensor
    if key not in copies:
        copies[key] = Block.shared(size)
        gather(copies[key], address, size)
    layout = copies[key], tensor.storage_offset(), tensor.stride(), tensor.requires_grad
    shared = rebuild_lazy(
        tensor.is_conj(), tensor.is_neg(), tensor.shape, _NAMES[tensor.dtype], *layout
    )
    return shared if type(tensor) is Tensor else torch.nn.Parameter(shared, tensor.requires_grad)


def _kind(tensor: Tensor) -> str:
    if type(tensor) is not Tensor:
        return f"a {type(tensor).__name__}"
    return (
        "nested"
        if tensor.is_nested
        else str(tensor.dtype if tensor.is_quantized else tensor.layout)
    )


REBUILDERS.add(rebuild)
