"""A sample as a cache keeps it: its pickle, followed by the memory of each of its large arrays."""

from __future__ import annotations

import pickle
from typing import Any

from .._adapters.placement import Fill, Locate, Placement
from .._native import SHARED_FROM
from .._pickling.decoder import loads
from .._pickling.encoder import Encoder
from .._pickling.options import EncoderOptions


class _InParts(Placement[list[Any]]):
    replaces_original = True

    def copy(self, source: object, size: int, fill: Fill, locate: Locate = None) -> object:
        data = super().copy(source, size, fill)
        return data if size < SHARED_FROM else self.out_of_band(data)

    def finish(self, parts: list[Any]) -> list[Any]:
        all_parts = [b"".join(parts), *self.buffers]
        self.clear()
        return all_parts


to_parts = Encoder(EncoderOptions(), _InParts).encode


def from_parts(parts: list[Any]) -> Any:
    """The sample's arrays lie in the parts themselves."""
    return loads(parts[0]) if len(parts) == 1 else pickle.loads(parts[0], buffers=parts[1:])
