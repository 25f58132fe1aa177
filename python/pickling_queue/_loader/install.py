"""Reaching the loaders and the processes that a framework builds."""

import importlib.util

from .._contexts.context import register_name
from .._pickling.reducers import Reducers, Table


def install(*, reducers: Table | None = None, loader: bool = False) -> None:
    """Gives our context to every DataLoader that this process iterates over from now on.

    This is for frameworks that build their own loaders. It imports torch, if that is installed. A
    loader keeps its start method, and one that was given another library's context is left alone.

    It also makes `"pickling_queue"` the name of a start method, for libraries that take no context.
    That stands for `get_context()` as it is now.

    Args:
        reducers: As for `get_context`.
        loader: Whether every torch loader that is made from now on is to act as `pq.DataLoader`
            does: it survives its workers, seeds each batch, and can be resumed. A later call does
            not undo this.

    >>> from torch.utils.data import DataLoader
    >>> pq.install()
    >>> list(DataLoader(range(4), batch_size=2, num_workers=2))
    [tensor([0, 1]), tensor([2, 3])]
    """
    register_name(table := Reducers(reducers))
    if loader:
        from . import adoption

        adoption.adopt_all()
    if importlib.util.find_spec("torch") is not None:
        from . import stock_context

        stock_context.install(table)
