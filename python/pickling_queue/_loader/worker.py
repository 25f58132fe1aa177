"""What a loader's worker runs in place of a pool's `Runner`.

A job's pickle is `(a slot or None, what Maker.make takes)`. Its result is an `_Answer`. The job
`(None, None)` tells the worker to leave.
"""

from __future__ import annotations

import dataclasses
import functools
import random
import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, TypeAlias

import torch

from .._errors import SharedMemoryError
from .._native import Block, Message, Seat
from .._pickling.decoder import decode_job
from .._pickling.encoder import Encoder, dumps
from .._pickling.options import EncoderOptions
from .._private import torch as torch_private
from .._torch_workers import stacking
from .._torch_workers.batches import Batches
from .._workers.worker import WorkerArgs
from . import generators
from .conditions import Tracker
from .makers import BatchConfig, BatchStatus, IndexedMaker, Maker, Reply, capture, failure
from .shard_reader import ShardReader
from .staging import StagingFile

#: The reply, and the nanoseconds that have gone into loading, collating and sending since the last.
_Answer: TypeAlias = tuple[Reply, int, int, int]


@dataclasses.dataclass
class LoaderArgs:
    """Called with a seat and its arguments, it sets the worker up and gives its runner."""

    #: Unless it is inherited, a function that returns it.
    config: BatchConfig | Callable[[], BatchConfig]
    #: The id of the worker in the engine's first seat.
    first_id: int
    seeds: Block
    staging: StagingFile | None

    def __call__(self, seat: Seat, worker_args: WorkerArgs) -> _Runner:
        return _Runner(seat, worker_args, self)


def _act_as_torchs(worker: int, config: BatchConfig) -> None:
    """Sets up what a dataset or a `worker_init_fn` finds in a worker of the stock loader."""
    seed = config.seed + worker
    torch_private.set_worker_info(
        id=worker, num_workers=config.workers, seed=seed, dataset=config.dataset
    )
    torch.set_num_threads(1)
    random.seed(seed)
    torch.manual_seed(seed)
    if generators.numpy:
        generators.numpy.random.seed(torch_private.numpy_seed_for(config.seed, worker))


class _Runner:
    def __init__(self, seat: Seat, worker_args: WorkerArgs, args: LoaderArgs) -> None:
        self._seat, self._staging, self._sending = seat, args.staging, 0
        config = self._config = args.config() if callable(args.config) else args.config
        options, worker = worker_args.options, args.first_id + worker_args.seat
        encoding = EncoderOptions(reducers=options.reducers, sends_main=options.sends_main)
        self._batches = Batches(worker_args.results._channel, encoding)
        _act_as_torchs(worker, config)
        stacking.hook()
        self._maker: Maker
        if config.is_stream:
            tracker = Tracker(config.roots(), is_alone=True)
            to_bytes = functools.partial(dumps, options=options.encoding())
            self._maker = ShardReader(config, seat, tracker, to_bytes)
        else:
            self._maker = IndexedMaker(config, seat)
        seat.time_set_up()
        self._setup_error = self._run_worker_init_fn(worker)
        if isinstance(self._maker, IndexedMaker) and config.worker_init_fn is not None:
            self._maker.seeder.agree(worker, args.seeds)

    def _run_worker_init_fn(self, worker: int) -> Any:
        try:
            self._config.shard_pipes(worker)
            if self._config.worker_init_fn is not None:
                self._config.worker_init_fn(worker)
        except Exception:
            return capture("in worker_init_fn")
        return None

    def run_next(self) -> bool:
        """A call for each job, so that the worker holds nothing of one as it waits for the next."""
        if (job := self._seat.next_job()) is None:
            return False
        maker = self._maker
        try:
            slot, arguments = decode_job(job) if type(job) is Message else job
            if arguments is None:
                self._batches.send(None, self._reply)
                return False
            if self._setup_error is not None:
                reply = failure(self._setup_error, is_empty=self._config.is_stream)
            else:
                reply = maker.make(arguments) if slot is None else self._make_in(slot, arguments)
        except Exception:
            reply = failure(capture("as it began a batch"))
        if self._seat.is_inherited():
            sys.exit()  # The dataset forked, and this is its child.
        began, answer = monotonic_ns(), (reply, maker.loading, maker.collating, self._sending)
        try:
            self._send_when_there_is_room(answer)
        except Exception:
            self._send_around(answer, None, BatchStatus(error=capture("as it sent a batch")))
        maker.loading, maker.collating, self._sending = 0, 0, monotonic_ns() - began
        return True

    def _make_in(self, slot: tuple[int, int], arguments: tuple[Any, ...]) -> Reply:
        assert self._staging is not None
        filler = self._staging.filler(*slot)
        # Any other function might keep what it has stacked, and the slot will be used again.
        is_safe = self._config.collate_fn is torch.utils.data.default_collate
        self._maker.stacks_in = filler.allocate if is_safe else None
        try:
            batch, status, place = self._maker.make(arguments)
        finally:
            self._maker.stacks_in = None
        return filler.stage(batch), status, place

    def _reply(self, encoder: Encoder[Message], answer: object) -> None:
        if not self._seat.encode_and_reply(encoder.native, answer):
            self._seat.reply(encoder.encode_declined(answer, None))

    def _send_when_there_is_room(self, answer: _Answer) -> None:
        may_come = True
        while True:
            try:
                self._batches.send(answer, self._reply)
                return
            except SharedMemoryError as error:
                why = str(error)
            if not may_come:
                # No room could come even before that try, so the loop has let go of all it will.
                batch, status, _ = answer[0]
                status = dataclasses.replace(status or BatchStatus(), no_room=why)
                self._send_around(answer, batch, status)
                return
            may_come = self._seat.wait_for_room()

    def _send_around(self, answer: _Answer, batch: Any, status: BatchStatus) -> None:
        """Sends `answer` around the arena, with this batch and status in place of its own."""
        (_, _, place), *times = answer
        self._seat.reply(self._batches.around_the_arena(((batch, status, place), *times)))
