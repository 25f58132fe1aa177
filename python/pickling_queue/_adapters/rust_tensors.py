"""Reading Rust's tensors as torch's. Rust writes them as NumPy arrays."""

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from .._native import Block, element_types
from .._torch import view

_NAMES = {code: name for name, _, code in element_types() if code}


def loads(data: bytes | Block, buffers: list[Block]) -> Any:
    return _Unpickler(data, buffers).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | Block, buffers: list[Block]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        # Not a method, which the memo would tie in a cycle with all that was read.
        self._tensor = functools.partial(_tensor, {})

    def find_class(self, module: str, name: str, /) -> Any:
        if (module, name) == ("numpy", "ndarray"):
            return self._tensor
        return super().find_class(module, name)


def _tensor(
    storages: dict[int, tuple[object, Block | bytearray]],
    shape: Sequence[int],
    code: str | list[tuple[str, str]],
    data: bytes | Block,
    offset: int,
    strides: Sequence[int],
) -> torch.Tensor:
    if id(data) not in storages:
        storages[id(data)] = data, data.writable() if isinstance(data, Block) else bytearray(data)
    return tensor_on(storages[id(data)][1], shape, code, offset, strides)


def tensor_on(
    memory: Block | bytearray,
    shape: Sequence[int],
    code: str | list[tuple[str, str]],
    offset: int,
    strides: Sequence[int],
) -> torch.Tensor:
    """The tensor for NumPy's arguments."""
    dtype = _dtype(code)
    # torch has no negative strides, so such an axis is read forwards and then flipped.
    backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
    offset += sum((shape[axis] - 1) * strides[axis] for axis in backwards)
    steps = [abs(stride) // dtype.itemsize for stride in strides]
    tensor = view(memory, dtype, shape, steps, offset // dtype.itemsize)
    return tensor.flip(backwards) if backwards else tensor


def _dtype(code: str | list[tuple[str, str]]) -> torch.dtype:
    """Reads a code such as `<f4`, or the record that stands for bfloat16."""
    dtype: torch.dtype = getattr(torch, _NAMES[code] if isinstance(code, str) else code[0][0])
    return dtype
