"""The exceptions that a job fails with, and how they get from the worker to the parent."""

from __future__ import annotations

import contextlib
import functools
import pickle
import traceback
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from .._native import Message
from .._pickling.decoder import decode
from .._pickling.encoder import dumps
from .._pickling.options import EncoderOptions
from .._private import stdlib
from .._signals import is_interrupt

_NAMED = FunctionType, BuiltinFunctionType, MethodType, type


def pack(error: BaseException, options: EncoderOptions) -> tuple[str, bytes]:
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
        return text, dumps(BaseException.with_traceback(error, None), options)
    except BaseException as cause:
        why = f"the job raised {name}, which cannot be pickled: {_shown(cause)}"
        return text, pickle.dumps(pickle.PicklingError(why))


def outcome_of(
    message: Message | BaseException,
    traceback_kind: type[Exception] = stdlib.RemoteTraceback,
) -> tuple[bool, Any]:
    """Whether a job failed, and its result or its exception. It raises nothing of the job's."""
    if isinstance(message, BaseException):
        return True, message
    try:
        if not message.is_failure:
            return False, decode(message)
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


def naming(job: str, error: BaseException) -> BaseException:
    """Completes an error of the engine's, which knows a job only by its number."""
    error.args = (f"{job} {error}",)
    return error


def name_of(function: Any) -> str:
    """For errors. It is short, and runs none of the function's own code."""
    if type(function) is FunctionType:
        return function.__qualname__
    if type(function) is functools.partial:
        function = function.func
    named = function if isinstance(function, _NAMED) else type(function)
    return getattr(named, "__qualname__", "?")
