"""What a file's unknown classes and their objects load as."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Self


class Unknown:
    """An object that `load(inert=True)` did not make, since that would have run its class's code.

    To get the real object, name its class in `load`'s `allow`. A class or function that is only
    mentioned loads as a subclass of this, with its `name`.

    Attributes:
        name: The `module.name` of its class, or of the function that makes it.
        args, kwargs: What that would have been called with.
        state: For most classes, a dict of attributes.
        items: What was appended to it, as to a list.
        entries: The keys and values that were set in it, as in a dict.

    >>> import ipaddress
    >>> pq.save(ipaddress.IPv4Address(1), "host.pkl")
    >>> host = pq.load("host.pkl", inert=True)
    >>> host.name, host.args
    ('ipaddress.IPv4Address', (1,))
    """

    __module__ = "pickling_queue"

    name: ClassVar[str] = "?"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Any
    items: list[Any]
    entries: list[tuple[Any, Any]]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.kwargs, self.state, self.items, self.entries = args, kwargs, None, [], []
        return self

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, /, *args: Any) -> Unknown:
        return named(f"{self.name}(...)")(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        """Adds to `items`. The unpickler calls this."""
        self.items.extend(items)

    def __reduce__(self) -> Any:
        return _blank, (self.name,), vars(self), None, None, _restore

    def __repr__(self) -> str:
        return f"<Unknown {self.name}>"


def named(name: str) -> type[Unknown]:
    return type("Unknown", (Unknown,), {"name": name, "__module__": "pickling_queue"})


def name_of(kind: object) -> str | None:
    """The name of a class that was left inert."""
    return kind.name if isinstance(kind, type) and issubclass(kind, Unknown) else None


def full_name(entry: Any) -> str:
    """The `module.name` of a class or function, unless `entry` is such a name already."""
    return entry if isinstance(entry, str) else f"{entry.__module__}.{entry.__qualname__}"


def _blank(name: str) -> Unknown:
    return named(name)()


def _restore(unknown: Unknown, attributes: dict[str, Any]) -> None:
    vars(unknown).update(attributes)
