"""What the frameworks' files share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..run import Run


def run_of(loader: Any) -> Run | None:
    """`None` unless it is one of ours that can be resumed."""
    is_ours = "_pq_run" in getattr(loader, "__dict__", ()) and hasattr(loader, "state_dict")
    return loader._run if is_ours else None


def wrap(*methods: tuple[type, Callable[..., Any]]) -> None:
    """Each function replaces the method of its name, and is given that as its first argument.

    If a method is missing, it raises `AttributeError` and replaces none.
    """
    found = [(kind, new, getattr(kind, new.__name__)) for kind, new in methods]
    for kind, new, old in found:
        setattr(kind, new.__name__, functools.partialmethod(_call, new, old))


def _call(self: object, new: Callable[..., Any], old: Any, *args: Any, **kwargs: Any) -> Any:
    return new(old, self, *args, **kwargs)
