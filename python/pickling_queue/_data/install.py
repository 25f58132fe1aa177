"""Reaching the loaders that a framework builds."""

from .._pickling.reducers import Reducers, Table
from .._processes.context import in_place_of
from .._stored import stored


@stored
def install(*, reducers: Table | None = None) -> None:
    """Gives our context to every DataLoader that this process iterates over from now on.

    This is for frameworks that build their own loaders. It imports torch. A loader keeps its start
    method, and one that was given a context of another library's is left alone.

    Args:
        reducers: As for `get_context`.

    >>> from torch.utils.data import DataLoader
    >>> pq.install()
    >>> list(DataLoader(range(4), batch_size=2, num_workers=2))
    [tensor([0, 1]), tensor([2, 3])]
    """
    from . import torch_hooks

    table = Reducers(reducers)
    torch_hooks.install(lambda own: in_place_of(own, table))
