"""What a worker of torch's own DataLoader does differently in our context."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from torch._utils import ExceptionWrapper

from .._pickling.handover import Shared
from . import room, stacking


def before_start(arguments: dict[str, Any]) -> Shared:
    """Readies the loop's process for a worker, and returns what `prepare` needs there."""
    if arguments["worker_id"] == 0:
        text = "a DataLoader starts %d workers, whose batches will pass through shared memory"
        logging.getLogger("pickling_queue").info(text, arguments["num_workers"])
    stacking.warn_if_unknown()
    return room.table_for(arguments["data_queue"], arguments["num_workers"])


def prepare(arguments: dict[str, Any], table: Shared) -> None:
    """Readies this process to be a worker, and changes the `arguments` of its loop."""
    queue, worker = arguments["data_queue"], arguments["worker_id"]
    sender = room.Sender(queue, table, worker, arguments["done_event"])
    arguments["index_queue"] = _Indices(arguments["index_queue"], sender)
    arguments["data_queue"] = _Results(queue, sender, worker, "worker_state" in arguments)
    stacking.hook()


class _Indices:
    """The worker's queue of the batches to make."""

    def __init__(self, queue: Any, sender: room.Sender) -> None:
        self._queue, self._sender = queue, sender

    def get(self, *args: Any, **kwargs: Any) -> Any:
        self._sender.rest()
        request = self._queue.get(*args, **kwargs)
        self._sender.begin(request[0] if type(request) is tuple else None)
        return request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class _Results:
    """The worker's queue of batches. torchdata's loader sends a state with each."""

    def __init__(self, queue: Any, sender: room.Sender, worker: int, has_states: bool) -> None:
        self._queue, self._sender = queue, sender
        self._worker, self._has_states = worker, has_states

    def put(self, result: tuple[object, Any]) -> None:
        try:
            self._sender.send(result)
        except Exception:
            # The loop raises it in its turn, like an error from the dataset.
            where = f"in DataLoader worker process {self._worker}, as it sent a batch"
            self._put_error(*result, ExceptionWrapper(where=where))  # type: ignore[no-untyped-call]

    def _put_error(self, request: object, unsent: Any, error: object) -> None:
        if not self._has_states:
            self._queue.put((request, error))
        elif type(unsent) is not tuple:
            self._queue.put((request, dataclasses.replace(unsent, initial_state=error)))
        else:
            # Each state is a change to the last, so it must arrive if it can.
            try:
                self._queue.put((request, (error, *unsent[1:])))
            except Exception:
                self._queue.put((request, (error, unsent[1], None)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)
