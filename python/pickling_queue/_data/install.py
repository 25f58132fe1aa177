"""Reaching the loaders that a framework builds."""

from .._pickling.reducers import Reducers, Table
from .._processes.context import in_place_of
from .._stored import stored


@stored
def install(*, reducers: Table | None = None) -> None:
    """Gives our context to every DataLoader that has workers and a default or named start method.

    This is for frameworks that build their own loaders. It imports torch.
    """
    from . import torch_hooks

    table = Reducers(reducers)
    torch_hooks.install(lambda own: in_place_of(own, table))
