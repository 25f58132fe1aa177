"""polars' frames and series, by way of Arrow. Their own pickles are one more copy at each end."""

from __future__ import annotations

import importlib.util
from typing import Any

import polars as pl

from . import MessageWriter

#: For a smaller column, the way through Arrow costs more than it saves.
_LARGE = 64 << 10
#: The dtypes that come back from Arrow unchanged.
_DTYPES = (
    *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
    *(pl.Float32, pl.Float64, pl.Boolean, pl.String, pl.Binary, pl.Date, pl.Datetime, pl.Duration),
)
_HAS_ARROW = importlib.util.find_spec("pyarrow") is not None and hasattr(pl, "CompatLevel")


def reduce_frame(frame: pl.DataFrame, writer: MessageWriter) -> Any:
    if not (_HAS_ARROW and writer.placement.shares_memory and frame.width):
        return NotImplemented
    if type(frame) is not pl.DataFrame or frame.estimated_size() < _LARGE * frame.width:
        return NotImplemented
    return pl.DataFrame, (frame.to_dict(),)


def reduce_series(series: pl.Series, writer: MessageWriter) -> Any:
    if not (_HAS_ARROW and writer.placement.shares_memory and type(series) is pl.Series):
        return NotImplemented
    # Arrow's C interface cannot carry such a name.
    if (
        "\0" in series.name
        or not _is_plain(series.dtype)
        or (size := series.estimated_size()) < _LARGE
    ):
        return NotImplemented
    array = series.to_arrow(compat_level=pl.CompatLevel.newest())
    # What a filter leaves of some text still lies in all of that text's buffers.
    if array.get_total_buffer_size() > 2 * (size + 16 * len(series)):
        return NotImplemented
    return _rebuild, (series.name, array, series.flags["SORTED_ASC"], series.flags["SORTED_DESC"])


def _is_plain(dtype: Any) -> bool:
    return _is_plain(dtype.inner) if isinstance(dtype, pl.Array) else isinstance(dtype, _DTYPES)


def _rebuild(name: str, array: Any, ascends: bool, descends: bool) -> pl.Series:
    series = pl.Series(name, array)
    return series.set_sorted(descending=descends) if ascends or descends else series
