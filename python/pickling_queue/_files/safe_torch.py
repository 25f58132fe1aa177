"""What torch pickles besides dense tensors, for a file that is not trusted.

A tensor with strides of zero may have any number of elements. So each guard spends for the elements
that torch will go through, and not for the bytes that they lie in.
"""

from __future__ import annotations

import math
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._private import torch as torch_private
from .arrays import expect_shape
from .rules import Guard, Maker, Step, Unexpected, as_new, expect, expect_each


def find(name: str, maker: Maker) -> Guard | None:
    module, _, last = name.rpartition(".")
    if module == "torch" and isinstance(vars(torch).get(last), torch.dtype | torch.qscheme):
        return Guard(vars(torch)[last])
    if name in _CLASSES:
        call = partial(_CLASSES[name][1], maker)
        return Guard(_CLASSES[name][0], call, as_new(call))
    return Guard(call=partial(_FUNCTIONS[name], maker)) if name in _FUNCTIONS else None


def expect_tensor(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        raise Unexpected(tensor)
    return tensor


def with_attributes(maker: Maker, tensor: Tensor, state: Any) -> Tensor:
    """The attributes go into its dict, so that none can be `data`, `grad` or `__class__`."""
    if state is not None:
        vars(tensor).update(maker.allowance.dict_of(expect(state, dict).items()))
    return tensor


def _spend_on(maker: Maker, *tensors: Any) -> None:
    maker.allowance.spend(sum(8 * Tensor.numel(expect(it, Tensor)) for it in tensors))


def _size(maker: Maker, lengths: Any = ()) -> torch.Size:
    maker.allowance.spend_on_copy(expect(lengths, tuple, list))
    return torch.Size(expect_each(lengths, int))


def _device(maker: Maker, kind: Any, *index: Any) -> torch.device:
    return torch.device(expect(kind, str), *expect_each(index, int))


def _version(maker: Maker, text: Any) -> Any:
    maker.allowance.spend(len(expect(text, str)))
    return torch.torch_version.TorchVersion(text)


def _layout(maker: Maker, name: Any) -> Any:
    return expect(vars(torch).get(expect(name, str).removeprefix("torch.")), torch.layout)


def _parameter(maker: Maker, data: Any, grad: Any, hooks: Any, state: Any = None) -> Tensor:
    """torch does not save hooks, and those of an old file would be inert."""
    parameter = torch.nn.Parameter(expect_tensor(data), expect(grad, bool))
    return with_attributes(maker, parameter, state)


def _meta(maker: Maker, dtype: Any, shape: Any, strides: Any, grad: Any) -> Tensor:
    layout = expect_shape(shape), expect_shape(strides)
    dtype, grad = expect(dtype, torch.dtype), expect(grad, bool)
    return torch.empty_strided(*layout, dtype=dtype, device="meta", requires_grad=grad)


def _sparse(maker: Maker, layout: Any, parts: Any) -> Tensor:
    """torch checks the indices only if it is told to."""
    if expect(layout, torch.layout) is torch.sparse_coo:
        indices, values, shape, *coalesced = expect(parts, tuple)[:4]
        _spend_on(maker, indices, values)
        return torch.sparse_coo_tensor(
            indices,
            values,
            expect_shape(shape),
            is_coalesced=expect(coalesced[0], bool, NoneType) if coalesced else None,
            check_invariants=True,
        )
    starts, indices, values, shape = expect(parts, tuple)
    _spend_on(maker, starts, indices, values)
    return torch.sparse_compressed_tensor(
        starts, indices, values, expect_shape(shape), layout=layout, check_invariants=True
    )


def _nested(maker: Maker, buffer: Any, shapes: Any, strides: Any, offsets: Any) -> Any:
    _spend_on(maker, shapes, strides, offsets)
    lengths, steps, starts = (Tensor.double(it) for it in (shapes, strides, offsets))
    if lengths.ndim != 2 or steps.shape != lengths.shape or starts.shape != lengths.shape[:1]:
        raise Unexpected(None, "layouts that differ in shape")
    maker.allowance.spend(8 * len(starts))
    ends = (starts + ((lengths - 1) * steps).sum(1) + 1) * (lengths > 0).all(1)
    is_negative = any((it < 0).any() for it in (lengths, steps, starts))
    is_flat = Tensor.is_contiguous(expect(buffer, Tensor))
    if is_negative or not is_flat or (ends > Tensor.numel(buffer)).any():
        raise Unexpected(None, "a layout that does not fit its data")
    return torch_private.nested_view(buffer, shapes, strides, offsets)


def _quantised(
    maker: Maker, storage: Any, offset: Any, shape: Any, strides: Any, scheme: Any, *rest: Any
) -> Any:
    expect(storage, torch.TypedStorage)
    for part in expect(scheme, tuple)[:5]:
        if type(part) is list:
            maker.allowance.spend_on_copy(expect_each(part, int, float))
        elif type(part) not in (torch.qscheme, int, float):
            _spend_on(maker, part)
    # torch makes an empty one of this shape, and then grows the storage if that is too small.
    steps = zip(expect_shape(shape), expect_shape(strides), strict=True)
    span = expect(offset, int) + 1 + sum((length - 1) * stride for length, stride in steps)
    room = 4 * torch_private.untyped_storage(storage).nbytes()
    if math.prod(shape) and span > room:
        raise Unexpected(None, "a layout that does not fit its data")
    maker.allowance.spend(4 * max(math.prod(shape) - room, 0))
    return torch_private.rebuild_quantised(storage, offset, shape, strides, scheme, False, None)


_CLASSES: dict[str, tuple[type, Step]] = {
    "torch.Size": (torch.Size, _size),
    "torch.device": (torch.device, _device),
    "torch.torch_version.TorchVersion": (torch.torch_version.TorchVersion, _version),
}
_FUNCTIONS: dict[str, Step] = {
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch.serialization._get_layout": _layout,
}
