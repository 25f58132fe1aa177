"""Readying a worker of torch's own DataLoader, and the loop's process for it."""

from __future__ import annotations

import dataclasses
import logging
import operator
import weakref
from typing import Any

from .. import _native
from .._pickling.frozen import Frozen
from .._pickling.options import EncoderOptions
from .._pickling.placements import Call
from .._private import stdlib
from .._private.torch import ExceptionWrapper
from .._processes.fresh_template import Starter, Surroundings, standard_preparation
from .._queues.queue import Queue
from . import room, stacking

#: The arguments that are sent by themselves. All the rest may refer to each other.
_APART = "index_queue", "data_queue", "done_event", "worker_id", "worker_state"

#: For each loader whose workers are being started, by its queue of batches: the rest, pickled.
_pickled: weakref.WeakKeyDictionary[Queue[Any], tuple[list[Any], Frozen]]
_pickled = weakref.WeakKeyDictionary()


class LoaderWorker:
    """A `Role`, which is made from the `arguments` of the worker's loop."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        if arguments["worker_id"] == 0:
            text = "a DataLoader starts %d workers, whose batches will pass through shared memory"
            logging.getLogger("pickling_queue").info(text, arguments["num_workers"])
        stacking.warn_if_unknown()
        self._names = list(arguments)
        self._table = room.table_for(arguments["data_queue"], arguments["num_workers"])

    def _arguments_of(self, process: Any) -> dict[str, Any]:
        return dict(zip(self._names, stdlib.target_of(process).args, strict=True))

    def before_pickling(self, process: Any, options: EncoderOptions) -> None:
        arguments = self._arguments_of(process)
        names, queue = [name for name in arguments if name not in _APART], arguments["data_queue"]
        common, known = [arguments[name] for name in names], _pickled.pop(queue, None)
        if known is None or not _is_same(common, known[0]):
            options = dataclasses.replace(options, shares_tensors=True)
            known = common, Frozen(common, _native.Queue(), options)
        if arguments["worker_id"] < arguments["num_workers"] - 1:
            _pickled[queue] = known
        thawed = Call(operator.call, known[1])
        arguments |= {name: Call(operator.getitem, thawed, at) for at, name in enumerate(names)}
        stdlib.set_arguments(process, tuple(arguments.values()))

    def launch_from_server(self, process: Any) -> object:
        starter = Starter(Surroundings.now({}), standard_preparation(), exits_in_full=False)
        return starter.launch(process)

    def prepare(self, process: Any) -> None:
        arguments = self._arguments_of(process)
        queue, worker = arguments["data_queue"], arguments["worker_id"]
        sender = room.BatchSender(queue, self._table, worker, arguments["done_event"])
        arguments["index_queue"] = _Indices(arguments["index_queue"], sender)
        arguments["data_queue"] = _Results(queue, sender, worker, "worker_state" in arguments)
        stdlib.set_arguments(process, tuple(arguments.values()))
        stacking.hook()


def _is_same(first: Any, second: Any) -> bool:
    """torch gives each worker the dataset in a new list."""
    if first is second or type(first) is not list or type(second) is not list:
        return first is second
    return len(first) == len(second) and all(map(_is_same, first, second))


class _Indices:
    """The worker's queue of the batches to make."""

    def __init__(self, queue: Any, sender: room.BatchSender) -> None:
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

    def __init__(self, queue: Any, sender: room.BatchSender, worker: int, has_states: bool) -> None:
        self._queue, self._sender = queue, sender
        self._worker, self._has_states = worker, has_states

    def put(self, result: tuple[object, Any]) -> None:
        try:
            self._sender.send(result)
        except Exception:
            # The loop raises it in its turn, like an error from the dataset.
            where = f"in DataLoader worker process {self._worker}, as it sent a batch"
            self._put_error(*result, ExceptionWrapper(where=where))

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
