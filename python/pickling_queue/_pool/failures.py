"""The exceptions that a job fails with, and how they get from the worker to the parent."""

from __future__ import annotations

import functools
import pickle
import traceback
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool, _RemoteTraceback
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from .._pickling.decoder import decode
from .._pickling.encoder import Encoder

if TYPE_CHECKING:
    from .._native import _Incoming, _Why

_NAMED = FunctionType, BuiltinFunctionType, MethodType, type


def pack(error: BaseException, encoder: Encoder) -> tuple[str, bytes]:
    """The exception is pickled apart from its traceback, so that the latter always arrives."""
    text = "".join(traceback.format_exception(error))
    try:
        return text, encoder.dumps(error.with_traceback(None))
    except BaseException as cause:
        why = f"the job raised {type(error).__qualname__}, which cannot be pickled: {cause!r}"
        return text, pickle.dumps(pickle.PicklingError(why))


def outcome_of(message: _Incoming | BaseException, is_failure: bool) -> tuple[bool, Any]:
    """Whether a job failed, and its result or its exception."""
    if isinstance(message, BaseException):
        return True, message
    try:
        if not is_failure:
            return False, pickle.loads(message) if type(message) is bytes else decode(message)
        text, data = decode(message)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            raise
        error.add_note("This was raised while unpickling the result of a job.")
        return True, error
    try:
        raised: BaseException = pickle.loads(data)
    except Exception as cause:
        raised = pickle.UnpicklingError(f"the job's exception cannot be unpickled: {cause!r}")
    raised.__cause__ = _RemoteTraceback(f'\n"""\n{text}"""')  # type: ignore[arg-type]
    return True, raised


def of_engine(job: str, why: _Why) -> BaseException:
    kind, words, seconds, pid = why
    if kind == "timed out":
        return TimeoutError(
            f"{job} did not finish within {seconds:g} s, and process {pid} was killed"
        )
    if kind == "no workers":
        return BrokenProcessPool(f"{job} found no worker, since none could be set up: {words}")
    if kind == "unsent":
        return OSError(f"{job} could not be sent: {words}")
    return CancelledError(f"{job} was stopped with its executor")


def name_of(function: Any) -> str:
    """For errors. It is short, and runs none of the function's own code."""
    if type(function) is functools.partial:
        function = function.func
    named = function if isinstance(function, _NAMED) else type(function)
    return getattr(named, "__qualname__", "?")
