"""What an encoder does with the objects that it meets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from .._adapters import ArrayOptions
from .redefined import Inherited
from .reducers import Reducers


@dataclass(frozen=True, kw_only=True)
class EncoderOptions(ArrayOptions):
    reducers: Reducers = field(default_factory=Reducers)
    #: Whether the functions and classes of `__main__` go by value, as the receiver lacks them.
    sends_main: bool = False
    #: If the receiver was forked from a notebook, what it has of that. The rest goes by value.
    inherited: Inherited | None = None
    #: Whether code that goes by value is to find the globals that a pool's initializer has set.
    is_job: bool = False
    #: As for `pickle.Pickler`.
    persistent_id: Callable[[object], object] | None = None
