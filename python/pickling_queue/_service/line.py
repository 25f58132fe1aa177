"""The calls that wait in the parent, so that those of a batched method can gather.

A *group* becomes one job: calls of one batched method, or one other call. It is *open* while more
may join it. A call that is not batched closes all groups, so that it neither passes an earlier
call nor is passed by a later one.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .batching import BatchRule


@dataclass(eq=False)
class Group:
    name: str
    rule: BatchRule | None
    #: When its first call has waited long enough for others, by `time.monotonic`.
    due: float
    #: Each call's snapshot, by its number.
    calls: dict[int, Any] = field(default_factory=dict)


class Line:
    def __init__(self) -> None:
        #: As keys, in the order of their first calls.
        self.groups: OrderedDict[Group, None] = OrderedDict()
        self._open: dict[str, Group] = {}
        self._group_of: dict[int, Group] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._group_of

    def add(self, number: int, name: str, rule: BatchRule | None, snapshot: Any) -> None:
        if rule is None:
            self.close_groups()
        group = self._open.get(name)
        group = group or Group(name, rule, time.monotonic() + (rule.max_wait if rule else 0))
        if rule is not None and len(group.calls) + 1 < rule.max_size:
            self._open[name] = group
        else:
            self._open.pop(name, None)
        # One statement with no call, so that Ctrl-C cannot leave half of it done.
        self.groups[group], self._group_of[number], group.calls[number] = None, group, snapshot

    def remove(self, number: int) -> bool:
        """Returns whether the call was there."""
        if (group := self._group_of.pop(number, None)) is not None:
            group.calls.pop(number, None)
            if not group.calls:
                self._drop(group)
        return group is not None

    def close_groups(self) -> None:
        self._open.clear()

    def take(self, free: int, workers: int) -> Iterator[Group]:
        """Gives the groups that are to be sent now, if there are `free` more workers than jobs.

        An open one waits for a free worker, and grows meanwhile. Of the closed ones, each worker
        may have one more waiting, so that it need not wait for the parent in between.
        """
        while (group := self.next_due(free, workers)) is not None:
            self._drop(group)
            free -= 1
            yield group

    def next_due(self, free: int, workers: int) -> Group | None:
        for group in self.groups:
            if self._open.get(group.name) is not group:
                return group if free + workers > 0 else None
            if group.due <= time.monotonic():
                return group if free > 0 else None
        return None

    def deadline(self) -> float | None:
        """When the next open group falls due, if that is yet to come."""
        now = time.monotonic()
        return min((it.due for it in self._open.values() if it.due > now), default=None)

    def _drop(self, group: Group) -> None:
        del self.groups[group]
        if self._open.get(group.name) is group:
            del self._open[group.name]
        for number in group.calls:
            self._group_of.pop(number, None)
