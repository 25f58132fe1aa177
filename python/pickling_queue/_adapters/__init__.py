"""How NumPy's arrays and torch's tensors enter and leave shared memory.

Each library has a module here, which is imported only once one of its objects turns up. This file
imports neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from .placement import Placement

#: Which library's type a tensor is given as.
Tensors: TypeAlias = Literal["numpy", "torch"]


@dataclass(frozen=True, kw_only=True)
class ArrayOptions:
    """Those of an encoder's options that concern arrays and tensors."""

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


#: The functions that nearly every array or tensor is rebuilt by. They always travel by name.
REBUILDERS: set[object] = set()

#: For exactly a library's own type: a function that gives an object's *small form*, or `None` if
#: it is not small, plain and contiguous. The form is its layout, which can be a key, and its bytes.
#: With it goes a function from the two to what the adapter would reduce the object to.
SMALL_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {}


def derives_from(kind: type, module: str, name: str) -> bool:
    """Like `issubclass`, for a class whose library may not be loaded."""
    return any(base.__name__ == name and base.__module__ == module for base in kind.__mro__)
