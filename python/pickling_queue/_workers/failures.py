"""The exceptions that a job fails with, and how they get from the worker to the parent."""

from __future__ import annotations

import contextlib
import functools
import pickle
import traceback
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from .._pickling.decoder import decode
from .._pickling.encoder import Encoder
from .._signals import is_interrupt

if TYPE_CHECKING:
    from .._native import _Incoming, _Why

_NAMED = FunctionType, BuiltinFunctionType, MethodType, type


class QueueRefused(OSError):
    """A job's message could not be put on the queue."""


def pack(error: BaseException, encoder: Encoder) -> tuple[str, bytes]:
    """The exception is pickled apart from its traceback, so that the latter always arrives.

    Any of its own code may raise, here and in `outcome_of`.
    """
    name = type(error).__qualname__
    try:
        text = "".join(traceback.format_exception(error))
    except BaseException:
        frames = "".join(traceback.format_tb(error.__traceback__))
        text = f"Traceback (most recent call last):\n{frames}{name}\n"
    try:
        return text, encoder.dumps(BaseException.with_traceback(error, None))
    except BaseException as cause:
        why = f"the job raised {name}, which cannot be pickled: {_shown(cause)}"
        return text, pickle.dumps(pickle.PicklingError(why))


def outcome_of(
    message: _Incoming | BaseException,
    is_failure: bool,
    traceback_kind: type[Exception] = _RemoteTraceback,
) -> tuple[bool, Any]:
    """Whether a job failed, and its result or its exception. It raises nothing of the job's."""
    if isinstance(message, BaseException):
        return True, message
    try:
        if not is_failure:
            return False, pickle.loads(message) if type(message) is bytes else decode(message)
        text, data = decode(message)
    except BaseException as error:
        add_note(error, "This was raised while unpickling the result of a job.")
        return True, error
    try:
        if not issubclass(type(raised := pickle.loads(data)), BaseException):
            raise TypeError(f"it comes back as a {type(raised).__qualname__}")
    except BaseException as cause:
        if is_interrupt(cause):
            return True, cause
        raised = pickle.UnpicklingError(f"the job's exception cannot be unpickled: {_shown(cause)}")
    # A frozen dataclass would refuse an assignment.
    vars(BaseException)["__cause__"].__set__(raised, traceback_kind(f'\n"""\n{text}"""'))
    return True, raised


def add_note(error: BaseException, note: str) -> None:
    """Unless the exception refuses it."""
    with contextlib.suppress(Exception):
        error.add_note(note)


def _shown(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:
        return type(error).__qualname__


def of_engine(job: str, why: _Why) -> BaseException:
    kind, words, seconds, pid = why
    if kind == "timed out":
        return TimeoutError(
            f"{job} did not finish within {seconds:g} s, and process {pid} was killed"
        )
    if kind == "no workers":
        return BrokenProcessPool(f"{job} found no worker, since none could be set up: {words}")
    if kind == "unsent":
        return QueueRefused(f"{job} could not be sent: {words}")
    return CancelledError(f"{job} was stopped with its pool")


def name_of(function: Any) -> str:
    """For errors. It is short, and runs none of the function's own code."""
    if type(function) is functools.partial:
        function = function.func
    named = function if isinstance(function, _NAMED) else type(function)
    return getattr(named, "__qualname__", "?")
