"""JAX's arrays, by way of NumPy's. Their own pickles have the elements as `bytes`."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from .._native import SHARED_FROM
from . import MessageWriter


def reduce_array(array: Any, writer: MessageWriter) -> Any:
    """The array arrives on the default device, as from JAX's own pickle."""
    if array.nbytes < SHARED_FROM or array.weak_type or not writer.placement.shares_memory:
        return NotImplemented
    return jax.device_put, (np.asarray(array),)
