"""How NumPy's arrays and torch's tensors enter and leave shared memory.

Each library has a module here, which is imported only once one of its objects turns up. This file
imports neither.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias

from .._native import Block, Channel

#: Which library's type a tensor is given as.
Tensors: TypeAlias = Literal["numpy", "torch"]
#: Writable bytes, in the arena or outside it.
Memory: TypeAlias = Block | bytearray
#: For an object whose bytes are copied just as they lie, a function that gives their address.
Locate: TypeAlias = Callable[[], int] | None


class MessageWriter(Protocol):
    """What an adapter needs of the `Encoder` that is at work, which documents each member."""

    channel: Channel | None
    lends: bool
    has_one_reader: bool
    shares_devices: bool
    acts_as_joblib: bool
    extents: list[tuple[int, int, Any]]
    parameters: dict[int, Any]

    def handle(self, block: Block) -> object: ...
    def snapshot(
        self, source: object, size: int, fill: Callable[[Memory], None], locate: Locate = None
    ) -> object: ...
    def attaching(self, reduce: Callable[[], Any]) -> Any: ...


#: The functions that nearly every array or tensor is rebuilt by. They always travel by name.
REBUILDERS: set[object] = set()

#: For exactly a library's own type: a function that gives an object's *small form*, or `None` if
#: it is not small, plain and contiguous. The form is its layout, which can be a key, and its bytes.
#: With it goes a function from the two to what the adapter would reduce the object to.
SMALL_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {}


def derives_from(kind: type, module: str, name: str) -> bool:
    """Like `issubclass`, for a class whose library may not be loaded."""
    return any(base.__name__ == name and base.__module__ == module for base in kind.__mro__)
