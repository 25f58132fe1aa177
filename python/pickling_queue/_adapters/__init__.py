"""How libraries' arrays, tensors, tables and images enter shared memory.

Each library has a module here, which is imported only once one of its objects turns up. This file
imports none.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from .placement import Placement

#: Which library's type a tensor is given as.
Tensors: TypeAlias = Literal["numpy", "torch"]


@dataclass(frozen=True, kw_only=True)
class ArrayOptions:
    """The options of an encoder that concern arrays and tensors."""

    #: Whether a tensor is moved to shared memory where it is, as torch's own context does.
    shares_tensors: bool = False
    #: Whether a GPU's memory may go as a handle, which lasts only while its sender keeps it.
    shares_devices: bool = True
    #: Whether an array keeps its byte order, and one in an `np.memmap` stays in that file.
    acts_as_joblib: bool = False


class MessageWriter(Protocol):
    """The pickler that is at work, as an adapter sees it."""

    placement: Placement[Any]
    #: The memory of each tensor of the message so far that is not shared on purpose.
    extents: list[tuple[int, int, Any]]
    #: The message's parameters, each by the identity of the tensor that is pickled for it.
    parameters: dict[int, Any]

    @property
    def options(self) -> ArrayOptions: ...


#: For a class and its subclasses, by its top package and its name: a module here, and its adapter.
ADAPTERS = {
    ("numpy", "ndarray"): "numpy.reduce_array",
    ("torch", "Tensor"): "torch.reduce_tensor",
    ("torch", "UntypedStorage"): "torch.reduce_storage",
    ("pyarrow", "Buffer"): "arrow.reduce_buffer",
    ("pyarrow", "Array"): "arrow.reduce_array",
    ("pandas", "ArrowExtensionArray"): "arrow.reduce_column",
    ("polars", "DataFrame"): "polars.reduce_frame",
    ("polars", "Series"): "polars.reduce_series",
    ("PIL", "Image"): "pillow.reduce_image",
    ("jaxlib", "ArrayImpl"): "jax.reduce_array",
}

#: The functions that nearly every array or tensor is rebuilt by. They always travel by name.
REBUILDERS: set[object] = set()


def derives_from(kind: type, module: str, name: str) -> bool:
    """Like `issubclass`, for a class whose library may not be loaded."""
    return any(base.__name__ == name and base.__module__ == module for base in kind.__mro__)
