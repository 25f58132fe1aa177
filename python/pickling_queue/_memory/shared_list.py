"""A list that is kept once for all processes.

    | count | count + 1 offsets | the items, end to end |

An item is its pickle, or else the byte `s` and a string's UTF-8.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import context
from typing import Any, Self, SupportsIndex, TypeVar, overload

from .._adapters import MessageWriter
from .._native import Block
from .._pickling import handover
from .._pickling.decoder import loads
from .._pickling.encoder import Encoder
from .._pickling.options import EncoderOptions
from .._pickling.placements import InPickle

T = TypeVar("T")

_WORD = 8
_TEXT = ord("s")


def _text(item: str) -> bytes:
    return b"s" + item.encode(errors="surrogatepass")


class SharedList(Sequence[T]):
    """A read-only sequence that all processes read from one copy in shared memory.

    Merely reading a Python list writes to its objects' reference counts, so each forked worker
    ends up with a copy of it. Here each item is kept pickled, and each read gives a new object.

    Args:
        items: Anything that can be pickled.

    Raises:
        SharedMemoryError: The arena has no room for them.

    >>> samples = pq.SharedList((f"{n}.jpg", n % 10) for n in range(1000))
    >>> samples[-1]
    ('999.jpg', 9)
    """

    __module__ = "pickling_queue"

    def __init__(self, items: Iterable[T] = ()) -> None:
        dumps = Encoder(EncoderOptions(), InPickle).encode
        data, offsets = bytearray(), array("Q", [0])
        for item in items:
            data += _text(item) if isinstance(item, str) and type(item) is str else dumps(item)
            offsets.append(len(data))
        offsets.insert(0, len(offsets) - 1)
        block = Block.shared(_WORD * len(offsets) + len(data))
        with memoryview(block) as memory:
            memory[: _WORD * len(offsets)] = memoryview(offsets).cast("B")
            memory[_WORD * len(offsets) :] = data
        self._open(block)

    def _open(self, block: Block) -> None:
        memory = memoryview(block).toreadonly()
        self._block, self._count = block, memory[:_WORD].cast("Q")[0]
        end = _WORD * (self._count + 2)
        self._offsets, self._data = memory[_WORD:end].cast("Q"), memory[end:]

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self._load(at) for at in range(self._count)[index]]
        at = operator.index(index)
        if not -self._count <= at < self._count:
            raise IndexError(f"index {at} is outside a SharedList of {self._count} items")
        return self._load(at % self._count)

    def __iter__(self) -> Iterator[T]:
        # A `map` would end quietly if unpickling raised `StopIteration`.
        return (self._load(at) for at in range(self._count))

    def _load(self, at: int) -> T:
        data = self._data[self._offsets[at] : self._offsets[at + 1]]
        is_text = data[0] == _TEXT
        item: Any = str(data[1:], "utf-8", "surrogatepass") if is_text else loads(bytes(data))
        return item  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._count} items in {len(self._block)} bytes>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        if context.get_spawning_popen() is not None:
            return handover.reduce(self)
        return type(self), (list(self),)

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        if not writer.placement.shares_memory:
            return type(self), (list(self),)
        return self._on, (writer.placement.handle(self._block),)

    @classmethod
    def _on(cls, block: Block) -> Self:
        items = cls.__new__(cls)
        items._open(block)
        return items
