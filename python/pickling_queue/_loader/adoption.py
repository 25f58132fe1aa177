"""Turning torch's loaders into ours as they are made: all of them, or those that copy one of ours.

A framework such as accelerate makes a stock loader from the attributes of the one that it is given.
Our `timeout` is a number that also says whose it is, so the copy can be known by that. torch's
loader assigns its `timeout` as it is made, which is where both kinds are caught. Replacing its
`__init__` would not last, since Lightning replaces that too, and then puts the old one back.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any

from torch.utils.data import DataLoader as Stock

from .._private import torch as torch_private
from . import frameworks
from .loader import DataLoader, Resumable, Surviving
from .run import Extras, Run


class _Timeout(float):
    loader: weakref.ref[Surviving[Any]]

    def __reduce__(self) -> Any:
        return float, (float(self),)


class _OnTimeout:
    """This descriptor has no `__get__`, so the attribute is read from the loader as ever."""

    adopts_all = False

    def __set__(self, loader: Any, timeout: Any) -> None:
        if "timeout" not in vars(loader):
            source = timeout.loader() if type(timeout) is _Timeout else None
            if self.adopts_all or source is not None:
                _adopt(loader, source)
        if isinstance(loader, Surviving):
            timeout = _Timeout(timeout)
            timeout.loader = weakref.ref(loader)
        vars(loader)["timeout"] = timeout


def watch_for_copies() -> None:
    if "timeout" not in vars(Stock):
        Stock.timeout = _OnTimeout()  # type: ignore[assignment]


def adopt_all() -> None:
    watch_for_copies()
    _OnTimeout.adopts_all = True


def _adopt(loader: Any, source: Surviving[Any] | None) -> None:
    kind: Any = type(loader)
    # Such as torchdata's, which has a way of its own to iterate.
    if torch_private.has_own_iterator(kind):
        return
    if kind is Stock:
        # The framework that has made it moves the batches itself.
        extras = source._extras() if source is not None else Extras()
        vars(loader).update(vars(dataclasses.replace(extras, device=None, direct_bytes=0)))
    if not issubclass(kind, Surviving):
        object.__setattr__(loader, "__class__", DataLoader if kind is Stock else _ours(kind))
    run = vars(loader)["_pq_run"] = Run(source=None if source is None else source._run)
    run.is_copy = source is not None and source.dataset is getattr(loader, "dataset", None)
    frameworks.attach()


@functools.cache
def _ours(kind: Any) -> Any:
    """A subclass of a subclass of torch's loader, in which ours comes between the two."""
    # One with an `__iter__` of its own may read ahead of the loop, so we cannot say where that is.
    base = Resumable if kind.__iter__ is Stock.__iter__ else Surviving

    def reduce(loader: Any, protocol: int) -> Any:
        return _blank, (kind,), loader.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind, base), names | {"__reduce_ex__": reduce})


def _blank(kind: Any) -> Any:
    return object.__new__(_ours(kind))
