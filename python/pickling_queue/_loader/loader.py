"""`DataLoader`: its arguments and its methods."""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Callable
from multiprocessing import util
from typing import Any, Self, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from .._contexts.context import Context, get_context, in_place_of
from .._data import torch_install
from .._pickling.reducers import Reducers
from . import samplers
from .epoch import Epoch, Terms
from .history import History, Opening
from .indexed import IndexedEpoch
from .makers import Recipe
from .report import LoaderReport
from .staging import Slots
from .streaming import StreamEpoch
from .transfers import Transfers
from .workers import Here, Workers

T_co = TypeVar("T_co", covariant=True)

_STOCK_CONTEXT: Any = vars(torch.utils.data.DataLoader)["multiprocessing_context"]


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, which finishes its epoch when a worker dies, and can be resumed.

    The order of samples is the stock loader's. For an indexed dataset, the random numbers that
    torch, NumPy and `random` give it depend on the seed, the epoch and the batch alone.

    Args:
        dataset: As for torch's loader.
        args, kwargs: All the other arguments of torch's loader. Its `timeout` is the most seconds
            that a worker may spend on one batch, after which it is replaced as if it had died.
        device: Batches arrive on this device. They are copied there ahead of the loop.
        direct_bytes: For a CUDA device, how much memory may be registered with CUDA for workers to
            write batches in, which saves a copy. This path has not been run on a GPU.
        retries: How often a batch is made again after the same sample has cost it a worker.
        skip_bad_samples: Whether to leave out a sample that raises or uses up its retries, and
            list it in `report`. Otherwise the loop gets an error that names it.

    Raises:
        ValueError: An argument is out of range, or torch's loader would refuse it.

    >>> loader = pq.DataLoader(range(6), batch_size=2, num_workers=2)
    >>> next(iter(loader))
    tensor([0, 1])
    >>> loader.load_state_dict(loader.state_dict())
    >>> list(loader)
    [tensor([2, 3]), tensor([4, 5])]
    """

    __module__ = "pickling_queue"

    def __init__(
        self,
        dataset: Dataset[T_co],
        *args: Any,
        device: torch.device | str | int | None = None,
        direct_bytes: int = 0,
        retries: int = 3,
        skip_bad_samples: bool = False,
        **kwargs: Any,
    ) -> None:
        for name, count in ("retries", retries), ("direct_bytes", direct_bytes):
            if operator.index(count) < 0:
                raise ValueError(f"{name} must be at least 0, not {count}")
        # Frameworks make a loader again from the attributes that are named as its arguments are.
        self.device = None if device is None else torch.device(device)
        self.direct_bytes, self.retries = direct_bytes, retries
        self.skip_bad_samples = skip_bad_samples
        if direct_bytes and getattr(self.device, "type", None) != "cuda":
            raise ValueError(f"direct_bytes needs a CUDA device, and device is {device}")
        self._run = _Run(History())
        super().__init__(dataset, *args, **kwargs)

    @property
    def multiprocessing_context(self) -> Context | None:
        """Ours, so that a framework which makes a stock loader from this one still gets that."""
        if not self.num_workers:
            return None
        given = _STOCK_CONTEXT.fget(self)
        ours = torch_install.chosen_for(given) or in_place_of(given, Reducers())
        return ours if isinstance(ours, Context) else get_context(ours.get_start_method())

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        # Unlike torch, it lets a program with a context turn its workers off.
        _STOCK_CONTEXT.fset(self, context if self.num_workers else None)

    def __iter__(self) -> _Iterator:  # type: ignore[override]
        run, state = self._own_run(), None
        if self.persistent_workers and run.epoch is not None:
            run.epoch.close("a later one has taken over its persistent workers")
        # An epoch that was begun from a state, and dropped with nothing taken, has not used it up.
        if run.begun_from and run.epoch and not (run.epoch.was_asked or run.history.is_resuming):
            self.load_state_dict(run.begun_from)
        if run.history.is_resuming:
            state = self.state_dict()
        try:
            opening = run.history.begin(self, self.num_workers > 0)
            recipe = self._recipe(opening)
            epoch = self._epoch(opening, recipe)
            transfers = self._transfers(run)
            epoch.start(self._workers(run, recipe), transfers)
        except BaseException:
            if state is not None:
                run.history.reload(state)
            raise
        run.epoch, run.begun_from = epoch, state
        return _Iterator(self, epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, for `load_state_dict`. Batches that were only prefetched are not done.

        It is a few kilobytes of plain values, which `torch.load` reads with its defaults.
        """
        epoch, history = self._run.epoch, self._run.history
        if epoch is None or epoch.has_ended or history.is_resuming:
            return history.save(self, None)
        # Lightning counts an epoch's batches, and so never asks for the one that would end it. It
        # would take what is left of such an epoch, which is nothing, for the whole of the next.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not (caller.endswith("combined_loader") and epoch.batches_done() == self._length()):
            return history.save(self, epoch.progress())
        # It also starts the first epoch after a resume before it calls `set_epoch`.
        if (state := history.save(self, None))["sampler_epoch"] is not None:
            state["sampler_epoch"] += 1
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from `state`, with the batches that the loop had not had.

        If the loop had come to the end of an epoch and left it, that is all of the next epoch.

        Raises:
            ValueError: It is no such state, or is from the middle of an epoch that this loader
                would not repeat. If the cause is the sampler, it is the iteration that raises.
        """
        run = self._own_run()
        run.history.load(self, state)
        if self.persistent_workers:
            run.end_workers("another state has been loaded")

    def report(self) -> LoaderReport:
        """How the latest epoch has gone so far: the waits, the workers' time and the incidents."""
        epoch = self._run.epoch
        return LoaderReport(workers=self.num_workers) if epoch is None else epoch.report()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same history, but not the workers or the epoch that is under way."""
        return vars(self) | {"_run": _Run(self._run.history.copy())}

    def _length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def _own_run(self) -> _Run:
        if self._run.pid != os.getpid():
            self._run = _Run(self._run.history)
        return self._run

    def _recipe(self, opening: Opening) -> Recipe:
        return Recipe(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            is_stream=isinstance(self.dataset, IterableDataset),
            is_batched=self._auto_collation,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            skips=self.skip_bad_samples,
            worker_init_fn=self.worker_init_fn,
            workers=self.num_workers,
            seed=opening.workers_seed,
            rank=samplers.process_rank(),
        )

    def _epoch(self, opening: Opening, recipe: Recipe) -> Epoch:
        if self.num_workers and self.prefetch_factor == 0:
            raise ValueError("prefetch_factor must be greater than 0")
        terms = Terms(
            seed=opening.seed,
            workers=self.num_workers,
            prefetch=(self.prefetch_factor or 2) if self.num_workers else 0,
            in_order=getattr(self, "in_order", True),
            retries=self.retries,
            skips=self.skip_bad_samples,
            is_persistent=self.persistent_workers,
        )
        if recipe.is_stream:
            return StreamEpoch(terms, opening.pipe_seed, opening.progress)
        epoch = IndexedEpoch(terms, recipe, opening.sampler, self._run.history.own)
        if opening.progress is not None:
            epoch.resume(opening.progress, is_checked=opening.is_own)
        return epoch

    def _transfers(self, run: _Run) -> Transfers | None:
        if self.device is not None:
            transfers = Transfers.to(self.device)
            if self.direct_bytes and self.num_workers and run.slots is None:
                run.slots = Slots(self.direct_bytes)
            return transfers
        if not self.pin_memory:
            return None
        if (pinning := Transfers.to_pinned_memory()) is None:
            warnings.warn("pin_memory has no effect, since there is no accelerator", stacklevel=3)
        return pinning

    def _workers(self, run: _Run, recipe: Recipe) -> Workers | Here:
        if (context := self.multiprocessing_context) is None:
            return Here(recipe)
        if run.workers is not None and not run.workers.is_closed:
            return run.workers
        workers = Workers(recipe, context, self.timeout, self.retries, run.slots)
        if self.persistent_workers:
            run.workers = workers
        return workers


class _Run:
    """What a loader has besides its arguments, in one process."""

    def __init__(self, history: History) -> None:
        self.history, self.pid = history, os.getpid()
        #: The latest.
        self.epoch: Epoch | None = None
        #: The state that this was begun from, if any.
        self.begun_from: dict[str, Any] | None = None
        #: Persistent ones.
        self.workers: Workers | None = None
        self.slots: Slots | None = None

    def __del__(self, is_exiting: Callable[[], bool] = util.is_exiting) -> None:
        # At the program's end, multiprocessing has ended the workers, which are daemons.
        if self.workers is not None and not is_exiting():
            self.workers.close()

    def end_workers(self, why: str) -> None:
        if self.epoch is not None:
            self.epoch.close(why)
        if self.workers is not None:
            self.workers.close()


class _Iterator:
    """The loader keeps the epoch, for its state. So it is this object whose end closes that."""

    def __init__(self, loader: DataLoader[Any], epoch: Epoch) -> None:
        self._loader, self._epoch = loader, epoch

    def __del__(self, is_exiting: Callable[[], bool] = util.is_exiting) -> None:
        if not is_exiting():
            self._epoch.close("its iterator is gone")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._epoch.next()

    def __len__(self) -> int:
        return len(self._loader)
