"""How a task of an event loop waits for a queue, with no thread."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from .._native import Pause

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

#: A pause that only lets the loop's other tasks run.
YIELD = Pause(0)
#: Tasks that never have to wait make that pause once the queue has had this many seconds in one
#: pass of their loop. A pass costs as much as a hundred small messages.
_TURN = 0.001
#: The clock costs a sixth of such a message, so quick ones read it only once in this many.
_LOOK_EVERY = 16


@dataclass
class _Line:
    front: asyncio.Lock
    length: int = 0


class Pauses:
    """The waits of one queue in this process, so that closing it can end them."""

    def __init__(self) -> None:
        self._wakers: set[Callable[[], object]] = set()
        #: Each message counts this down, and asks `is_turn_over` if that leaves nothing.
        self.until_look = 0
        self._looked_at = self._turn_ends = 0.0
        #: The loops in whose present pass the queue has had a turn.
        self._served: set[object] = set()
        #: By loop, and by whether they put: the tasks that wait.
        self.lines: dict[tuple[object, bool], _Line] = {}

    def has_line(self, puts: bool) -> bool:
        """Whether tasks of this loop wait. It is quicker to look first if there are any `lines`."""
        import asyncio

        return (asyncio.get_running_loop(), puts) in self.lines

    async def repeat(self, attempt: Callable[[], T | Pause], pause: Pause | None, puts: bool) -> T:
        """Gives what `attempt` does in the end. Its last try gave `pause`, unless other tasks wait.

        Those tasks go first, so that only one task at a time has a descriptor, and is woken.
        """
        import asyncio

        key = asyncio.get_running_loop(), puts
        line = self.lines.setdefault(key, _Line(asyncio.Lock()))
        line.length += 1
        try:
            async with line.front:
                outcome = pause or attempt()
                while isinstance(outcome, Pause):
                    await self.wait(outcome)
                    outcome = attempt()
                return outcome
        finally:
            line.length -= 1
            if not line.length:
                del self.lines[key]

    def is_turn_over(self) -> bool:
        """Whether the task is to let the loop's others run."""
        before, self._looked_at = self._looked_at, (now := time.monotonic())
        self.until_look = _LOOK_EVERY if now - before < _TURN / 10 else 1
        if now < self._turn_ends:
            return False
        import asyncio

        if (loop := asyncio.get_running_loop()) in self._served:
            return True
        loop.call_soon(self._served.discard, loop)
        self._served.add(loop)
        self._turn_ends = now + _TURN
        return False

    async def wait(self, pause: Pause) -> None:
        """Waits for what an attempt said."""
        import asyncio

        descriptors, seconds = pause.descriptors, pause.seconds
        if not descriptors:
            return await asyncio.sleep(seconds or 0)
        loop, fd = asyncio.get_running_loop(), descriptors[0].fileno()
        woken: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        def wake_from_any_thread() -> None:
            if os.getpid() == pid and not loop.is_closed():
                loop.call_soon_threadsafe(wake)

        pid, timer = os.getpid(), None if seconds is None else loop.call_later(seconds, wake)
        try:
            self._wakers.add(wake_from_any_thread)
            loop.add_reader(fd, wake)
            await woken
        finally:
            self._wakers.discard(wake_from_any_thread)
            if timer is not None:
                timer.cancel()
            if not loop.is_closed():
                loop.remove_reader(fd)
            for descriptor in descriptors:
                descriptor.close()

    def wake_all(self) -> None:
        for wake in list(self._wakers):
            wake()
