"""Pickling a worker's batch: into the arena, or around it if that is at its limit."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._native import Block, Channel, return_loan
from .._pickling import snapshot
from .._pickling.encoder import Encoder
from .._pickling.reducers import Reducers

if TYPE_CHECKING:
    from .._native import _Outgoing

#: The seconds between a waiting worker's tries to find room.
LOOK_EVERY = 0.01


class BatchEncoder(Encoder):
    """Hands on what was collated in the arena, and remembers it in case the message is not sent."""

    def __init__(self, channel: Channel, reducers: Reducers, sends_main: bool) -> None:
        super().__init__(channel, reducers)
        self.lends, self.sends_main, self.loans = True, sends_main, list[Block]()

    def handle(self, block: Block) -> object:
        if not block.is_shared:
            self.loans.append(block)
        return super().handle(block)

    def after_failure(self) -> BatchEncoder:
        """The encoder for the next try, which can hand on the same loans."""
        while self.loans:
            return_loan(self.loans.pop())
        assert self.channel is not None
        return BatchEncoder(self.channel, self.reducers, self.sends_main)

    def encode_around(self, obj: object) -> _Outgoing:
        """A message that takes no room in the arena."""
        return snapshot.around_the_arena(obj, self)
