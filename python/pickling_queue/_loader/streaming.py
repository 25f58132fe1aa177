"""An epoch of a stream. Each worker reads one shard, and the loop takes from each in turn."""

from __future__ import annotations

import itertools
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from .._workers.driver import Death
from . import generators, held
from .checksums import agrees
from .epoch import Epoch, EpochSettings
from .in_process import InProcess
from .makers import BatchConfig, failure
from .report import Incident
from .shard_reader import Checkpoint, Position
from .task import Task, error_for
from .workers import Workers

_tokens = itertools.count()


class _Shard:
    def __init__(self, number: int, stored: dict[str, Any], workers: Workers | InProcess) -> None:
        """`stored` is what `progress` gave, or at an epoch's start no more than the origin."""
        self.number, self.token, self.tasks = number, next(_tokens), deque[Task]()
        self._dumps = workers.dumps
        self.origin: dict[str, Any] = stored["origin"]
        # With no workers, even a shard that has ended is read again, to move the generators on.
        self.has_ended: bool = stored.get("has_ended", False) and isinstance(workers, Workers)
        self.at_end: dict[str, Any] | None = stored.get("at_end")
        fields = {name: stored[name] for name in Position._fields if name in stored}
        if saved := fields.get("checkpoint"):
            fields["checkpoint"] = self._dumps(tuple(Checkpoint(**saved)))
        fields["origin"] = self._packed_origin()
        self.position = Position(**fields)
        #: How many batches its worker has been asked for.
        self.asked = self.position.taken + self.has_ended
        #: Whether a worker has died before its first batch, whose loss no checksum would show.
        self.is_in_doubt = False
        self._stored: tuple[Position, dict[str, Any]] | None = None

    def _packed_origin(self) -> bytes:
        return self._dumps((self.origin["condition"], self.origin["passes"]))

    def start_from(self, condition: dict[str, Any]) -> None:
        self.origin = {"condition": condition, "passes": []}
        self.position = self.position._replace(origin=self._packed_origin())

    def progress(self) -> dict[str, Any]:
        """A framework may ask after every step, when only one shard has moved."""
        if self._stored is None or self._stored[0] is not self.position:
            stored = (position := self.position)._asdict() | {"origin": self.origin}
            if position.checkpoint is not None:
                saved = Checkpoint(*pickle.loads(position.checkpoint))
                texts = {
                    name: it if type(it) is str else generators.to_text(it)
                    for name, it in saved.generators.items()
                }
                stored["checkpoint"] = saved._replace(generators=texts)._asdict()
            self._stored = position, stored
        return self._stored[1] | {"has_ended": self.has_ended, "at_end": self.at_end}

    def next_origin(self) -> dict[str, Any]:
        """Where a fresh copy of the stream would begin the next pass from."""
        statuses = (task.outcome[1] for task in self.tasks if task.outcome is not None)
        ends = self.at_end, *(status.at_end for status in statuses if status is not None)
        if (condition := next(filter(None, ends), None)) is not None:
            return {"condition": condition, "passes": []}
        latest = [self.asked, self.position.taken, self.position.checksum]
        return self.origin | {"passes": [*self.origin["passes"], latest]}


class StreamEpoch(Epoch):
    """`progress` is as `progress()` gives it, or has only each shard's origin."""

    def __init__(
        self,
        settings: EpochSettings,
        config: BatchConfig,
        pipe_seed: int | None,
        progress: dict[str, Any],
    ) -> None:
        super().__init__(settings)
        self._config, self._pipe_seed, self._stored = config, pipe_seed, progress["shards"]
        self._shards: list[_Shard] = []
        self._turn: int = progress.get("turn", 0)

    def _begin(self) -> None:
        self._shards = [_Shard(*it, self._workers) for it in enumerate(self._stored)]
        self._fill()

    def progress(self) -> dict[str, Any]:
        return {"turn": self._turn, "shards": [shard.progress() for shard in self._shards]}

    def next_origins(self) -> list[dict[str, Any]]:
        return [shard.next_origin() for shard in self._shards]

    def _in_turn(self) -> Iterator[_Shard]:
        count = len(self._shards)
        shards = (self._shards[at % count] for at in range(self._turn, self._turn + count))
        return (shard for shard in shards if shard.tasks)

    def _tasks(self) -> Iterator[Task]:
        rounds = itertools.zip_longest(*(shard.tasks for shard in self._in_turn()))
        return (task for tasks in rounds for task in tasks if task is not None)

    def _candidates(self) -> list[Task]:
        if self._settings.in_order and (tasks := self._shards[self._turn].tasks):
            return [tasks[0]]
        heads = (shard.tasks[0] for shard in self._in_turn())
        return list(itertools.islice(heads, 1) if self._settings.in_order else heads)

    def _shard_of(self, task: Task) -> int:
        return task.shard

    def _fill(self, leaving: Task | None = None) -> None:
        window = max(self._settings.prefetch, 1) + (leaving is not None)
        for shard in self._shards if leaving is None else [self._shards[leaving.shard]]:
            while len(shard.tasks) < window and not shard.has_ended:
                shard.tasks.append(Task(shard.position.taken + len(shard.tasks), shard.number))
                self._submit(shard.tasks[-1])

    def _submit(self, task: Task) -> None:
        shard = self._shards[task.shard]
        task.given, shard.asked = shard.position, task.batch + 1
        self._workers.submit(task, (task.batch, shard.token, self._pipe_seed, *shard.position))

    def _let_go(self, task: Task) -> None:
        shard = self._shards[task.shard]
        if task.outcome is not None and task.outcome[1] is not None:
            shard.at_end = shard.at_end or task.outcome[1].at_end
        # The stock loader's persistent workers read these too, and that moves the stream on.
        self._workers.cancel(task, takes_back=not self._settings.is_persistent)

    def _on_death(self, task: Task, death: Death) -> None:
        shard = self._shards[task.shard]
        if not death.is_last:
            self._retried.append(Incident(task.batch, task.shard, None, str(death)))
            shard.is_in_doubt |= task.batch == 0
            return
        # Every replay would come to the same place, so the shard ends here.
        for later in (it for it in shard.tasks if it.batch > task.batch):
            self._workers.cancel(later)
        error = error_for(death, f"batch {task.batch} of shard {task.shard}")
        task.outcome, shard.asked = failure(error, is_empty=True), task.batch

    def _check(self, task: Task) -> None:
        assert task.outcome is not None
        shard, (_, status, place) = self._shards[task.shard], task.outcome
        # A replacement says so too, but may be about to turn out different.
        if task.batch == 0 and shard.position.first is None and status and status.at_start:
            shard.start_from(status.at_start)
        position, difference = shard.position, status and status.difference
        if place is not None and shard.is_in_doubt:
            # The stream may be live, and the dead worker have taken samples with it. If another
            # worker begins with the same batch, it is not.
            shard.position, shard.is_in_doubt = position._replace(first=place[1]), False
            self._read_again(shard)
            return
        if place is not None and not agrees(position.checksum, place[0]):
            difference = f"its first {task.batch} batches differed"
        elif place is not None and task.batch == 0 and not agrees(position.first, place[1]):
            difference, task.given = "its first batch differed", position
        if difference and task.given is not position:
            # The worker knew less than the loop knows now, such as a later state of the stream's.
            self._read_again(shard)
        elif difference:
            task.outcome = failure(self._mismatch(task.shard, difference), is_empty=True)

    def _read_again(self, shard: _Shard) -> None:
        self._workers.restart(shard.number)
        for task in shard.tasks:
            self._submit(task)

    def _mismatch(self, shard: int, difference: str) -> Exception:
        if held.has_part_from("webdataset", self._config.dataset):
            advice = (
                "webdataset seeds its shuffles from the clock unless it is told not to: give "
                "WebDataset a seed, and detshuffle=True; use .compose(wds.detshuffle(n)) in place "
                "of .shuffle(n); and give ResampledShards deterministic=True"
            )
        else:
            advice = (
                "let it draw from the global generators or from one that it holds, keep the time "
                "out of its samples, or give it a state_dict and load_state_dict that cover it all"
            )
        if not self._settings.workers:
            advice += ". If the loop draws from the same generators, give the loader a worker"
        return RuntimeError(
            f"shard {shard} of the stream could not be read again after a death or a resume: "
            f"{difference}, so samples would be missed or repeated. To mend that, {advice}"
        )

    def _mark_done(self, task: Task) -> None:
        assert task.outcome is not None
        shard, (_, status, place) = self._shards[task.shard], task.outcome
        shard.tasks.popleft()
        if status is not None and (status.is_empty or status.is_last):
            shard.has_ended, shard.at_end = True, status.at_end
            while shard.tasks:
                self._workers.cancel(shard.tasks.pop())
        if status is None or not status.is_empty:
            old, (_, checksum, checkpoint, buffered) = shard.position, place or (None,) * 4
            first = old.first if task.batch else checksum
            fields = old.origin, task.batch + 1, checksum, first, checkpoint, old.version_1
            shard.position = Position(*fields, buffered)
        self._turn = (task.shard + 1) % len(self._shards)
