"""Telling a signal handler's exception from a call's own.

A handler may raise any type at any bytecode, as one for SIGALRM raises `TimeoutError`. Its caller
must get that exception as it is. So code that turns errors into others, or ignores them, asks here.
"""

import dis
from types import FrameType


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal handler raised it, and not the code that was running."""
    trace = last = error.__traceback__
    while trace is not None:
        # The first frame holds the error, and a look at its variables would tie the two in a cycle.
        if trace is not error.__traceback__ and _is_handler(trace.tb_frame):
            return True
        last, trace = trace, trace.tb_next
    # Python's own handler for Ctrl-C has no frame.
    if last is None or not isinstance(error, KeyboardInterrupt):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS"


def _is_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts, which is also its caller's."""
    given = [it for value in frame.f_locals.values() for it in _parts(value)]
    return frame.f_back is not None and any(value is frame.f_back for value in given)


def _parts(value: object) -> tuple[object, ...]:
    return value[:3] if type(value) is tuple else (value,)
