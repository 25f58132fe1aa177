"""What takes the place of workers when there are none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._pickling.encoder import dumps
from .._workers.driver import Death
from . import generators
from .conditions import Tracker
from .generators import Swapped
from .makers import BatchConfig, IndexedMaker, Maker
from .shard_reader import ShardReader
from .task import Task


class _NoSeat:
    #: These are called for each batch, and functions of Python's would be slower.
    restart_clock: Any = staticmethod(type(None))
    places: Any = staticmethod(iter)


class InProcess:
    """Makes each batch in the loop's process, when that is waited for."""

    replaced = 0
    on_death: Callable[[Task, Death], None] | None = None
    dumps = staticmethod(dumps)
    _maker: Maker

    def __init__(self, config: BatchConfig) -> None:
        config.shard_pipes(0)
        self._arguments: tuple[Any, ...] = ()

    def seconds(self) -> list[float]:
        return [self._maker.loading / 1e9, self._maker.collating / 1e9, 0.0]

    def all_time(self, until: float) -> float:
        return 0.0

    def submit(self, task: Task, arguments: tuple[Any, ...]) -> None:
        task.outcome, self._arguments = None, arguments

    def wait(self, tasks: list[Task]) -> None:
        raise NotImplementedError

    def look(self, shard: int) -> None:
        pass

    def cancel(self, task: Task, takes_back: bool = True) -> None:
        pass

    def restart(self, shard: int) -> None:
        raise NotImplementedError

    def check_room(self, task: Task, later: int, why: str) -> None:
        pass

    def close(self, at_once: bool = False) -> None:
        pass


class IndexedInProcess(InProcess):
    """The generators that a batch seeds are put back, since the loop may draw from them too."""

    _maker: IndexedMaker

    def __init__(self, config: BatchConfig) -> None:
        super().__init__(config)
        self._maker = IndexedMaker(config, _NoSeat())

    def wait(self, tasks: list[Task]) -> None:
        known = generators.GLOBAL | self._maker.seeder.held
        states = generators.states_of(known)
        try:
            tasks[0].outcome = self._maker.make(self._arguments)
        finally:
            generators.restore(known, states)


class StreamInProcess(InProcess):
    """The stream draws from the loop's own generators, or after a resume from the `copies`."""

    _maker: ShardReader

    def __init__(self, config: BatchConfig, tracker: Tracker, copies: Swapped) -> None:
        super().__init__(config)
        self._maker, self._copies = ShardReader(config, _NoSeat(), tracker, dumps), copies

    def submit(self, task: Task, arguments: tuple[Any, ...]) -> None:
        if not self._arguments:
            # The stock loader opens the stream at once too, and that may draw random numbers.
            with self._copies:
                self._maker.begin(*arguments[1:])
            self._copies.drop_equal()
        task.outcome, self._arguments = None, arguments

    def wait(self, tasks: list[Task]) -> None:
        with self._copies:
            tasks[0].outcome = self._maker.make(self._arguments)

    def close(self, at_once: bool = False) -> None:
        self._maker.close()
