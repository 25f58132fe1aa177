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

from .._adapters import Tensors
from .arrays import Arrays
from .unknown import full_name, name_of, named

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
        self._arrays, self._trusted = Arrays(tensors), trusted
        self._allowed = {full_name(entry): entry for entry in allow}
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
            from . import safe_numpy

            if (guarded := safe_numpy.find(full)) is not None:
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
