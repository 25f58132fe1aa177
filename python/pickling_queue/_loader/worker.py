"""The life of a loader's worker.

A job's pickle is `(its number, a slot or None, the arguments of Maker.make)`.
"""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import random
import sys
import time
from pickle import loads
from time import monotonic_ns
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker

from .._data import stacking
from .._data.sending import LOOK_EVERY, BatchEncoder
from .._errors import SharedMemoryError
from .._pickling.handover import Shared
from .._workers import worker as pool_worker
from . import generators, makers
from .activity import ANY_JOB, BEGAN, JOB, NO_JOB, NO_PLACE, PLACE, SENDING, SETTING_UP, Activity
from .makers import Recipe, Remarks, Reply
from .staging import StagingFile


def serve(
    kit: pool_worker.Kit, worker: int, recipe: Recipe, table: Shared, staging: StagingFile | None
) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    pool_worker.detach(kit, parent.sentinel)
    runner = _Runner(kit, worker, recipe, Activity(memoryview(table.block)), staging)
    try:
        while runner.run_next():
            pass
    except makers.OutOfStep:
        sys.exit(1)


def _act_as_torchs(worker: int, recipe: Recipe) -> None:
    """Sets up what a dataset or a `worker_init_fn` finds in a worker of the stock loader."""
    seed = recipe.seed + worker
    vars(torch_worker)["_worker_info"] = torch_worker.WorkerInfo(
        id=worker, num_workers=recipe.workers, seed=seed, dataset=recipe.dataset
    )
    torch.set_num_threads(1)
    random.seed(seed)
    torch.manual_seed(seed)
    if generators.numpy:
        generators.numpy.random.seed(torch_worker._generate_state(recipe.seed, worker))  # type: ignore[no-untyped-call]


class _Runner:
    def __init__(
        self,
        kit: pool_worker.Kit,
        worker: int,
        recipe: Recipe,
        activity: Activity,
        staging: StagingFile | None,
    ) -> None:
        self._activity, self._row, self._staging = activity, activity.rows[worker], staging
        self._pid, self._recipe, self._setup_error = os.getpid(), recipe, None
        self._row[JOB], self._row[BEGAN] = SETTING_UP, monotonic_ns()
        _act_as_torchs(worker, recipe)
        stacking.hook()
        try:
            self._maker = makers.maker_for(recipe, self._row, worker)
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(worker)
        except Exception:
            self._setup_error = makers.capture("in worker_init_fn")
        options = kit.options
        self._encoder = BatchEncoder(kit.results._channel, options.reducers, options.sends_main)
        self._row[JOB] = self._row[BEGAN] = NO_JOB
        self._seat = pool_worker.take_seat(kit)

    def run_next(self) -> bool:
        """A call for each job, so that the worker holds nothing of one as it waits for the next."""
        if (message := self._seat.next_job()) is None:
            return False
        row = self._row
        row[PLACE] = NO_PLACE
        try:
            job = loads(message) if type(message) is bytes else pool_worker.decode_job(message)
            row[JOB], slot, arguments = job
            reply = self._make(arguments) if slot is None else self._make_in(slot, arguments)
        except Exception:
            reply = None, Remarks(error=makers.capture("as it began a batch"))
        if os.getpid() != self._pid:
            sys.exit()  # The dataset forked, and this is its child.
        row[BEGAN], began = 0, monotonic_ns()
        self._send(reply)
        row[SENDING] += monotonic_ns() - began
        row[JOB] = NO_JOB
        return True

    def _make(self, arguments: tuple[Any, ...]) -> Reply:
        if self._setup_error is not None:
            return None, Remarks(error=self._setup_error, is_empty=self._recipe.is_stream)
        return self._maker.make(*arguments)

    def _make_in(self, slot: tuple[int, int], arguments: tuple[Any, ...]) -> Reply:
        assert self._staging is not None
        filler = self._staging.filler(*slot)
        # Any other function might keep what it has stacked, and the slot will be used again.
        is_safe = self._recipe.collate_fn is torch.utils.data.default_collate
        self._maker.stacks_in = filler.allocate if is_safe else None
        try:
            batch, remarks = self._make(arguments)
        finally:
            self._maker.stacks_in = None
        return filler.stage(batch), remarks

    def _send(self, reply: Reply) -> None:
        try:
            self._send_when_there_is_room(reply)
        except Exception:
            error = makers.capture("as it sent a batch")
            self._encoder = self._encoder.after_failure()
            self._seat.reply(self._encoder.encode_around((None, Remarks(error=error))), False)

    def _send_when_there_is_room(self, reply: Reply) -> None:
        is_awaited = False
        while True:
            try:
                self._seat.reply(self._encoder.encode(reply, None), False)
                self._encoder.loans.clear()
                return
            except SharedMemoryError as error:
                self._encoder, why = self._encoder.after_failure(), str(error)
            if is_awaited:
                # It was so before that try, so the loop had let go of all that it will.
                remarks = dataclasses.replace(reply[1] or Remarks(), no_room=why)
                self._seat.reply(self._encoder.encode_around((reply[0], remarks)), False)
                return
            if not (is_awaited := self._is_awaited()):
                time.sleep(LOOK_EVERY)

    def _is_awaited(self) -> bool:
        """Whether the loop waits for this job, or for one that no worker is free to begin."""
        wanted = self._activity.wanted[0]
        if wanted in (NO_JOB, ANY_JOB, self._row[JOB]):
            return wanted != NO_JOB
        return self._activity.row_with(wanted) is None
