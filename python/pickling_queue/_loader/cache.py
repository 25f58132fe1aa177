"""The dataset that `cached` makes."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from threading import get_ident
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from .._adapters import MessageWriter
from .._digests.fingerprint import fingerprint
from .._native import Store
from .._pickling import descriptors
from .caching import cached
from .report import CacheStats
from .sameness import Watcher, readers
from .sample_parts import from_parts


def _number_of(index: Any) -> int | None:
    """`None` for a slice, a key or an index from the end, which only the dataset understands."""
    number = index.item() if getattr(index, "ndim", None) == 0 else index
    return number if type(number) is int and 0 <= number <= sys.maxsize else None


#: These are no attributes, since the loader would find the dataset's generators behind them.
_watchers: weakref.WeakKeyDictionary[Cached, Watcher] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_watchers.clear)


class Cached(Dataset[Any]):
    """What `cached` returns. Any other attribute, such as `classes`, is its `dataset`'s."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any] | None, store: Store) -> None:
        self.dataset, self.transform, self._store = dataset, transform, store

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if (watcher := _watchers.get(self)) is None or watcher.dataset is not self.dataset:
            watcher = _watchers[self] = Watcher(self.dataset)
        readers.add(get_ident())
        if (number := _number_of(index)) is None:
            parts = watcher.load(index)
        elif (kept := self._store.get(number)) is None:
            self._store.insert(number, parts := watcher.load(number))
        else:
            watcher.check_now_and_then(number, parts := kept)
        sample = from_parts(parts)
        return sample if self.transform is None else self.transform(sample)

    def stats(self) -> CacheStats:
        """Its hits and its size, over all the processes that share it."""
        return CacheStats(*self._store.stats())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(f"a cached dataset has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name in ("dataset", "transform") or name.startswith("_")
        if not is_own and hasattr(self.dataset, name):
            raise AttributeError(f"{name!r} is the dataset's; change that, and make a new cache")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<cached {type(self.dataset).__name__}: {self.stats()}>"

    def __reduce__(self) -> Any:
        """A process that is being started shares the cache. Any other copy begins an empty one."""
        return self._reduce(shares=context.get_spawning_popen() is not None)

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        return self._reduce(shares=writer.placement.has_one_reader)

    def _reduce(self, shares: bool) -> Any:
        if shares:
            return Cached, (self.dataset, self.transform, _Sent(self._store))
        return cached, (self.dataset, self.stats().max_bytes, self.transform)


class _Sent:
    """Arrives as the store."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __reduce__(self) -> Any:
        return _attach, (list(map(reduction.DupFd, self._store.lend())),)

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        return writer.placement.attach(self.__reduce__)


def _attach(handles: list[descriptors.Handle]) -> Store:
    return Store.attach(descriptors.claim(handles))


def make(
    dataset: Any, max_bytes: int | None, transform: Callable[[Any], Any] | None, name: str | None
) -> Cached:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"only an indexed dataset can be cached, and not {type(dataset).__name__}")
    if hasattr(dataset, "set_epoch"):
        raise TypeError(
            f"{type(dataset).__name__} has set_epoch, so its samples may change with the epoch, "
            "and a cache would repeat the first ones; cache the dataset that it reads from"
        )
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable or None, not {transform!r}")
    if max_bytes is not None and not 0 <= max_bytes < 1 << 63:
        raise ValueError(f"max_bytes must be at least 0, and under 2**63, not {max_bytes}")
    size = len(dataset), None if max_bytes is None else int(max_bytes)
    if name is None:
        return Cached(dataset, transform, Store(*size))
    # Relative paths that are equal may lead to other files.
    identity = bytes.fromhex(fingerprint((dataset, os.getcwd())))
    return Cached(dataset, transform, Store.named(name, identity, *size))
