"""A table of 64-bit words, in which a loop and its workers see what the others are doing.

    | the job that the loop waits for | for each worker: the columns below |

Each word has one writer. It outlasts a worker, so the loop can tell which sample a dead one was at.
"""

from __future__ import annotations

#: The worker's job, the place in its batch of the sample that is being loaded, and when it began
#: what it must finish within the timeout. The last three add up nanoseconds.
JOB, PLACE, BEGAN, LOADING, COLLATING, SENDING, _COLUMNS = range(7)

#: Jobs are numbered from 1. The loop may wait for `ANY_JOB`, and a worker's may be `SETTING_UP`.
NO_JOB, ANY_JOB, SETTING_UP = 0, -1, -2
NO_PLACE = -1


class Activity:
    def __init__(self, memory: memoryview) -> None:
        words = memory.cast("q")
        self.wanted = words[:1]
        self.rows = [words[start : start + _COLUMNS] for start in range(1, len(words), _COLUMNS)]

    @staticmethod
    def size(workers: int) -> int:
        return 8 * (1 + _COLUMNS * workers)

    def row_with(self, job: int) -> memoryview | None:
        return next((row for row in self.rows if row[JOB] == job), None)

    def seconds(self) -> list[float]:
        """All that the workers have spent on loading, on collating and on sending."""
        return [sum(row[it] for row in self.rows) / 1e9 for it in (LOADING, COLLATING, SENDING)]
