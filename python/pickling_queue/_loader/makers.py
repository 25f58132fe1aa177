"""Making batches, in a worker or else in the loop's own process."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any, Protocol, TypeAlias

import torch
from torch.utils.data import Dataset, get_worker_info

from .._private.torch import ExceptionWrapper
from .._torch_workers import stacking
from . import held
from .generators import restore, states_of
from .indices import copy_of, part_of
from .seeds import Seeder

#: An object's own `__dict__`, and an earlier copy of it.
_Attributes: TypeAlias = tuple[dict[str, Any], dict[str, Any]]


@dataclass
class BatchConfig:
    """All that batches are made from."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_stream: bool
    #: Whether `collate_fn` gets a list of samples, and not one.
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    skips: bool
    worker_init_fn: Callable[[int], object] | None
    workers: int
    #: Whether a copy of the dataset serves the next epoch too.
    keeps_dataset: bool
    #: A worker's seed is this plus its id.
    seed: int
    #: This process's rank, and how many there are.
    rank: tuple[int, int]

    def roots(self) -> dict[str, Any]:
        """What `held` searches. Stored states have these names."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def shard_pipes(self, worker: int) -> None:
        data, (rank, ranks) = torch.utils.data, self.rank
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            shards = max(self.workers, 1) * ranks
            data.graph_settings.apply_sharding(self.dataset, shards, worker * ranks + rank)


@dataclass
class BatchStatus:
    """What is out of the ordinary about a batch. Most batches have no status."""

    #: What the loop is to raise: an exception, or from a worker torch's wrapper for one.
    error: Any = None
    #: The samples that were left out, each with its cause.
    skipped: list[tuple[Any, str]] = field(default_factory=list)
    #: Whether there is no batch: all of it was skipped, or for a stream, the shard has ended.
    is_empty: bool = False
    #: Why it had to be sent around the arena.
    no_room: str | None = None

    #: For a stream: whether its shard has ended in this batch.
    is_last: bool = False
    #: How a replay has differed from the batches that the loop has had.
    difference: str | None = None
    #: The stream's condition at the start of this pass, and at its end.
    at_start: dict[str, Any] | None = None
    at_end: dict[str, Any] | None = None


#: A batch, its status, and for a stream what `ShardReader.make` says of its place.
Reply: TypeAlias = "tuple[Any, BatchStatus | None, Any]"


def failure(error: Any, *, is_empty: bool = False) -> Reply:
    return None, BatchStatus(error=error, is_empty=is_empty), None


def capture(doing: str) -> Any:
    """The exception that is being handled, as `BatchStatus.error`."""
    error, worker = sys.exception(), get_worker_info()
    assert error is not None
    if worker is None:
        error.add_note(f"This was raised in a DataLoader, {doing}.")
        return error
    where = f"in DataLoader worker process {worker.id}, {doing}"
    return ExceptionWrapper((type(error), error, error.__traceback__), where)


def cause_of(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


class BadSample(Exception):
    """Carries what `capture` gave."""


class Watched(Protocol):
    """What a maker tells the engine, through its worker's seat."""

    def restart_clock(self) -> None: ...
    def places(self, items: list[Any], /) -> Iterator[Any]: ...


class Maker:
    def __init__(self, config: BatchConfig, seat: Watched) -> None:
        self._config, self._seat = config, seat
        #: Gives the memory that tensors are stacked in, in preference to the arena.
        self.stacks_in: Callable[[int], Any] | None = None
        #: The nanoseconds spent on each since its user last set them to zero.
        self.loading = self.collating = 0

    def make(self, job: tuple[Any, ...]) -> Reply:
        raise NotImplementedError

    def _collate(self, samples: Any, began: int) -> Any:
        loaded = monotonic_ns()
        samples = samples if self._config.is_batched else samples[0]
        if self.stacks_in is None:
            batch = self._config.collate_fn(samples)
        else:
            batch = stacking.default_collate_into(self.stacks_in, samples)
        self.loading += loaded - began
        self.collating += monotonic_ns() - loaded
        return batch


class IndexedMaker(Maker):
    def __init__(self, config: BatchConfig, seat: Watched) -> None:
        super().__init__(config, seat)
        self.seeder, self._is_first = Seeder(config.roots()), True

    def make(self, job: tuple[Any, ...]) -> Reply:
        """A job has the batch's number, an `EpochSeed`'s fields, the batch's number for seeding,
        its indices, and whether to try `__getitems__` on each of those alone first."""
        if not self._is_first:
            return self._make(job)
        states, datasets = states_of(self.seeder.held), self._datasets()
        reply = self._make(copy_of(job))
        # A dataset may draw something at its first use that all workers must agree on, or make its
        # generator then. Neither may follow from whichever batch came first.
        if has_set_up := any(_has_new_parts(*it) for it in datasets):
            datasets = _put_back(datasets)
            restore(self.seeder.held, states)
            if (status := self._make(copy_of(job), seeds=False)[1]) and status.error:
                _put_back(datasets)  # It cannot be set up twice.
        if self.seeder.search() or has_set_up:
            reply = self._make(job)
        self._is_first = False
        return reply

    def _datasets(self) -> list[_Attributes]:
        """There are none unless there is a generator to draw from."""
        found = held.objects_in(self._config.roots()) if self.seeder.held else ()
        datasets = (it for path, it in found if path == "dataset" or isinstance(it, Dataset))
        return [(it, dict(it)) for it in map(held.attributes_of, datasets)]

    def _make(self, job: tuple[Any, ...], seeds: bool = True) -> Reply:
        batch, epoch, number, indices, probes = job
        config, began = self._config, monotonic_ns()
        skipped: list[tuple[Any, str]] = []
        try:
            if seeds:
                self.seeder.seed(epoch, number)
            if config.is_batched and getattr(config.dataset, "__getitems__", None):
                samples = self._load_together(indices, (epoch, number), probes, skipped)
            else:
                samples = self._load_each(indices, skipped)
            if skipped and len(skipped) == len(indices):
                return None, BatchStatus(skipped=skipped, is_empty=True), None
            made = self._collate(samples, began)
        except BadSample as bad:
            return failure(bad.args[0])
        except Exception:
            return failure(capture(f"as it made {describe(batch, indices)}"))
        return made, BatchStatus(skipped=skipped) if skipped else None, None

    def _load_each(self, indices: Any, skipped: list[tuple[Any, str]]) -> list[Any]:
        load, samples = self._config.dataset.__getitem__, []
        for index in self._seat.places(indices if type(indices) is list else list(indices)):
            try:
                samples.append(load(index))
            except Exception as error:
                if not self._config.skips:
                    raise BadSample(capture(f"as it loaded sample {index}")) from None
                skipped.append((index, cause_of(error)))
        return samples

    def _load_together(
        self, indices: Any, seed: tuple[Any, int], probes: bool, skipped: list[tuple[Any, str]]
    ) -> Any:
        load, raised = self._config.dataset.__getitems__, None
        if not probes:
            try:
                return load(copy_of(indices))
            except Exception as error:
                raised = type(error)
                self.seeder.seed(*seed)
        bad = self._bad_samples(indices, raised)
        skipped += bad.values()
        self._seat.restart_clock()
        self.seeder.seed(*seed)
        if not bad:
            return load(copy_of(indices))
        good = [place for place in range(len(indices)) if place not in bad]
        return load(part_of(indices, good)) if good else []

    def _bad_samples(self, indices: Any, raised: type | None) -> dict[int, tuple[Any, str]]:
        """Gives `__getitems__` each index alone. By place: the indices that fail, and the causes.

        None is to blame unless one raises what the whole batch has `raised`, since a dataset may
        fail on every batch of one.
        """
        bad, is_explained = {}, False
        for place, index in enumerate(self._seat.places(list(indices))):
            self._seat.restart_clock()
            try:
                self._config.dataset.__getitems__(part_of(indices, [place]))
            except Exception as error:
                is_explained |= raised in (None, type(error))
                if is_explained and not self._config.skips:
                    raise BadSample(capture(f"as it loaded sample {index}")) from None
                bad[place] = index, cause_of(error)
        return bad if is_explained else {}


def _put_back(datasets: list[_Attributes]) -> list[_Attributes]:
    """Returns what would undo this."""
    undoing = [(attributes, dict(attributes)) for attributes, _ in datasets]
    for attributes, before in datasets:
        attributes.clear()
        attributes.update(before)
    return undoing


def _has_new_parts(attributes: dict[str, Any], before: dict[str, Any]) -> bool:
    return any(it is not None and before.get(name) is None for name, it in attributes.items())


def describe(batch: int, indices: Any) -> str:
    shown = [str(index) for index in list(indices)[:9]]
    return f"batch {batch} (samples {', '.join(shown[:8] + ['...'] * len(shown[8:]))})"
