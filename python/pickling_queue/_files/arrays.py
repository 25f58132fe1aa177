"""The arrays and tensors of a loaded file."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from .._adapters import Memory, Tensors
from .._native import Block
from .unknown import full_name, name_of, named


class Arrays:
    """Makes arrays and tensors of their loaded forms, as the kind that was asked for."""

    def __init__(self, tensors: Tensors | None) -> None:
        self._tensors = tensors
        self.uses_torch = tensors != "numpy"
        # By the identity of their data, which is kept, so that what was tied stays tied.
        self._memories: dict[int, tuple[object, Memory]] = {}
        self._storages: dict[int, Any] = {}

    def find(self, name: str) -> Callable[..., Any] | None:
        if name.startswith("torch._utils._rebuild_parameter") and not self.uses_torch:
            return lambda array, *_: array
        own: dict[str, Callable[..., Any]] = {
            "pickling_queue._numpy.array": self._array,
            "pickling_queue._torch.rebuild": self._tensor,
            "pickling_queue._torch.storage": self._storage,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
        }
        return own.get(name)

    def _memory(self, data: Any) -> Memory:
        if id(data) not in self._memories:
            # Unpickling puts a read-only view around each buffer that Rust wrote.
            owner = data.obj if type(data) is memoryview else data
            self._memories[id(data)] = data, owner if type(owner) is Block else bytearray(data)
        return self._memories[id(data)][1]

    def _array(self, shape: Any, code: Any, data: Any, offset: int, strides: Any) -> Any:
        if self._tensors == "torch":
            from .._adapters.rust_tensors import tensor_on

            return tensor_on(self._memory(data), shape, code, offset, strides)
        from .safe_numpy import array_on

        return array_on(self._memory(data), shape, code, offset, strides)

    def _tensor(
        self, shape: Any, dtype: str, data: Any, offset: int, strides: Any, grad: bool
    ) -> Any:
        if not self.uses_torch:
            from .safe_numpy import array_of_tensor

            return array_of_tensor(self._memory(data), shape, dtype, offset, strides)
        storage = self._storage(dtype, data)
        return (
            sys.modules["torch"]
            ._utils._rebuild_tensor(storage, offset, shape, strides)
            .requires_grad_(grad)
        )

    def _storage(self, dtype: str, data: Any) -> Any:
        if not self.uses_torch:
            from .safe_numpy import array_of_tensor

            return array_of_tensor(self._memory(data), None, dtype, 0, (1,))
        if not importlib.util.find_spec("torch"):
            raise ModuleNotFoundError(
                'the file has tensors; install torch, or pass tensors="numpy"'
            )
        from .._adapters import torch

        if id(data) not in self._storages:
            self._storages[id(data)] = torch.untyped(self._memory(data))
        return torch.typed(self._storages[id(data)], dtype)

    def _subclass(self, make: Any, kind: Any, arguments: Any, state: Any) -> Any:
        tensor = make(*arguments)
        if not self.uses_torch and not state and name_of(kind) in (None, "torch.Tensor"):
            return tensor
        if not self.uses_torch or name_of(kind) not in (None, "torch.Tensor"):
            unknown = (kind if name_of(kind) else named(full_name(kind)))(tensor)
            unknown.state = state
            return unknown
        torch = sys.modules["torch"]
        kind = torch.Tensor if name_of(kind) else kind
        return torch._tensor._rebuild_from_type_v2(lambda: tensor, kind, (), state)
