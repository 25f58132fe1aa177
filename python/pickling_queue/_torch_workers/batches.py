"""Pickling a worker's batch: into the arena, or around it if that is at its limit."""

from __future__ import annotations

from collections.abc import Callable

from .._native import Block, Message, Queue, return_loan, take_loan
from .._pickling import snapshot
from .._pickling.encoder import Encoder
from .._pickling.options import EncoderOptions
from .._pickling.placements import OnChannel


class _Lending(OnChannel):
    def __init__(self, channel: Queue, loans: list[Block]) -> None:
        super().__init__(channel)
        self.loans: list[Block] = loans

    def take_loan(self, address: int, most_bytes: int) -> Block | None:
        if (block := take_loan(address, most_bytes)) is not None:
            self.loans.append(block)
        return block


class Batches:
    """Makes one worker's messages, which hand on what was collated in the arena."""

    def __init__(self, channel: Queue, options: EncoderOptions) -> None:
        self._channel, self._loans = channel, (loans := list[Block]())
        self._encoder = Encoder(options, lambda: _Lending(channel, loans))

    def send(self, obj: object, put: Callable[[Encoder[Message], object], None]) -> None:
        """`put` encodes and sends. After an error, the next try can hand on the same loans."""
        try:
            put(self._encoder, obj)
        except BaseException:
            for block in self._loans:
                return_loan(block)
            raise
        finally:
            self._loans.clear()

    def around_the_arena(self, obj: object) -> Message:
        return snapshot.around_the_arena(obj, self._channel, self._encoder.options)
