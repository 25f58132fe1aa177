"""One batch that is under way."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from .._errors import WorkerDied
from .._workers.driver import Death

if TYPE_CHECKING:
    from .makers import Reply
    from .staging import Loan


class TimedOut(TimeoutError, RuntimeError):
    """The stock loader raises a `RuntimeError`, and our executor a `TimeoutError`."""


def error_for(death: Death, what: str) -> Exception:
    text = f"{what} failed: {death} (try {death.tries} of {death.tries})"
    if death.timeout is not None:
        return TimedOut(f"DataLoader timed out: {text}")
    return WorkerDied(text, death.pid, death.exitcode)


class Task:
    #: Its latest job's number while that is unanswered, and then what has come of it.
    job: int | None = None
    outcome: Reply | None = None
    #: The bytes of its reply that are in the arena, that came around it, and in its pickle.
    in_arena = in_files = in_pickle = 0
    #: The slot that its latest job may put tensors in.
    slot: Loan | None = None
    #: Its batch on the device, once that copy has begun.
    transfer: Future[Any] | None = None
    #: Whether its samples are to be tried one by one, to find which kills the workers.
    probes = False
    #: Whether its own samples were all bad, and it has another batch's.
    is_substitute = False

    def __init__(self, batch: int, shard: int = 0, given: Any = None) -> None:
        #: What its job is `given`: the indices, or for a stream the loop's position at that time.
        self.batch, self.shard, self.given = batch, shard, given

    def size(self) -> int:
        return self.in_arena + self.in_files + self.in_pickle
