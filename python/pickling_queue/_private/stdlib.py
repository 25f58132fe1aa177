"""The private names of the standard library, and the shapes of cloudpickle's reductions."""

from __future__ import annotations

import _compat_pickle
import _imp
import _random
import _thread
import atexit
import contextlib
import copyreg
import io
import multiprocessing
import random
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import process as executor
from multiprocessing import context, reduction, spawn, util
from typing import Any, NamedTuple

from .._native import Assigned, bytes_at
from . import look_up

# Pickling.

#: The reducers that were given to `ForkingPickler`, by type.
FORKING_TABLE: dict[type, Callable[[Any], Any]] = look_up(
    reduction, "ForkingPickler._extra_reducers"
)
#: Python 2's modules and its (module, name) pairs, with today's.
RENAMED_MODULES, RENAMED_NAMES = _compat_pickle.IMPORT_MAPPING, _compat_pickle.NAME_MAPPING
slot_names = look_up(copyreg, "_slotnames")
reconstruct = look_up(copyreg, "_reconstructor")


class ByValue(NamedTuple):
    """How cloudpickle reduces a function or a class that goes by value."""

    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    #: Its attributes, and its slots. A function's slots have its `__globals__`.
    state: tuple[dict[str, Any], dict[str, Any]]
    items: None
    entries: None
    set_state: Callable[[Any, Any], None]


class Cloudpickler:
    """Reduces the code of one message, whose functions share their globals as they did here."""

    def __init__(self) -> None:
        import cloudpickle

        self._pickler = cloudpickle.Pickler(io.BytesIO())
        #: The reducers for code objects, cells, modules and more.
        self.table: dict[type, Callable[[Any], Any]] = self._pickler.dispatch_table

    def reduce(self, code: Any) -> ByValue | Any:
        """Anything but a `ByValue` means that the code goes by name after all."""
        reduced = self._pickler.reducer_override(code)
        is_by_value = reduced is not NotImplemented and len(reduced) >= len(ByValue._fields)
        return ByValue(*reduced) if is_by_value else reduced


def modules_by_value() -> set[str]:
    """The modules that `cloudpickle.register_pickle_by_value` is given, now or later."""
    import cloudpickle

    return look_up(cloudpickle, "cloudpickle._PICKLE_BY_VALUE_MODULES")  # type: ignore[no-any-return]


# Importing.

#: Whether any thread has the lock that every import and every fork needs.
is_import_locked: Callable[[], bool] = _imp.lock_held


def unlock_imports() -> None:
    """Gives up that lock, if this thread has it.

    `importlib` keeps it for good if a signal handler raises at certain points of an import.
    """
    with contextlib.suppress(RuntimeError):
        while True:
            _imp.release_lock()


# Starting processes.

interpreter_flags = look_up(subprocess, "_args_from_interpreter_flags")
#: Reads a process and how to prepare for it from a descriptor, runs it, and returns its status.
run_spawned = look_up(spawn, "_main")
flush_streams = look_up(util, "_flush_std_streams")
run_exit_functions = look_up(atexit, "_run_exitfuncs")
#: The contexts that `multiprocessing.get_context` knows, by name.
CONTEXTS = look_up(context, "_concrete_contexts")
#: What makes a process the one that its parent has an object for.
PROCESS_IDENTITY = "_name", "_identity", "_parent_pid", "_parent_name"

_bootstrap = look_up(multiprocessing, "process.BaseProcess._bootstrap")
_spawning = look_up(context, "_tls")


def spawning(popen: object) -> Assigned:
    """A context in which `DupFd` and the like take `popen` for a process that is being started."""
    return Assigned(_spawning, "spawning_popen", popen)


def start_through(process: Any, launch: Callable[[Any], object]) -> None:
    """What `Process.start` does, with this launcher, and also in a daemonic process.

    The standard library forbids that so as to leave no orphans, and a pool's workers never are.
    """
    multiprocessing.active_children()  # This forgets those that have ended.
    process._popen = launch(process)
    process._sentinel = process._popen.sentinel
    del process._target, process._args, process._kwargs
    look_up(multiprocessing, "process._children").add(process)


def run_forked(process: Any, parent_sentinel: int) -> int:
    """Runs `process` here, as the child that a fork has made, and returns its status."""
    return int(process._bootstrap(parent_sentinel=parent_sentinel))


def watch_exit_status() -> Callable[[], int | None] | None:
    """In a `Process` that is running, what gives its exit status from when that is decided."""
    if multiprocessing.parent_process() is None:
        return None
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, _ in traceback.walk_stack(main) if main else ():
        if frame.f_code is _bootstrap.__code__:
            return lambda: frame.f_locals.get("exitcode")
    return None


def keep_only_multiprocessings_exit_function() -> None:
    atexit._clear()
    atexit.register(look_up(util, "_exit_function"))


class Target(NamedTuple):
    """What a process was told to run. A subclass may have set none of it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def target_of(process: object) -> Target:
    fields = vars(process)
    return Target(fields.get("_target"), fields.get("_args", ()), fields.get("_kwargs", {}))


def set_arguments(process: Any, args: tuple[Any, ...]) -> None:
    process._args = args


def is_being_unpickled() -> bool:
    """Whether this is a spawned child that is reading its own process."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def ancestors() -> int:
    """How many this process has within the program."""
    return len(multiprocessing.current_process()._identity)


def forkserver_preloads() -> list[str]:
    # Importing the standard forkserver takes a while, and most programs never need it.
    from multiprocessing import forkserver

    return list(look_up(forkserver, "_forkserver._preload_modules"))


def use_resource_tracker(fd: int) -> None:
    from multiprocessing import resource_tracker

    look_up(resource_tracker, "_resource_tracker")._fd = fd


# Pools.

CallItem, SafeQueue = look_up(executor, "_CallItem"), look_up(executor, "_SafeQueue")
RemoteTraceback = look_up(executor, "_RemoteTraceback")
RLock = look_up(_thread, "RLock")
#: Registers a function that runs at exit before threads are joined.
before_joining_threads = look_up(threading, "_register_atexit")


def number_of_result(result: Any) -> int:
    """For this and the next two, a result is one of `multiprocessing.Pool`'s."""
    return int(result._job)


def set_in_result(result: Any, index: int, is_success: bool, value: object) -> None:
    result._set(index, (is_success, value))


def fail_result(result: Any, error: BaseException) -> None:
    """Without its callbacks."""
    result._success, result._value, result._pool = False, error, None
    result._event.set()


def is_held_by_this_thread(lock: Any) -> bool:
    return bool(lock._is_owned())


# The rest.

#: The generator behind `random`'s own functions.
GLOBAL_RANDOM = look_up(random, "_inst")
#: The interpreter's `-X` options.
X_OPTIONS: dict[str, Any] = look_up(sys, "_xoptions")


def twisters_memory(source: random.Random) -> bytes:
    """Its words and its place among them, without the 625 integers that `getstate` would make."""
    start, end = object.__basicsize__, _random.Random.__basicsize__
    return bytes(bytes_at(id(source) + start, end - start))
