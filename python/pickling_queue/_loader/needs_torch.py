"""What asking for `pq.DataLoader` gives with no torch. It needs nothing of the native module."""

import importlib.util


def check_for_torch() -> None:
    """Raises `AttributeError`, so that `hasattr` is false."""
    if importlib.util.find_spec("torch") is None:
        raise AttributeError('pq.DataLoader needs torch: pip install "pickling-queue[torch]"')
