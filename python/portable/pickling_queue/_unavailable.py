"""The error for all that only the native package can do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


class Unavailable(NotImplementedError, AttributeError):
    """It is an `AttributeError` too, so that a framework can ask whether a method is there."""

    def __init__(self, what: str) -> None:
        super().__init__(what)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} needs the native pickling-queue, which runs on Linux with glibc and a "
            "Python with a GIL; this is the portable one, as pq.IS_NATIVE shows"
        )


def refuse(owner: str, **are_given: object) -> None:
    """Raises for the first option that is given."""
    for name in filter(are_given.get, are_given):
        raise Unavailable(f"{owner}'s `{name}`")


def absent(name: str) -> Any:
    """Takes the place of a method or an attribute."""

    def get(self: object) -> NoReturn:
        raise Unavailable(f"{type(self).__name__}.{name}")

    return property(get)


def function(name: str) -> Callable[..., NoReturn]:
    def call(*_args: object, **_kwargs: object) -> NoReturn:
        raise Unavailable(f"pq.{name}")

    return call


def kind(name: str, *constructors: str) -> type[Any]:
    """A class that can be named in annotations and in `isinstance`, but not made."""
    members: dict[str, Any] = {it: staticmethod(function(f"{name}.{it}")) for it in constructors}
    members |= {"__new__": function(name), "__class_getitem__": classmethod(lambda it, _: it)}
    return type(name, (), members | {"__module__": "pickling_queue"})
