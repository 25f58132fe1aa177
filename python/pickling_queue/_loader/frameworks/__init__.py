"""Mending what Lightning and accelerate get wrong when they resume one of our loaders.

Neither has a public way to do that, so some of their private methods are wrapped, once a loader of
ours meets them. The wrappers leave every other kind of loader alone.
"""

from __future__ import annotations

import sys

from ..._private import warn_of_change
from . import accelerate, lightning

#: By the module that shows a framework to be loaded.
_UNATTACHED = {
    "accelerate.data_loader": accelerate.attach,
    "lightning.pytorch.loops.fit_loop": lightning.attach,
    "pytorch_lightning.loops.fit_loop": lightning.attach,
}


def attach() -> None:
    for name in [name for name in _UNATTACHED if name in sys.modules]:
        try:
            _UNATTACHED.pop(name)(sys.modules[name])
        except AttributeError:
            warn_of_change(name, "a resume under it may repeat or miss batches")
