"""Keeping the messages of a `get` that a signal handler's exception cuts short.

They go back to the queue object, in front of all others, for this process's next `get`.
"""

from __future__ import annotations

from typing import Any

from .._native import Message, Queue, Subscriber
from .._pickling.decoder import holding
from .._signals import is_interrupt
from .rehearsal import can_start_again


def give_back(
    channel: Queue | Subscriber,
    taken: list[Any],
    decoded: list[Any],
    at: int,
    error: BaseException,
) -> None:
    """Returns `taken` to `channel` after `error`, but for a message that is itself the cause.

    The first few have been `decoded`. `at` is the last whose decoding was begun; if that was not
    finished, it starts again from its pickle.
    """
    if not taken:
        return
    kept: list[Message] = []
    for index, message in enumerate(taken):
        if index < len(decoded):
            kept.append(holding(decoded[index]))
        elif type(message) is not Message:
            kept.append(holding(message))  # The native codec has decoded it.
        elif index > at or (is_interrupt(error) and can_start_again(message)):
            kept.append(message)
    channel.give_back(kept)
    # The traceback would keep their blocks alive.
    taken.clear()
