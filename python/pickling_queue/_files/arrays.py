"""The arrays and tensors of a loaded file, in the forms that Rust gives them."""

from __future__ import annotations

import importlib.util
import math
from typing import Any

from .._adapters import Tensors
from .._adapters.placement import Memory
from .._native import Block, element_types, fits
from .rules import Guard, Maker, Unexpected, expect, expect_each
from .unknown import Unknown, full_name, name_of, named

_SIZES = {name: size for name, size, _ in element_types()}
_NAMES = {code: name for name, _, code in element_types() if code}


class Arrays:
    """Makes arrays and tensors as the kind that was asked for."""

    def __init__(self, maker: Maker, tensors: Tensors | None) -> None:
        self._maker, self._tensors = maker, tensors
        self.uses_torch = tensors != "numpy"
        # By the identity of their data, which is kept, so that what was tied stays tied.
        self._memories: dict[int, tuple[bytes, bytearray]] = {}
        self._storages: dict[int, Any] = {}

    def find(self, name: str) -> Guard | None:
        if name.startswith("torch._utils._rebuild_parameter") and not self.uses_torch:
            return Guard(call=_bare_parameter, is_always=True)
        if name == "numpy.ndarray" and self._tensors == "torch":
            numpy = importlib.util.find_spec("numpy") and importlib.import_module("numpy")
            return Guard(numpy and numpy.ndarray, self._array_as_tensor, is_always=True)
        if name == "torch.torch_version.TorchVersion" and not self._has_torch():
            return Guard(new=lambda args, _: expect(args[0], str), is_always=True)
        if name == "torch.Tensor":  # A tensor with attributes names its class.
            return Guard()
        own: dict[str, Any] = {
            "pickling_queue._torch.rebuild": self._tensor,
            "pickling_queue._torch.storage": self._storage,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
        }
        return Guard(call=own[name], is_always=True) if name in own else None

    def close(self) -> None:
        self._memories.clear()
        self._storages.clear()

    def memory(self, data: Any) -> Memory:
        """`data` if it is writable, and otherwise one copy of it however many ask."""
        if type(data) is not bytes:
            memory: Memory = expect(data, bytearray, Block)
            return memory
        if id(data) not in self._memories:
            self._memories[id(data)] = data, bytearray(data)
        return self._memories[id(data)][1]

    def _has_torch(self) -> bool:
        return self.uses_torch and importlib.util.find_spec("torch") is not None

    def _array_as_tensor(self, shape: Any, code: Any, data: Any, offset: Any, strides: Any) -> Any:
        from .._adapters.rust_tensors import tensor_on

        size = _SIZES[record_name(code) or _NAMES[expect(code, str)]]
        check_layout(memory := self.memory(data), shape, strides, offset, size)
        if any(stride < 0 for stride in strides):  # torch has none, so it is copied.
            self._maker.allowance.spend(math.prod(shape) * size)
        return tensor_on(memory, shape, code, offset, strides)

    def _tensor(self, shape: Any, dtype: Any, data: Any, offset: Any, steps: Any, grad: Any) -> Any:
        size, memory = _SIZES[expect(dtype, str)], self.memory(data)
        strides = tuple(size * step for step in expect_shape(steps))
        check_layout(memory, shape, strides, size * expect(offset, int), size)
        if not self.uses_torch:
            import numpy as np

            return np.ndarray(shape, _numpy_type(dtype), memory, size * offset, strides)  # type: ignore[arg-type, unused-ignore]
        storage = self._storage(dtype, data)
        from .._private.torch import rebuild_tensor

        tensor = rebuild_tensor(storage, offset, shape, steps)
        return tensor.requires_grad_(expect(grad, bool))

    def _storage(self, dtype: Any, data: Any) -> Any:
        size, memory = _SIZES[expect(dtype, str)], self.memory(data)
        if not self.uses_torch:
            return self._tensor((len(memory) // size,), dtype, data, 0, (1,), False)
        if not self._storages and not self._has_torch():
            raise ModuleNotFoundError(
                'the file has tensors; install torch, or pass tensors="numpy"'
            )
        from .._torch import typed, untyped

        if id(memory) not in self._storages:
            self._storages[id(memory)] = untyped(memory), memory
        return typed(self._storages[id(memory)][0], dtype)

    def _subclass(self, make: Any, kind: Any, arguments: Any, state: Any) -> Any:
        """A tensor of a subclass, or one with attributes."""
        maker = self._maker
        if (call := maker.rule_for(make).call) == self._subclass:
            raise Unexpected(None, "itself")
        maker.allowance.spend_on_copy(expect(arguments, tuple))
        tensor = maker.run(call, *arguments)
        name = name_of(kind) or full_name(expect_class(kind))
        if not self.uses_torch and not state and name == "torch.Tensor":
            return tensor
        is_made = self.uses_torch and not isinstance(tensor, Unknown)
        if not (is_made and (name == "torch.Tensor" or maker.is_allowed(kind))):
            maker.allowance.spend(0 if name_of(kind) else CLASS_COST)
            unknown = (kind if name_of(kind) else named(name))(tensor)
            unknown.state = state
            return unknown
        from .._private.torch import rebuild_subclass
        from .safe_torch import expect_tensor, with_attributes

        if not maker.is_allowed(kind):
            return with_attributes(maker, expect_tensor(tensor), state)
        maker.note(kind, state)
        return rebuild_subclass(lambda: tensor, kind, (), state)


#: What Python takes for a class.
CLASS_COST = 2 << 10


def expect_class(kind: Any) -> type:
    if not isinstance(kind, type):
        raise Unexpected(kind)
    return kind


def expect_shape(shape: Any) -> Any:
    """Lengths or strides."""
    if not isinstance(shape, tuple) or len(shape) > 64:
        raise Unexpected(shape)
    if any(it.bit_length() > 63 for it in expect_each(shape, int)):
        raise Unexpected(shape, "a length that is out of range")
    return shape


def check_layout(memory: Memory, shape: Any, strides: Any, offset: Any, size: int) -> None:
    """NumPy's own check overflows, and takes empty memory to be of any size."""
    if not fits(shape, strides, offset, size, len(memory)):
        raise Unexpected(None, "a layout that does not fit its data")


def record_name(code: Any) -> str | None:
    """The dtype that NumPy lacks, such as bfloat16, if `code` is the record that stands for one."""
    field = code[0] if type(code) is list and len(code) == 1 else None
    if type(field) is not tuple or len(field) != 2 or expect_each(field, str)[0] not in _SIZES:
        return None
    return str(field[0]) if code == _numpy_type(field[0]) else None


def _numpy_type(dtype: str) -> Any:
    """What NumPy has no dtype for, such as bfloat16, is a record with one field of that name."""
    return dtype if dtype in _NAMES.values() else [(dtype, f"<u{_SIZES[dtype]}")]


def _bare_parameter(array: Any, *_: Any) -> Any:
    import numpy as np

    return array if isinstance(array, Unknown) else expect(array, np.ndarray)
