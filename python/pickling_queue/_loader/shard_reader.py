"""One shard of a stream, as numbered batches. A *pass* is one `iter` of it.

A reader that has made the batch before goes on from there. A fresh one, after a death or a resume,
must first get to the `Position` that the loop is at. It tries these in turn:

1. If the stream keeps a state, it loads the one from before the loop's last batch, and reads that
   batch again. If the checksum is right, and the stream has as much buffered as it had then, the
   state is exact.
2. It *replays* the pass from its start, and compares the checksum of all the batches.
3. If the stream does not repeat itself at all, it takes the stream's own state on trust. With no
   such state, or one that is known to leave out a buffer, it reports the difference.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterator
from time import monotonic_ns
from types import GeneratorType
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe, graph_settings

from .._digests.fingerprint import fingerprint
from . import buffers, generators
from .checksums import NOTHING, Checksum, Summer, agrees
from .conditions import Tracker
from .makers import (
    BadSample,
    BatchConfig,
    BatchStatus,
    Maker,
    Reply,
    Watched,
    capture,
    cause_of,
    failure,
)

#: A stream that raises this often in a row is taken to be broken, and not to have bad samples.
MOST_BAD_IN_A_ROW = 10_000


class Position(NamedTuple):
    """What the loop has had of a shard. Each job has it, so its large parts are pickled once."""

    #: A condition or `None`, and the passes that have been read since then. See `states`.
    origin: bytes
    taken: int = 0
    #: Of all those batches, and of the first. Each is `None` if it is not known.
    checksum: Checksum | None = NOTHING
    first: Checksum | None = None
    #: From before the last of them: a `Checkpoint`, if the stream keeps a state.
    checkpoint: bytes | None = None
    #: For a pass that a state of version 1 has begun: see `states.migrated`.
    version_1: dict[str, Any] | None = None
    #: With a checkpoint: how many items the stream had buffered after the last of them.
    buffered: dict[str, int] | None = None


class Checkpoint(NamedTuple):
    batch: int
    #: Of the batches before that one.
    checksum: Checksum | None
    state: Any
    #: The states of the generators that have been drawn from in this pass.
    generators: dict[str, Any]


class ShardReader(Maker):
    """`dumps` pickles a checkpoint."""

    def __init__(
        self, config: BatchConfig, seat: Watched, tracker: Tracker, dumps: Callable[[Any], bytes]
    ) -> None:
        super().__init__(config, seat)
        self.tracker, self._dumps, self._token = tracker, dumps, -1
        info = torch.utils.data.get_worker_info()
        self._shard = info.id if info else 0
        self._samples: Iterator[Any] | None = None
        self._next_batch = self._next_sample = 0
        self._summer, self._checksum = Summer(), NOTHING
        self._pipe_seed: int | None = None
        self._version_1: dict[str, Any] | None = None
        #: Why the pass could not be opened or replayed.
        self._failure: BatchStatus | None = None
        #: Whether a batch has been read in this pass, and the condition that is yet to be sent.
        self._has_begun = False
        self._at_start: dict[str, Any] | None = None

    def make(self, job: tuple[Any, ...]) -> Reply:
        """A job has the batch's number, what tells passes apart, a data pipe's seed and a
        `Position`'s fields.

        The reply's last part has the checksums before and after the batch, its checkpoint, and
        what the stream has buffered.
        """
        batch, *details = job
        if details[0] != self._token:
            self.begin(*details)
        if self._failure is not None:
            return None, copy.copy(self._failure), None
        while self._next_batch < batch:
            self._read(BatchStatus())
        status, before = BatchStatus(), self._checksum
        try:
            checkpoint = self._checkpoint() if self.tracker.has_state and batch else None
            made = self._read(status)
            buffered = checkpoint and buffers.counts_in(self._samples)
            status.at_start, self._at_start = self._at_start, None
            if self._samples is None and self._config.keeps_dataset:
                status.at_end = self.tracker.at_end()
        except Exception:
            return failure(capture("as it saved the stream's state"), is_empty=True)
        place = before, self._checksum, checkpoint, buffered
        return made, None if status == _ORDINARY else status, place

    def begin(self, token: int, pipe_seed: int | None, *fields: Any) -> None:
        """Opens a pass, and gets to the position. The next reply says if that has failed."""
        position, self._token, self._pipe_seed = Position(*fields), token, pipe_seed
        try:
            self._failure = None
            difference = self.tracker.is_fresh and self._catch_up(*pickle.loads(position.origin))
            self._version_1 = position.version_1
            self.close()
            self.tracker.begin_pass()
            if difference := difference or self._get_to(position):
                self._failure = BatchStatus(difference=difference, is_empty=True)
        except Exception:
            self._failure = BatchStatus(error=capture("as it opened the dataset"), is_empty=True)

    def close(self) -> None:
        """Drops the pass that is open, if any."""
        if self._samples is not None:
            self._samples = None
            self.tracker.end_pass()

    def _catch_up(self, condition: dict[str, Any] | None, passes: list[Any]) -> str | None:
        """Returns how the stream has differed, if it carries that into this pass."""
        # In the loop's process, the global generators are as this pass needs them already.
        kept = {} if self._config.workers else generators.states_of(generators.GLOBAL)
        self.tracker.restore(condition)
        difference = None
        for read, taken, checksum in passes:
            self.tracker.begin_pass()
            differs = self._read_up_to(Position(b"", taken, checksum), None)
            while self._samples is not None and self._next_batch < read:
                self._read(BatchStatus())
            self._samples = None
            self.tracker.end_pass()
            if differs and not self.tracker.is_describable:
                difference = "an earlier epoch differed, from which it carries something over"
        generators.restore(generators.GLOBAL, kept)
        return difference

    def _get_to(self, position: Position) -> str | None:
        """Returns how the stream has differed, if it cannot."""
        saved = Checkpoint(*pickle.loads(position.checkpoint)) if position.checkpoint else None
        saved = saved if self.tracker.has_state else None
        shortfall = None
        if saved is not None and saved.checksum is not None:
            if self._read_up_to(position, saved) is None:
                shortfall = buffers.shortfall(position.buffered, buffers.counts_in(self._samples))
                if shortfall is None:
                    return None
            self._rewind()
        difference = self._read_up_to(position, None)
        if difference is None or saved is None or (type(saved.state) is dict and not saved.state):
            return difference
        if shortfall is not None:
            return f"{shortfall}, and {difference}"
        self._rewind()
        self._read_up_to(position._replace(checksum=None), saved)
        self._checksum = position.checksum or NOTHING
        return None

    def _rewind(self) -> None:
        self._samples = None
        self.tracker.rewind()

    def _read_up_to(self, position: Position, start: Checkpoint | None) -> str | None:
        self._open(start)
        while (number := self._next_batch) < position.taken:
            made = self._read(status := BatchStatus())
            if status.is_empty:
                return f"it had given {position.taken} batches, and now ended after {number}"
            if number == 0 and not self._is_first_batch(made, position):
                return "its first batch differed"
        if not agrees(position.checksum, self._checksum):
            return f"its first {position.taken} batches differed"
        return None

    def _is_first_batch(self, made: Any, position: Position) -> bool:
        digest = self._version_1["digest"] if self._version_1 else None
        return agrees(position.first, self._checksum) and not (digest and digest != digest_of(made))

    def _open(self, start: Checkpoint | None) -> None:
        dataset, number = self._config.dataset, start.batch if start else 0
        self._seat.restart_clock()
        self._next_batch, self._next_sample = number, number * (self._config.batch_size or 1)
        self._checksum, self._has_begun = (start and start.checksum) or NOTHING, False
        if self._version_1 and self._version_1["seeds_start"]:
            generators.seed_all(self._version_1["seed"])
        if isinstance(dataset, IterDataPipe) and self._pipe_seed is not None:
            graph_settings.apply_random_seed(
                dataset, torch.Generator().manual_seed(self._pipe_seed)
            )
        if start is not None:
            self.tracker.load(start.state)
        self._samples = iter(dataset)
        if start is not None:
            generators.restore(self.tracker.generators, start.generators)

    def _checkpoint(self) -> bytes | None:
        if self._samples is None:
            return None
        tracker, state = self.tracker, self._config.dataset.state_dict()
        states = generators.states_of(tracker.generators).items()
        drawn = {name: it for name, it in states if it != tracker.start_states.get(name)}
        return self._dumps((self._next_batch, self._checksum, state, drawn))

    def _read(self, status: BatchStatus) -> Any:
        """Even a batch that is replayed is collated, since that may draw random numbers."""
        config, number, began, made = self._config, self._next_batch, monotonic_ns(), None
        self._seat.restart_clock()
        self._next_batch += 1
        if self._version_1 and self.tracker.has_state and number:
            generators.seed_all(self._version_1["seed"] + number * max(config.workers, 1))
        try:
            samples = self._take(size := config.batch_size or 1, status.skipped)
            status.is_empty = not samples or (config.drop_last and len(samples) < size)
            status.is_last = self._samples is None
            made = None if status.is_empty else self._collate(samples, began)
            if not status.is_empty:
                self._checksum = self._summer.after(made, self._checksum)
        except BadSample as bad:
            status.error = bad.args[0]
        except Exception:
            status.error = capture(f"as it made batch {number} of its shard")
        if not self._has_begun:
            self._has_begun, self._at_start = True, self.tracker.at_start()
        return made

    def _take(self, count: int, skipped: list[tuple[Any, str]]) -> list[Any]:
        samples, bad_in_a_row = list[Any](), 0
        while self._samples is not None and len(samples) < count:
            try:
                samples.append(next(self._samples))
                bad_in_a_row = 0
            except StopIteration:
                self._samples = None
                if bad_in_a_row:
                    skipped[-1] = skipped[-1][0], f"{skipped[-1][1]} (the shard ended there)"
            except Exception as error:
                bad_in_a_row += 1
                # A generator that has raised is finished, so skipping would drop all its rest.
                is_over = type(self._samples) is GeneratorType or bad_in_a_row >= MOST_BAD_IN_A_ROW
                if is_over or not self._config.skips:
                    doing = f"as it read sample {self._next_sample} of shard {self._shard}"
                    doing += ", after which the stream cannot go on" if is_over else ""
                    raise BadSample(capture(doing)) from None
                skipped.append((self._next_sample, cause_of(error)))
            finally:
                self._next_sample += 1
        return samples


_ORDINARY = BatchStatus()


def digest_of(value: object) -> str | None:
    """`None` if it has no fingerprint, and so cannot be checked."""
    try:
        return fingerprint(value)[:16]
    except Exception:
        return None
