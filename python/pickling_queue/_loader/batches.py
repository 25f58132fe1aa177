"""Finding the tensors in a batch, whatever holds them."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping
from typing import Any


def mapped(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """The same structure, with each thing that has a `to` method replaced by `convert` of it.

    It looks into mappings, lists, tuples and dataclasses. The batch itself is not changed.
    """
    kind = type(batch)
    if callable(getattr(kind, "to", None)):
        return convert(batch)
    if isinstance(batch, tuple):
        parts = [mapped(part, convert) for part in batch]
        return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
    if isinstance(batch, dict | UserDict | list | UserList | deque):
        other = copy.copy(batch)
        for key, part in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            other[key] = mapped(part, convert)
        return other
    if isinstance(batch, Mapping):
        return kind({key: mapped(part, convert) for key, part in batch.items()})
    if dataclasses.is_dataclass(kind):
        other = copy.copy(batch)
        for name in (
            field.name for field in dataclasses.fields(kind) if hasattr(batch, field.name)
        ):
            object.__setattr__(other, name, mapped(getattr(batch, name), convert))
        return other
    return batch
