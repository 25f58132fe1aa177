"""The private names of other libraries, which any release of theirs may change.

The rest of the package reaches them only through the modules here, or by overriding them in a
subclass. Each is looked up once. One that is gone fails only the calls that need it.
"""

import operator
import warnings
from types import ModuleType
from typing import Any, NoReturn

_warned: set[str] = set()


class _Gone:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"pickling-queue needs {self._name}, which this release lacks")

    __getattr__ = __getitem__ = __call__

    def __bool__(self) -> bool:
        return False


def look_up(module: ModuleType, path: str) -> Any:
    """What a dotted `path` leads to. If that is gone, the result is false, and any use raises."""
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        return _Gone(f"{module.__name__}.{path}")


def warn_of_change(what: str, consequence: str) -> None:
    """Says once that a private part of a library is not as we know it."""
    if what not in _warned:
        _warned.add(what)
        text = f"pickling-queue does not know this release of {what}, so {consequence}"
        warnings.warn(text, RuntimeWarning, stacklevel=2)
