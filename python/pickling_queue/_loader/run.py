"""What a loader has besides its arguments, in one process: its history, epoch and workers."""

from __future__ import annotations

import copy
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import util
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .._private import torch as torch_private
from .._workers.driver import JobLimits
from . import generators, samplers, states
from .budget import Budget
from .caching import caches_in
from .conditions import Tracker
from .epoch import Epoch, EpochSettings
from .history import History, Opening
from .in_process import IndexedInProcess, InProcess, StreamInProcess
from .indexed import IndexedEpoch
from .makers import BatchConfig
from .report import LoaderReport
from .staging import Slots
from .streaming import StreamEpoch
from .transfers import Transfers
from .tuned import STREAM_NEEDS_A_NUMBER, AutoWorkers, TunedEpoch
from .tuner import Tuner
from .workers import Workers


@dataclass
class Extras:
    """The arguments that torch's loader lacks."""

    retries: int = 3
    skip_bad_samples: bool = False
    device: torch.device | None = None
    direct_bytes: int = 0


class Run:
    """A run does not refer to its loader, so that a loader which is dropped ends its workers."""

    def __init__(self, history: History | None = None, source: Run | None = None) -> None:
        """This loader was made with the attributes of another, if there is a `source`."""
        self.history, self._source, self.pid = history or History(), source, os.getpid()
        #: Whether it takes the place of that one, and was not just given some of its settings.
        self.is_copy = False
        #: The latest epoch, and the state that it was begun from, if any.
        self._epoch: Epoch | None = None
        self._begun_from: dict[str, Any] | None = None
        #: The latest epoch of a loader that was made from this one, if that has come since.
        self._epoch_of_copy: Epoch | None = None
        #: The workers that are kept between epochs.
        self.workers: Workers | None = None
        self.slots: Slots | None = None
        #: With `num_workers="auto"`, what the epochs so far have learnt.
        self._tuner: Tuner | None = None
        #: Watches a stream that is read with no workers.
        self._tracker: Tracker | None = None
        #: Whether the latest epoch's copies of a stream serve the next one too.
        self._keeps_stream = False
        #: Whether the next iteration is to give nothing and change nothing.
        self.skips_iteration = False
        #: For a framework that reads ahead: the states from before the latest batches.
        self.recent: deque[dict[str, Any]] | None = None
        #: What such a framework would have saved as it ended its training.
        self.kept_states: dict[str, Any] | None = None

    def __del__(self, is_exiting: Callable[[], bool] = util.is_exiting) -> None:
        # At the program's end, multiprocessing has ended the workers, which are daemons.
        if self.workers is not None and not is_exiting():
            self.workers.close()

    def __reduce__(self) -> Any:
        """A copy has the same history, but not the workers or the epoch that is under way."""
        return Run, (self.history.copy(),)

    def begin(self, loader: DataLoader[Any], extras: Extras) -> Iterator[Any]:
        if self.skips_iteration:
            self.skips_iteration = False
            return iter(())
        history, source, last = self.history, self._source if self.is_copy else None, self._epoch
        if source is not None and (given := source.history.loaded) is not None:
            self.load(loader, given)
            source.history.loaded = None
        # An epoch that was begun from a state, and dropped with nothing taken, has not used it up.
        elif self._begun_from and last and not (last.was_asked or history.loaded):
            self.load(loader, self._begun_from)
        if last is not None and loader.persistent_workers:
            last.close("a later one has taken over its persistent workers")
        state = history.loaded
        origins = state["origins"] if state else self._origins()
        try:
            epoch = self._start_epoch(loader, extras, origins)
        except BaseException:
            # Trying again must neither start afresh nor pass over an epoch.
            history.loaded = state
            history.end_start(loader, origins, is_undone=state is None)
            raise
        history.end_start(loader, origins, is_undone=False)
        self._epoch, self._begun_from, self._epoch_of_copy = epoch, state, None
        if source is not None:
            source._epoch_of_copy = epoch
        return _Iterator(loader, self, epoch)

    def _start_epoch(self, loader: DataLoader[Any], extras: Extras, origins: Any) -> Epoch:
        if loader.num_workers and loader.prefetch_factor == 0:
            raise ValueError("prefetch_factor must be greater than 0")
        tuner = self._tuner_for(loader)
        opening = self.history.begin(loader)
        config = _config(loader, extras, opening)
        settings = EpochSettings(
            workers=loader.num_workers,
            prefetch=(loader.prefetch_factor or 2) if loader.num_workers else 0,
            in_order=getattr(loader, "in_order", True),
            skips=extras.skip_bad_samples,
            is_persistent=loader.persistent_workers,
        )
        epoch: Epoch
        if config.is_stream:
            if len(origins or ()) != (shards := max(loader.num_workers, 1)):
                origins = [states.FIRST_ORIGIN] * shards
            progress = opening.progress or {"shards": [{"origin": it} for it in origins]}
            epoch = StreamEpoch(settings, config, opening.pipe_seed, progress)
        else:
            passed_over = samplers.passed_over(samplers.chain_of(loader))
            drawing = opening.sampler, self.history.own
            arguments = settings, config, *drawing, opening.seed, passed_over
            epoch = IndexedEpoch(*arguments) if tuner is None else TunedEpoch(tuner, *arguments)
            if opening.progress is not None:
                epoch.resume(opening.progress, is_checked=opening.is_own)
        transfers, caches = self._transfers(loader, extras), caches_in(loader.dataset)
        makers = self._workers(loader, extras, config) or self._in_process(config, opening)
        epoch.start(makers, transfers, caches)
        self._keeps_stream = config.is_stream and config.keeps_dataset
        return epoch

    def _tuner_for(self, loader: DataLoader[Any]) -> Tuner | None:
        if not isinstance(loader.num_workers, AutoWorkers):
            self._tuner = None
        elif isinstance(loader.dataset, IterableDataset):
            raise ValueError(STREAM_NEEDS_A_NUMBER)
        elif self._tuner is None:
            self._tuner = Tuner(loader.num_workers, loader.prefetch_factor or 2, Budget.now())
        return self._tuner

    def _origins(self) -> list[dict[str, Any]] | None:
        epoch = self._epoch
        return epoch.next_origins() if self._keeps_stream and type(epoch) is StreamEpoch else None

    def _transfers(self, loader: DataLoader[Any], extras: Extras) -> Transfers | None:
        if extras.device is not None:
            transfers = Transfers.to(extras.device)
            if extras.direct_bytes and loader.num_workers and self.slots is None:
                self.slots = Slots(extras.direct_bytes)
            return transfers
        if not loader.pin_memory:
            return None
        if (pinning := Transfers.to_pinned_memory()) is None:
            warnings.warn("pin_memory has no effect, since there is no accelerator", stacklevel=5)
        return pinning

    def _workers(
        self, loader: DataLoader[Any], extras: Extras, config: BatchConfig
    ) -> Workers | None:
        if (context := loader.multiprocessing_context) is None:
            return None
        if self.workers is not None and not self.workers.is_closed:
            return self.workers
        limits = JobLimits(extras.retries, float(loader.timeout) or None, retries_timeouts=True)
        count = None if self._tuner is None else self._tuner.workers
        workers = Workers(config, count, context, limits, self.slots)
        self.workers = workers if loader.persistent_workers else None
        return workers

    def _in_process(self, config: BatchConfig, opening: Opening) -> InProcess:
        if not config.is_stream:
            return IndexedInProcess(config)
        self._tracker = self._tracker or Tracker(config.roots(), is_alone=False)
        copies = self.history.own
        if opening.progress and opening.progress["shards"][0].get("version_1"):
            copies = generators.Swapped(generators.states_of(generators.GLOBAL))
        return StreamInProcess(config, self._tracker, copies)

    def state(self, loader: DataLoader[Any]) -> dict[str, Any]:
        if self._epoch_of_copy is not None:
            raise RuntimeError(
                "this loader does not know where the loop is, since a framework runs a copy of it; "
                "call state_dict on that, such as on what accelerator.prepare has returned"
            )
        has_ended = self._epoch is not None and self._epoch.has_ended
        return self.state_of_next_epoch(loader) if has_ended else self.state_of_rest(loader)

    def state_of_rest(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """For what is left of the latest epoch, even if that is nothing."""
        if self._epoch is None or self.history.loaded is not None:
            return self.state_of_next_epoch(loader)
        return self.history.within_epoch(self._epoch.progress())

    def state_of_next_epoch(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """For what the next iteration would give."""
        if self.history.loaded is not None:
            return copy.deepcopy(self.history.loaded)
        return self.history.before_epoch(loader, self._origins())

    def load(self, loader: DataLoader[Any], state: dict[str, Any]) -> None:
        self.history.load(loader, state)
        self._epoch_of_copy = None
        if loader.persistent_workers:
            self.end_workers("another state has been loaded")
        self._tracker = None

    def end_workers(self, why: str) -> None:
        if self._epoch is not None:
            self._epoch.close(why)
        if self.workers is not None:
            self.workers.close()
        self._keeps_stream = False

    def report(self, loader: DataLoader[Any]) -> LoaderReport:
        epoch = self._epoch_of_copy or self._epoch
        if epoch is not None:
            return epoch.report()
        is_auto = isinstance(loader.num_workers, AutoWorkers)
        return LoaderReport(workers=0 if is_auto else loader.num_workers, is_auto=is_auto)


def _config(loader: DataLoader[Any], extras: Extras, opening: Opening) -> BatchConfig:
    return BatchConfig(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        is_stream=isinstance(loader.dataset, IterableDataset),
        is_batched=torch_private.is_batched(loader),
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        skips=extras.skip_bad_samples,
        worker_init_fn=loader.worker_init_fn,
        workers=int(loader.num_workers),
        keeps_dataset=loader.persistent_workers or not loader.num_workers,
        seed=opening.workers_seed,
        rank=samplers.process_rank(),
    )


class _Iterator(torch_private.BaseIterator):  # type: ignore[misc]
    """The run keeps the epoch, for its state. So the end of this object closes the epoch.

    The class has nothing of its base class but the name, by which Lightning knows not to pickle it.
    """

    def __init__(self, loader: DataLoader[Any], run: Run, epoch: Epoch) -> None:
        self._loader, self._run, self._epoch = loader, run, epoch

    def __del__(self, is_exiting: Callable[[], bool] = util.is_exiting) -> None:
        if not is_exiting():
            self._epoch.close("its iterator is gone")

    def __next__(self) -> Any:
        try:
            if (recent := self._run.recent) is None:
                return self._epoch.next()
            before, batch = self._run.state_of_rest(self._loader), self._epoch.next()
            recent.append(before)
            return batch
        except StopIteration as error:
            if self._epoch.has_ended:
                raise
            # It is from the program's own code, and would pass for the epoch's end.
            raise RuntimeError(f"a batch has failed with {error!r}") from error

    def __len__(self) -> int:
        return len(self._loader)

    def _shutdown_workers(self) -> None:
        """Programs call this private method of torch's iterator to end its workers."""
        self._epoch.close("its workers have been ended")
        torch_private.forget_iterator(self._loader)
