"""What the kernel says of a process, in `/proc/PID/stat`."""

import os
from pathlib import Path
from typing import NamedTuple

_PF_FORKNOEXEC = 0x40


class Status(NamedTuple):
    is_zombie: bool
    #: Whether it has run no new program since it was forked.
    is_fork: bool
    #: How long it has run, with the children that it has waited for.
    seconds: float


def status_of(pid: int) -> Status:
    """Raises `OSError` if there is no such process."""
    # The name before these may have spaces and brackets of its own.
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    state, flags, ticks = fields[0], int(fields[6]), sum(map(int, fields[11:15]))
    return Status(state == b"Z", bool(flags & _PF_FORKNOEXEC), ticks / os.sysconf("SC_CLK_TCK"))
