"""What the native codec needs to know of torch."""

from collections.abc import Callable

import torch
import torch.multiprocessing

from .._native import know_torch
from .._private import torch as torch_private

#: DLPack's code for each kind of element.
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


def introduce(rebuild: Callable[..., torch.Tensor]) -> None:
    """With a torch that lacks any of this, the codec goes on declining tensors."""
    needed = {
        "count_modes": torch_private.count_modes,
        "from_dlpack": torch_private.from_dlpack,
        "is_shared": torch_private.is_shared,
        "keys_of": torch_private.keys_of,
    }
    if all(needed.values()):
        dtypes = [(getattr(torch, name), name) for name in _DTYPES.split()]
        facts = {
            "tensor": torch.Tensor,
            "stock_reducer": torch.multiprocessing.reductions.reduce_tensor,
            "rebuild": rebuild,
            "dtypes": [
                (it, name, _CODES[name.rstrip("0123456789")], 8 * it.itemsize)
                for it, name in dtypes
            ],
            "plain_keys": torch_private.plain_keys(),
        }
        know_torch(needed | facts)
