"""The streams that hold a service's workers, and finding those that their readers have dropped.

A web framework drops the stream of a client that has gone, but within a cycle, and a server whose
calls all wait makes too little garbage for Python to look for that.
"""

from __future__ import annotations

import gc

from .calls import StreamCall


class RunningStreams:
    def __init__(self) -> None:
        #: The generators that have sent an item, and still have their workers.
        self.calls: set[StreamCall] = set()
        #: When the dispatcher's thread is to look for dropped ones again.
        self.look_at: float | None = None

    def full(self) -> list[StreamCall]:
        return [it for it in list(self.calls) if it.is_full()]

    def owned_by(self, caller: object) -> list[StreamCall]:
        return [it for it in list(self.calls) if it.owner == caller]

    def plan_look(self, do_calls_wait: bool) -> list[StreamCall]:
        """Sets `look_at`, and returns the unread streams that keep calls waiting."""
        suspects = self.full() if do_calls_wait else []
        self.look_at = min((it.next_look() for it in suspects), default=None)
        return suspects


def collect_if_dropped(suspects: list[StreamCall]) -> None:
    """It runs finalisers, so the caller must hold no lock."""
    if any(it.may_be_dropped() for it in suspects):
        gc.collect()
        for stream in suspects:
            stream.collections += 1
