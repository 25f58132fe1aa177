"""What `DataLoader.report` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

# The loop waits too little to matter, or the workers are as busy as they can be.
_LITTLE, _MOST = 0.05, 0.7
#: A batch that is made in fewer seconds takes about as long to hand over.
_TINY = 0.001


@dataclass(frozen=True)
class Incident:
    """A batch that was made again, or a sample that was skipped or repeated.

    Attributes:
        batch: The batch's number in its epoch, or for a stream in its shard.
        shard: For a stream, the id of the worker that reads it. Otherwise `None`.
        sample: The sample's index, or for a stream its place in the shard. It is `None` if no one
            sample was being loaded.
        cause: The exception, how the worker ended, or why the sample came again.

    >>> names = pq.DataLoader({0: "a", 2: "c"}, sampler=range(3), skip_bad_samples=True)
    >>> list(names), names.report().skipped
    ([['a'], ['c']], (Incident(batch=1, shard=None, sample=1, cause='KeyError: 1'),))
    """

    __module__ = "pickling_queue"

    batch: int
    shard: int | None
    sample: Any
    cause: str


@dataclass(frozen=True)
class CacheStats:
    """A cache of `pq.cached` at about one moment, over all the processes that share it.

    Attributes:
        hits: The reads that found their sample.
        misses: The reads that had to load it.
        samples: How many samples are kept.
        bytes: What those take.
        max_bytes: The most that they may take.

    >>> words = pq.cached(["a", "b"])
    >>> words[0], words.stats().samples
    ('a', 1)
    """

    __module__ = "pickling_queue"

    hits: int
    misses: int
    samples: int
    bytes: int
    max_bytes: int

    def __str__(self) -> str:
        kept = (
            f"{self.samples} samples in {self.bytes / 1e6:,.1f} of {self.max_bytes / 1e6:,.1f} MB"
        )
        return f"{self.hits} hits and {self.misses} misses, with {kept}"


@dataclass(frozen=True)
class LoaderReport:
    """How an epoch has gone so far. Print it for a summary in words.

    Times are in seconds. The workers' times are summed over all of them.

    Attributes:
        batches: The batches that the loop has had.
        seconds: The time from the epoch's start to its latest batch, or to its end.
        waited: How much of that the loop spent waiting for a batch.
        waited_for_first: How much of that was for the first batch, which workers must start for.
        workers: How many workers there are.
        prefetched: How many batches they may be ahead of the loop.
        is_auto: Whether `num_workers="auto"` has chosen those two.
        limit: In words, what has kept that from adding workers while the loop waits, or `None`.
        in_order: Whether the loop gets the batches in order.
        loading: Their time in the dataset.
        collating: Their time in `collate_fn`.
        sending: Their time in sending batches, and in waiting for room to.
        idle: The rest of their time.
        replaced: How many workers were started in place of one that had died or hung.
        retried: An `Incident` for each time that a batch was made again for that reason.
        skipped: An `Incident` for each sample that was left out.
        repeated: An `Incident` for each sample that came again, to keep the ranks in step.
        caches: A `CacheStats` for each `pq.cached` in the dataset. Its hits and misses are those
            since the epoch began, of all the processes that share it.

    >>> loader = pq.DataLoader(range(8), batch_size=2, num_workers=2)
    >>> len(list(loader)), loader.report().batches, loader.report().retried
    (4, 4, ())
    """

    __module__ = "pickling_queue"

    batches: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    waited_for_first: float = 0.0
    workers: int = 0
    loading: float = 0.0
    collating: float = 0.0
    sending: float = 0.0
    idle: float = 0.0
    replaced: int = 0
    retried: tuple[Incident, ...] = ()
    skipped: tuple[Incident, ...] = ()
    repeated: tuple[Incident, ...] = ()
    caches: tuple[CacheStats, ...] = ()
    prefetched: int = 0
    is_auto: bool = False
    limit: str | None = None
    in_order: bool = True

    def __str__(self) -> str:
        if not self.batches:
            return "No batch has been loaded."
        work = {"loading": self.loading, "collating": self.collating, "sending": self.sending}
        shares = (f"{name} {time / self._all_time():.0%}" for name, time in work.items())
        who = _counted(self.workers) if self.workers else "With no workers, the loop"
        repeated = f" Samples repeated: {len(self.repeated)}." if self.repeated else ""
        caches = "".join(f"The cache had {it}.\n" for it in self.caches)
        return (
            f"{self.batches} batches in {self.seconds:.3g} s. The loop waited {self.waited:.3g} s "
            f"({self.waited / self.seconds:.0%}), {self.waited_for_first:.3g} s for the first.\n"
            f"{who} spent the time on {', '.join(shares)}.\n"
            f"Workers replaced: {self.replaced}. Batches retried: {len(self.retried)}. "
            f"Samples skipped: {len(self.skipped)}.{repeated}\n{caches}"
            f"{self._choice() if self.is_auto else ''}{self._advice()}"
        )

    def _all_time(self) -> float:
        if self.is_auto:  # The number of workers may have changed.
            return self.loading + self.collating + self.sending + self.idle
        return self.seconds * max(self.workers, 1)

    def _choice(self) -> str:
        limit = f" It adds no more, since {self.limit}." if self.limit else ""
        return (
            f'"auto" has chosen {_counted(self.workers)}, {self.prefetched} batches ahead.{limit}\n'
        )

    def _advice(self) -> str:
        making = self.loading + self.collating
        if self.waited <= _LITTLE * self.seconds:
            return "The loop hardly waits, so more workers would not help."
        if self.workers and self.waited_for_first > self.waited / 2:
            return "Most of the wait is for the first batch. persistent_workers may shorten it."
        if not self.workers or making >= _MOST * self._all_time():
            more = "" if self.is_auto else ", so more workers would help if cores are free"
            advice = f"Making batches holds the loop up{more}."
            if self.caches or self.loading < self.collating:
                return advice
            return f"{advice} If the time goes into decoding, pq.cached spares later epochs that."
        if making < _TINY * self.batches:
            return "Batches take little to make. Try larger ones, or no workers."
        if self.is_auto:
            return "The loop waited mostly while workers were being added, or for single batches."
        unordered = ", or in_order=False if their order does not matter" if self.in_order else ""
        advice = f"Try a larger prefetch_factor{unordered}."
        return f"The workers have time to spare, while the loop waits for slow batches. {advice}"


def _counted(workers: int) -> str:
    return "1 worker" if workers == 1 else f"{workers} workers"
