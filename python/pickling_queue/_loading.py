"""Making Python objects of a file that Rust has read, and written again as one checked pickle."""

from __future__ import annotations

import copyreg
import functools
import importlib.util
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ._codec import Memory, Tensors
from ._native import Block
from ._unknown import name_of, named

# These only hold data, whatever their arguments.
_PLAIN = {
    "argparse": "Namespace",
    "builtins": "bool bytearray bytes complex dict float frozenset int list object range set slice"
    " str tuple Ellipsis NotImplemented",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy._core._internal": "_convert_to_stringdtype_kwargs",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath",
    "types": "SimpleNamespace",
    "uuid": "UUID",
}
_PLAIN_TORCH = {
    "torch": "Size device per_channel_affine per_channel_affine_float_qparams per_tensor_affine",
    "torch._utils": "_rebuild_meta_tensor_no_storage _rebuild_nested_tensor _rebuild_parameter"
    " _rebuild_parameter_with_state _rebuild_qtensor _rebuild_sparse_tensor",
    "torch.serialization": "_get_layout",
}


class Unpickler(pickle.Unpickler):
    def __init__(
        self,
        message: tuple[Any, ...],
        tensors: Tensors | None,
        allow: Iterable[Any],
        trusted: bool,
    ) -> None:
        super().__init__(io.BytesIO(message[0]), buffers=message[1])
        self._arrays, self._trusted = _Arrays(tensors), trusted
        self._allowed = {_full_name(entry): entry for entry in allow}
        self._inert = functools.cache(named)

    def load(self) -> Any:
        try:
            return super().load()
        finally:
            if self._arrays.uses_torch and "torch" in sys.modules:
                # torch keeps each sparse tensor on a list until it is told to check them.
                sys.modules["torch"]._utils._validate_loaded_sparse_tensors()

    def find_class(self, module: str, name: str, /) -> Any:
        full = f"{module}.{name}"
        if (own := self._arrays.find(full)) is not None:
            return own
        if not isinstance(allowed := self._allowed.get(full, ""), str):
            return allowed
        if self._trusted:
            return super().find_class(module, name)
        if module.partition(".")[0] == "numpy":
            from . import _loading_numpy

            if (guarded := _loading_numpy.find(full)) is not None:
                return guarded
        if allowed or name in _PLAIN.get(module, "").split() or self._is_plain_torch(module, name):
            return super().find_class(module, name)
        if full == "scipy.sparse.csc_matrix" and importlib.util.find_spec("scipy"):
            return _sparse
        return _GUARDED.get(full) or self._inert(full)

    def _is_plain_torch(self, module: str, name: str) -> bool:
        if module not in _PLAIN_TORCH or not self._arrays.uses_torch:
            return False
        import torch

        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        return is_dtype or name in _PLAIN_TORCH[module].split()


def _full_name(entry: Any) -> str:
    return entry if isinstance(entry, str) else f"{entry.__module__}.{entry.__qualname__}"


def _instance(kind: Any, base: Any, state: Any) -> Any:
    """How protocols 0 and 1 make an object."""
    if name_of(kind):
        return kind() if base is object else kind(state)
    if not isinstance(kind, type):
        raise pickle.UnpicklingError(f"{kind!r} is not a class")
    return copyreg._reconstructor(kind, base, state)  # type: ignore[attr-defined]


def _sparse(parts: Any, shape: Any) -> Any:
    from scipy.sparse import csc_matrix

    matrix = csc_matrix(parts, shape)
    matrix.check_format()
    return matrix


_GUARDED: dict[str, Callable[..., Any]] = {"copyreg._reconstructor": _instance}


class _Arrays:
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
            from ._torch_from_rust import tensor_on

            return tensor_on(self._memory(data), shape, code, offset, strides)
        from ._loading_numpy import array_on

        return array_on(self._memory(data), shape, code, offset, strides)

    def _tensor(
        self, shape: Any, dtype: str, data: Any, offset: int, strides: Any, grad: bool
    ) -> Any:
        if not self.uses_torch:
            from ._loading_numpy import array_of_tensor

            return array_of_tensor(self._memory(data), shape, dtype, offset, strides)
        storage = self._storage(dtype, data)
        return (
            sys.modules["torch"]
            ._utils._rebuild_tensor(storage, offset, shape, strides)
            .requires_grad_(grad)
        )

    def _storage(self, dtype: str, data: Any) -> Any:
        if not self.uses_torch:
            from ._loading_numpy import array_of_tensor

            return array_of_tensor(self._memory(data), None, dtype, 0, (1,))
        if not importlib.util.find_spec("torch"):
            raise ModuleNotFoundError(
                'the file has tensors; install torch, or pass tensors="numpy"'
            )
        from . import _torch

        if id(data) not in self._storages:
            self._storages[id(data)] = _torch.untyped(self._memory(data))
        return _torch.typed(self._storages[id(data)], dtype)

    def _subclass(self, make: Any, kind: Any, arguments: Any, state: Any) -> Any:
        tensor = make(*arguments)
        if not self.uses_torch and not state and name_of(kind) in (None, "torch.Tensor"):
            return tensor
        if not self.uses_torch or name_of(kind) not in (None, "torch.Tensor"):
            unknown = (kind if name_of(kind) else named(_full_name(kind)))(tensor)
            unknown.state = state
            return unknown
        torch = sys.modules["torch"]
        kind = torch.Tensor if name_of(kind) else kind
        return torch._tensor._rebuild_from_type_v2(lambda: tensor, kind, (), state)
