"""The private names that stored pickles and digests contain. They are a format, and never change.

A pickle names a class or function by its `__module__`, and so does a digest. So what has moved
keeps the `__module__` that it was released with, and a stand-in for that module finds it again.
A new public class or function needs no entry here: set its `__module__` to `"pickling_queue"`.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_PACKAGE = "pickling_queue"

#: For each (module that is written, module that defines them), the names.
NAMES: dict[tuple[str, str], tuple[str, ...]] = {
    # The digest of any function or class of the user's own has `described` in it.
    ("_fingerprint", "_digests.fingerprint"): ("described", "fingerprint"),
    # The rest are named by values that hold one of our objects, functions or methods.
    ("_fingerprint", "_digests.canonical"): ("dumps",),
    ("_context", "_loader.install"): ("install",),
    ("_context", "_contexts.context"): (
        "Context",
        "ForkContext",
        "ForkServerContext",
        "SpawnContext",
        "get_context",
    ),
    ("_errors", "_errors"): ("FileTooLarge", "TooManyDescriptors"),
    ("_event", "_queues.event"): ("Event",),
    ("_files", "_files"): ("load", "save"),
    ("_list", "_memory.shared_list"): ("SharedList",),
    ("_process", "_processes.process"): (
        "ForkProcess",
        "ForkServerProcess",
        "Process",
        "SpawnProcess",
    ),
    ("_queue", "_queues.base"): ("BaseQueue", "Stats"),
    ("_queue", "_queues.queue"): ("JoinableQueue", "Queue"),
    ("_queue", "_queues.simple"): ("SimpleQueue",),
    ("_reducers", "_pickling.reducers"): ("Reducers",),
    ("_sharing", "_memory.sharing"): ("empty", "share"),
    ("_stats", "_memory.stats"): ("set_memory_limit", "stats", "trim"),
    ("_unknown", "_files.unknown"): ("Unknown", "_blank", "_restore"),
}

_WRITTEN_AS = {
    (f"{_PACKAGE}.{home}", name): f"{_PACKAGE}.{written}"
    for (written, home), names in NAMES.items()
    for name in names
}


def stored(definition: T) -> T:
    """Gives a function, or a class and its methods, the `__module__` that `NAMES` lists for it."""
    named: Any = definition
    home = sys._getframe(1).f_globals["__name__"]
    members = (getattr(it, "__func__", it) for it in vars(named).values())
    for part in named, *(it for it in members if type(it) is FunctionType):
        if part.__module__ == home:
            part.__module__ = _WRITTEN_AS[home, named.__name__]
    return definition


class _StandIn(ModuleType):
    """Imports a name's real module only when asked for it, since that may import torch."""

    def __getattr__(self, name: str) -> Any:
        for (home, known), written in _WRITTEN_AS.items():
            if (known, written) == (name, self.__name__):
                return vars(self).setdefault(name, getattr(importlib.import_module(home), name))
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def add_stand_ins() -> None:
    """Makes each module that is written, but no longer exists, importable."""
    for written in {written for written, home in NAMES if written != home}:
        module = _StandIn(f"{_PACKAGE}.{written}")
        module.__spec__ = ModuleSpec(module.__name__, None)
        # Each pickling and unpickling of a name asks for this, and a miss raises inside CPython.
        vars(module.__spec__)["_initializing"] = False
        sys.modules[module.__name__] = module
        setattr(sys.modules[_PACKAGE], written, module)
