"""The usual placements: all in the pickle, and beside a message on a queue or a broadcast."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

from .._adapters.placement import Fill, Locate, Placement
from .._native import SHARED_FROM, Block, Broadcast, Descriptor, Message, Queue, Voucher
from . import descriptors

#: Where messages are put.
Channel: TypeAlias = Queue | Broadcast


class Call:
    """Arrives as what `function` returns."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._reduced


class InPickle(Placement[bytes]):
    """Makes a pickle that refers to nothing."""

    def finish(self, parts: list[Any]) -> bytes:
        return b"".join(parts)


class WithDescriptors(Placement[Message]):
    """Unless it `attaches` them, the receiver fetches the descriptors from this process."""

    shares_memory = has_one_reader = True

    def __init__(self, attaches: bool = True) -> None:
        super().__init__()
        self._descriptors: list[Descriptor] = []
        self._attacher = descriptors.Attacher(self._descriptors, attaches)
        self._vouchers: list[tuple[Voucher, Call]] = []

    def handle(self, block: Block) -> object:
        """Sends the block by a voucher, which is a descriptor that holds it."""
        for voucher, arrived in self._vouchers:
            if (number := voucher.add(block)) is not None:
                return Call(Voucher.redeem, arrived, number)
        sent = self._attacher.duplicate_for_child((voucher := Voucher(block)).fileno())
        self._vouchers.append((voucher, Call(descriptors.claim_voucher, sent)))
        return self.handle(block)

    def finish(self, parts: list[Any]) -> Message:
        if not (self._stand_ins or self._descriptors or self._vouchers):
            return Message(parts)
        message = Message(parts, self.buffers, self._descriptors)
        self.clear()
        return message

    def clear(self) -> None:
        super().clear()
        self._descriptors.clear()
        self._vouchers.clear()


class OnChannel(WithDescriptors):
    """Large memory goes in blocks of the channel's arena, which the message's ticket holds."""

    channel: Channel

    def __init__(self, channel: Channel, attaches: bool = True) -> None:
        super().__init__(attaches)
        self.channel, self.may_reach_rust = channel, channel.may_reach_rust()
        self.has_one_reader = isinstance(channel, Queue)

    def copy(self, source: object, size: int, fill: Fill, locate: Locate = None) -> object:
        if size < SHARED_FROM:
            return super().copy(source, size, fill)
        fill(block := self.channel.allocate(size, self.deadline))
        return self.out_of_band(block)

    def handle(self, block: Block) -> object:
        # A spawned child makes memory in another arena as it imports the script.
        if block.is_shared and self.channel.needs_voucher_for(block):
            return super().handle(block)
        return self.out_of_band(block)

    def attach(self, reduce: Callable[[], Any]) -> Any:
        if not self.has_one_reader:
            raise pickle.PicklingError(
                "a broadcast carries no socket, connection or queue, and no tensor that has had "
                "share_memory_(); send it on a queue, or send the tensor's clone() or pq.share()"
            )
        return descriptors.attaching(reduce, self._attacher)
