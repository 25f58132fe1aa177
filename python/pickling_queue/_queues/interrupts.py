"""Keeping the messages of a `get` that a signal handler's exception cuts short.

They go back to the queue object, in front of all others, for this process's next `get`.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from .._native import Message, Queue, Subscriber
from .._pickling.decoder import holding
from .._signals import is_interrupt

# What these make of a message's arrays, they make without writing to them.
_READ_ONLY_PACKAGES = (
    "builtins collections copyreg datetime jax numpy pandas pathlib pickling_queue polars pyarrow"
    " torch"
)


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
        elif index > at or (is_interrupt(error) and _can_start_again(message)):
            kept.append(message)
    channel.give_back(kept)
    # The traceback would keep their blocks alive.
    taken.clear()


def _can_start_again(message: Message) -> bool:
    """False if decoding it may have closed its descriptors, or changed its arrays in place."""
    if message.descriptors:
        return False
    try:
        if message.blocks:
            _Rehearsal(io.BytesIO(message.pickle), buffers=message.blocks).load()
    except Exception:
        return False
    return True


class _Rehearsal(pickle.Unpickler):
    """Fails if the pickle would run any code of the user's."""

    def find_class(self, module: str, name: str, /) -> Any:
        found = super().find_class(module, name)
        if module.partition(".")[0] in _READ_ONLY_PACKAGES.split() or _only_holds_fields(found):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} may write to what it is given")


def _only_holds_fields(kind: Any) -> bool:
    if not isinstance(kind, type) or hasattr(kind, "__setstate__"):
        return False
    is_named_tuple = issubclass(kind, tuple) and "_fields" in vars(kind)
    inherited = ("__reduce__", "__reduce_ex__", *(() if is_named_tuple else ("__new__",)))
    return all(getattr(kind, name) is getattr(object, name) for name in inherited)
