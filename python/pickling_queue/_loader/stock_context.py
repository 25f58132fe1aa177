"""Giving our context to every loader. It needs torch to be loaded."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .._contexts.context import NAME, in_place_of
from .._pickling.reducers import Reducers
from .._private import warn_of_change
from .._private.torch import BaseIterator

#: The reducers of the last `install`, if there was one.
_installed: Reducers | None = None


def install(reducers: Reducers) -> None:
    """Makes each loader start its workers in our context, with its own start method."""
    global _installed
    if not BaseIterator:
        warn_of_change("torch's DataLoader", "install() has no effect on loaders")
        return
    is_first, _installed = _installed is None, reducers
    if is_first:
        # Workers are started by its subclasses: torch's own, and those of other libraries such as
        # torchdata, which may be imported later.
        _hook_subclasses(BaseIterator)
        BaseIterator.__init_subclass__ = classmethod(lambda kind, **_: _hook(kind))
    # A loader takes only the names in this list, which before Python 3.14 is a fixed one.
    if NAME not in (methods := torch.multiprocessing.get_all_start_methods()):
        vars(torch.multiprocessing)["get_all_start_methods"] = lambda: [*methods, NAME]


def in_place_of_own(own: Any) -> Any:
    """The context to use in place of a loader's own."""
    return in_place_of(own, Reducers() if _installed is None else _installed)


def _hook_subclasses(base: type) -> None:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        _hook(kind)
        _hook_subclasses(kind)


def _hook(iterator: Any) -> None:
    if (start := vars(iterator).get("__init__")) is None:
        return

    # The loader keeps its own setting, since frameworks copy loaders attribute by attribute.
    @functools.wraps(start)
    def start_in_context(*args: Any, **kwargs: Any) -> None:
        loaders = [
            it for it in (*args, *kwargs.values()) if isinstance(it, torch.utils.data.DataLoader)
        ]
        if not loaders or not loaders[0].num_workers:
            start(*args, **kwargs)
            return
        loader, own = loaders[0], loaders[0].multiprocessing_context
        loader.multiprocessing_context = in_place_of_own(own)
        try:
            start(*args, **kwargs)
        finally:
            loader.multiprocessing_context = own

    iterator.__init__ = start_in_context
