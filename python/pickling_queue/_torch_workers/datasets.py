"""Sending a dataset to the workers of one loader, under spawn and forkserver.

Of each large array, the workers read one copy between them.
"""

from __future__ import annotations

from .._adapters.placement import Fill, Locate
from .._native import Block, Queue
from .._pickling.frozen import COPY_ON_WRITE_FROM
from .._pickling.placements import Call, OnChannel

#: By the identity of their source, which is kept so that no other takes its place.
LargeCopies = dict[int, tuple[object, Block]]


class OnceForAll(OnChannel):
    """`copies` are those that have been made for the loader's earlier workers."""

    def __init__(self, channel: Queue, copies: LargeCopies) -> None:
        super().__init__(channel)
        self._copies = copies

    def copy(self, source: object, size: int, fill: Fill, locate: Locate = None) -> object:
        if size < COPY_ON_WRITE_FROM:
            return super().copy(source, size, fill)
        if id(source) not in self._copies:
            fill(block := self.channel.allocate(size, None))
            self._copies[id(source)] = source, block
        return Call(Block.private_view, self.handle(self._copies[id(source)][1]))
