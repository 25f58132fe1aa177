"""`cached`, which imports torch only when it is called."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache import Cached


def cached(
    dataset: Any,
    max_bytes: int | None = None,
    transform: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> Cached:
    """Keeps each sample of an indexed dataset in shared memory from its first use.

    There is one copy for all workers, which lasts across epochs and kills. Nothing is evicted. The
    result is a dataset for any loader, and its `stats()` gives a `CacheStats`.

    Args:
        dataset: It must give the same sample each time. A sample is anything that can be pickled.
        max_bytes: The most that the samples may take. The default is half of the arena's limit.
        transform: Is called at each read with a copy of the whole sample, which it may change.
            Random augmentation belongs here.
        name: All programs on this machine that give this name, such as ranks, share one cache.

    Raises:
        TypeError: The dataset is a stream, or has `set_epoch`.
        ValueError: A running program has given `name` to a dataset that differs.

    A read raises `RuntimeError` if the dataset draws random numbers, or is seen to have changed.

    >>> squares = pq.cached([0, 1, 4], transform=float)
    >>> [squares[2], squares[2]], squares.stats().hits
    ([4.0, 4.0], 1)
    """
    from . import cache

    return cache.make(dataset, max_bytes, transform, name)


cached.__module__ = "pickling_queue"  # Stored pickles have this name.


def caches_in(dataset: object) -> list[Cached]:
    """Those that `dataset` is or holds."""
    if (cache := sys.modules.get(f"{__package__}.cache")) is None:
        return []
    from . import held

    found = [it for _, it in held.objects_in({"": dataset}) if type(it) is cache.Cached]
    return list({id(it._store): it for it in found}.values())
