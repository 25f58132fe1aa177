"""Making batches, in a worker or else in the loop's own process."""

from __future__ import annotations

import copy
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic_ns
from types import GeneratorType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings

from .._data import stacking
from .._digests.fingerprint import fingerprint
from .activity import BEGAN, COLLATING, LOADING, NO_PLACE, PLACE
from .generators import seed_all

#: A stream that raises this often in a row is taken to be broken, and not to have bad samples.
MOST_BAD_IN_A_ROW = 10_000


@dataclass
class Recipe:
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
    #: A worker's seed is this plus its id.
    seed: int
    #: This process's rank, and how many there are.
    rank: tuple[int, int]


@dataclass
class Remarks:
    """What there is to say about a batch. Most have none."""

    #: What the loop is to raise: an exception, or from a worker torch's wrapper for one.
    error: Any = None
    #: The samples that were left out, each with its cause.
    skipped: list[tuple[Any, str]] = field(default_factory=list)
    #: Whether there is no batch: all of it was skipped, or for a stream, the shard has ended.
    is_empty: bool = False
    #: Whether the shard has ended in this batch, after which its state may be the next epoch's.
    is_last: bool = False
    #: A stream's own state after this batch, if it keeps one.
    state: Any = None
    #: The fingerprint of a shard's first batch, and whether it has changed in a replay.
    digest: str | None = None
    differs: bool = False
    #: Why it had to be sent around the arena.
    no_room: str | None = None


Reply: TypeAlias = "tuple[Any, Remarks | None]"


def capture(doing: str) -> Any:
    """The exception that is being handled, as `Remarks.error`."""
    error, worker = sys.exception(), get_worker_info()
    assert error is not None
    if isinstance(error, StopIteration):
        # In the loop, it would pass for the epoch's end.
        error, error.__cause__ = RuntimeError("StopIteration was raised"), error
    if worker is None:
        error.add_note(f"This was raised in a DataLoader, {doing}.")
        return error
    where = f"in DataLoader worker process {worker.id}, {doing}"
    return ExceptionWrapper((type(error), error, error.__traceback__), where)  # type: ignore[no-untyped-call]


def _cause(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


class _BadSample(Exception):
    """Carries what `capture` gave."""


class Maker:
    """`row` is this worker's in the table of activity."""

    def __init__(self, recipe: Recipe, row: memoryview) -> None:
        self._recipe, self._row = recipe, row
        #: Gives the memory that tensors are stacked in, in preference to the arena.
        self.stacks_in: Callable[[int], Any] | None = None

    def make(self, batch: int, seed: int, *details: Any) -> Reply:
        raise NotImplementedError

    def _collate(self, samples: Any, began: int) -> Any:
        row, loaded = self._row, monotonic_ns()
        row[PLACE], row[LOADING] = NO_PLACE, row[LOADING] + loaded - began
        stacking.first_choice = self.stacks_in
        try:
            batch = self._recipe.collate_fn(samples)
        finally:
            stacking.first_choice = None
        row[COLLATING] += monotonic_ns() - loaded
        return batch


class IndexedMaker(Maker):
    def make(self, batch: int, seed: int, *details: Any) -> Reply:
        """The details are the indices, and whether to try `__getitems__` on each alone first."""
        (indices, probes), recipe, skipped = details, self._recipe, list[tuple[Any, str]]()
        began = self._row[BEGAN] = monotonic_ns()
        try:
            if recipe.is_batched and getattr(recipe.dataset, "__getitems__", None):
                samples = self._load_together(indices, seed + batch, probes, skipped)
            else:
                seed_all(seed + batch)
                samples = self._load_each(recipe.dataset.__getitem__, indices, skipped)
            if len(skipped) == len(indices) > 0:
                return None, Remarks(skipped=skipped, is_empty=True)
            made = self._collate(samples if recipe.is_batched else samples[0], began)
        except _BadSample as bad:
            return None, Remarks(error=bad.args[0])
        except Exception:
            return None, Remarks(error=capture(f"as it made {describe(batch, indices)}"))
        return made, Remarks(skipped=skipped) if skipped else None

    def _load_each(
        self, load: Callable[[Any], Any], indices: Any, skipped: list[tuple[Any, str]]
    ) -> list[Any]:
        samples, row = [], self._row
        for row[PLACE], index in enumerate(indices):
            try:
                samples.append(load(index))
            except Exception as error:
                if not self._recipe.skips:
                    raise _BadSample(capture(f"as it loaded sample {index}")) from None
                skipped.append((index, _cause(error)))
        row[PLACE] = NO_PLACE
        return samples

    def _load_together(
        self, indices: Any, seed: int, probes: bool, skipped: list[tuple[Any, str]]
    ) -> Any:
        load = self._recipe.dataset.__getitems__

        def probe(index: Any) -> Any:
            self._row[BEGAN] = monotonic_ns()
            load([index])
            return index

        seed_all(seed)
        if not probes:
            try:
                return load(indices)
            except Exception:
                seed_all(seed)
        good = self._load_each(probe, indices, skipped)
        seed_all(seed)
        return load(good) if good else []


def describe(batch: int, indices: Any) -> str:
    shown = [str(index) for index in list(indices)[:9]]
    return f"batch {batch} (samples {', '.join(shown[:8] + ['...'] * len(shown[8:]))})"


class Pass(NamedTuple):
    """One pass over a shard."""

    #: It tells passes apart.
    token: int
    #: The batch that it starts at, and the stream's own state there. With none, the batch is 0.
    start: int
    state: Any
    #: The seed that the shards of a data pipe share.
    pipe_seed: int | None


class OutOfStep(BaseException):
    """A worker is asked for a batch that it has passed. Only a new worker can make that."""


class StreamMaker(Maker):
    def __init__(self, recipe: Recipe, row: memoryview, shard: int) -> None:
        super().__init__(recipe, row)
        self._shard, self._token = shard, -1
        self._samples: Iterator[Any] | None = None
        self._next_batch = self._next_sample = 0
        self._has_state = has_state(recipe.dataset)

    def make(self, batch: int, seed: int, *details: Any) -> Reply:
        """The details are a `Pass`, how many batches the loop has had, and the first's digest."""
        (current, taken, digest), differs = details, False
        if current.token != self._token:
            try:
                self._begin(current, seed)
            except Exception:
                return None, Remarks(error=capture("as it opened the dataset"), is_empty=True)
        if batch < self._next_batch:
            raise OutOfStep
        while self._next_batch < batch:
            number, (_, remarks) = self._next_batch, self._read(seed, is_wanted=False)
            differs |= number == 0 and digest is not None and remarks.digest != digest
            if remarks.is_empty and number < taken:
                text = f"had given {taken} batches, but gave only {number} when it was read again"
                error = RuntimeError(f"shard {self._shard} of the stream {text}")
                return None, Remarks(error=error, is_empty=True)
        made, remarks = self._read(seed, is_wanted=True)
        remarks.differs = differs
        return made, None if remarks == _NOTHING else remarks

    def _begin(self, current: Pass, seed: int) -> None:
        dataset, self._row[BEGAN] = self._recipe.dataset, monotonic_ns()
        self._token, self._samples = current.token, None
        self._next_batch = current.start
        self._next_sample = current.start * (self._recipe.batch_size or 1)
        # In their first epoch, workers go on from how `worker_init_fn` has left their generators.
        if seed != self._recipe.seed or not self._recipe.workers:
            seed_all(seed + self._shard)
        if isinstance(dataset, IterDataPipe) and current.pipe_seed is not None:
            shared = torch.Generator().manual_seed(current.pipe_seed)
            graph_settings.apply_random_seed(dataset, shared)
        if current.state is not None:
            dataset.load_state_dict(copy.deepcopy(current.state))
        self._samples = iter(dataset)

    def _read(self, seed: int, is_wanted: bool) -> tuple[Any, Remarks]:
        recipe, number, remarks = self._recipe, self._next_batch, Remarks()
        began = self._row[BEGAN] = monotonic_ns()
        self._next_batch += 1
        if self._has_state and number:
            # Its state lets a pass start here, where the generators' states would not be known.
            seed_all(seed + self._shard + number * max(recipe.workers, 1))
        try:
            samples = self._take(size := recipe.batch_size or 1, remarks.skipped)
            if not samples or (recipe.drop_last and len(samples) < size):
                remarks.is_empty = True
                return None, remarks
            remarks.is_last = self._samples is None
            if self._has_state and is_wanted:
                remarks.state = copy.deepcopy(recipe.dataset.state_dict())
            # Even a batch that is replayed is collated, since that may draw random numbers.
            made = self._collate(samples if recipe.is_batched else samples[0], began)
        except _BadSample as bad:
            return None, Remarks(error=bad.args[0])
        except Exception:
            return None, Remarks(error=capture(f"as it made batch {number} of its shard"))
        if number == 0:
            remarks.digest = digest_of(made)
        return made, remarks

    def _take(self, count: int, skipped: list[tuple[Any, str]]) -> list[Any]:
        samples, bad_in_a_row = list[Any](), 0
        while self._samples is not None and len(samples) < count:
            try:
                samples.append(next(self._samples))
                bad_in_a_row = 0
            except StopIteration:
                self._samples = None
                if bad_in_a_row:
                    skipped[-1] = skipped[-1][0], f"{skipped[-1][1]} (the shard ended there)"
            except Exception as error:
                bad_in_a_row += 1
                # A generator that has raised is finished, so skipping would drop all its rest.
                is_over = type(self._samples) is GeneratorType or bad_in_a_row >= MOST_BAD_IN_A_ROW
                if is_over or not self._recipe.skips:
                    doing = f"as it read sample {self._next_sample} of shard {self._shard}"
                    doing += ", after which the stream cannot go on" if is_over else ""
                    raise _BadSample(capture(doing)) from None
                skipped.append((self._next_sample, _cause(error)))
            finally:
                self._next_sample += 1
        return samples


_NOTHING = Remarks()


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def digest_of(value: object) -> str | None:
    """`None` if it has no fingerprint, and so cannot be checked."""
    try:
        return fingerprint(value)[:16]
    except Exception:
        return None


def maker_for(recipe: Recipe, row: memoryview, worker: int) -> Maker:
    dataset, (rank, ranks) = recipe.dataset, recipe.rank
    if isinstance(dataset, IterDataPipe | torch.utils.data.MapDataPipe):
        shards = max(recipe.workers, 1) * ranks
        graph_settings.apply_sharding(dataset, shards, worker * ranks + rank)
    return StreamMaker(recipe, row, worker) if recipe.is_stream else IndexedMaker(recipe, row)
