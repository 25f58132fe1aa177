"""`DataLoader`: its arguments and its methods."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from .._contexts.context import Context, get_context
from . import frameworks, samplers, stock_context
from .report import LoaderReport
from .run import Extras, Run
from .tuned import STREAM_NEEDS_A_NUMBER, AutoWorkers

T_co = TypeVar("T_co", covariant=True)

_STOCK_CONTEXT: Any = vars(torch.utils.data.DataLoader)["multiprocessing_context"]
#: Where `num_workers` is among the arguments that follow the dataset.
_NUM_WORKERS = 4


def _as_number(num_workers: Any) -> Any:
    if isinstance(num_workers, str) and num_workers != "auto":
        raise ValueError(f'num_workers must be a number or "auto", not {num_workers!r}')
    return AutoWorkers() if isinstance(num_workers, str) else num_workers


class Surviving(torch.utils.data.DataLoader[T_co]):
    """Our way of iterating, for any subclass of torch's loader. `adoption` mixes it in."""

    @property
    def _run(self) -> Run:
        run: Run | None = vars(self).get("_pq_run")
        if run is None or run.pid != os.getpid():
            run = vars(self)["_pq_run"] = Run(run.history if run else None)
        return run

    def _extras(self) -> Extras:
        return Extras()

    @property
    def multiprocessing_context(self) -> Context | None:
        if not self.num_workers:
            return None
        given = _STOCK_CONTEXT.fget(self)
        ours = stock_context.in_place_of_own(given)
        return ours if isinstance(ours, Context) else get_context(ours.get_start_method())

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        # Unlike torch, it lets a program with a context turn its workers off.
        _STOCK_CONTEXT.fset(self, context if self.num_workers else None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _as_number(value) if name == "num_workers" else value)

    def check_worker_number_rationality(self) -> None:
        """torch's warning of more workers than cores, which `"auto"` is spared."""
        if not isinstance(self.num_workers, AutoWorkers):
            super().check_worker_number_rationality()

    @property
    def _iterator(self) -> None:
        return None

    @_iterator.setter
    def _iterator(self, _: object) -> None:
        """This is how Lightning and others make torch's loader drop its persistent workers."""
        if (run := self._run).workers is not None and not run.workers.is_closed:
            run.end_workers("its workers have been ended")
            run.history.forget_workers()

    def __iter__(self) -> Iterator[T_co]:  # type: ignore[override]
        return self._run.begin(self, self._extras())

    def __len__(self) -> int:
        # A framework may have been imported since this loader was made, and asks for this first.
        frameworks.attach()
        return super().__len__()

    def __copy__(self) -> Any:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _pq_run=Run(self._run.history.copy()))
        return other

    def report(self) -> LoaderReport:
        """How the latest epoch has gone so far: the waits, the workers' time and the incidents."""
        return self._run.report(self)


class Resumable(Surviving[T_co]):
    """For a loader whose batches reach the loop as we give them, so that we know where that is."""

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, for `load_state_dict`. Batches that were only prefetched are not done.

        It is made of plain values, which `torch.load` reads with its defaults.

        Raises:
            RuntimeError: It is a framework's copy of this loader that has been running.
        """
        return self._run.state(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from `state`, with the batches that the loop had not had.

        If the loop had come to the end of an epoch and left it, that is all of the next epoch.

        Raises:
            ValueError: It is no such state, or is from the middle of an epoch that this loader
                would not repeat. If the cause is the sampler, it is the iteration that raises.
        """
        self._run.load(self, state)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next epoch's order and seed follow from `epoch` and from torch's first seed.

        The Hugging Face Trainer calls this, and resumes without a state. It also tells the sampler
        and the dataset, if they have such a method.
        """
        self._run.history.chosen_epoch = operator.index(epoch)
        for part in *samplers.chain_of(self), self.dataset:
            if callable(tell := getattr(part, "set_epoch", None)):
                tell(epoch)


class DataLoader(Resumable[T_co]):
    """torch's `DataLoader`, which finishes its epoch when a worker dies, and can be resumed.

    The order of samples is the stock loader's. For an indexed dataset, its random numbers depend on
    the seed, the epoch, the rank and the batch alone. A stream's are the stock loader's.

    Args:
        dataset: As for torch's loader.
        args, kwargs: All the other arguments of torch's loader. Its `timeout` is the most seconds
            that a worker may spend on one batch, after which it is replaced as if it had died.
            For an indexed dataset, `num_workers="auto"` adds workers while the loop waits.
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
        args = tuple(_as_number(it) if at == _NUM_WORKERS else it for at, it in enumerate(args))
        if "num_workers" in kwargs:
            kwargs["num_workers"] = _as_number(kwargs["num_workers"])
        super().__init__(dataset, *args, **kwargs)
        if isinstance(self.num_workers, AutoWorkers) and isinstance(dataset, IterableDataset):
            raise ValueError(STREAM_NEEDS_A_NUMBER)

    def _extras(self) -> Extras:
        device = None if self.device is None else torch.device(self.device)  # It may be assigned.
        return Extras(self.retries, self.skip_bad_samples, device, self.direct_bytes)
