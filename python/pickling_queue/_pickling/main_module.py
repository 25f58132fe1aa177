"""Sending the classes of a `__main__` that the receiver cannot import, by value.

cloudpickle knows a class again when it comes back, and then sets all its attributes. But nothing
that comes from a worker may change a class that its ancestors have.
"""

from __future__ import annotations

import os
import sys
import weakref
from typing import Any

from .._private import stdlib
from .._signals import is_interrupt
from . import worker_globals

#: The classes that have their attributes already.
_whole_classes: weakref.WeakSet[type] = weakref.WeakSet()


def is_importable() -> bool:
    """Whether a spawned child runs this `__main__` again, and so has its functions and classes."""
    main = sys.modules["__main__"]
    if (name := getattr(getattr(main, "__spec__", None), "name", None)) is not None:
        return bool(name.rpartition(".")[2] != "__main__")
    return os.path.isfile(getattr(main, "__file__", None) or "")


def before_fork() -> None:
    """Makes sure that a class which the child inherits, and is then sent by value, is one class."""
    pickler = stdlib.Cloudpickler()
    for value in list(vars(sys.modules["__main__"]).values()):
        if issubclass(type(value), type) and value.__module__ == "__main__":
            try:
                # This gives it the number by which cloudpickle knows it again.
                pickler.reduce(value)
            except Exception as error:
                if is_interrupt(error):
                    raise
            _whole_classes.add(value)


def adapt_class(kind: type, reduced: stdlib.ByValue, sends_own: bool) -> Any:
    """Changes how cloudpickle has `reduced` a class, if that is of a `__main__`."""
    if kind.__module__ != "__main__" or not (sends_own or kind in _whole_classes):
        return reduced
    _whole_classes.add(kind)
    make, arguments, state, _, _, set_state = reduced
    return make, arguments, (set_state, state, stdlib.ancestors()), None, None, _fill_class


def _fill_class(kind: type, sent: tuple[Any, ...]) -> None:
    set_state, (attributes, slots), depth = sent
    if depth < stdlib.ancestors() or kind not in _whole_classes:
        set_state(kind, (worker_globals.without_kept(kind, attributes), slots))
        _whole_classes.add(kind)
