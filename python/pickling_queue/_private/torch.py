"""torch's private names. Those that its pickles contain are a format, and are not among these."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.data import DataLoader

from . import look_up

_torch = functools.partial(look_up, torch)

# Tensors.

rebuild_tensor = _torch("_utils._rebuild_tensor")
rebuild_quantised = _torch("_utils._rebuild_qtensor")
rebuild_subclass = _torch("_tensor._rebuild_from_type_v2")
PLAIN_REBUILDS = _torch("_utils._rebuild_tensor_v2"), _torch("_utils._rebuild_tensor_v3")
PARAMETER_REBUILDS = (
    _torch("_utils._rebuild_parameter"),
    _torch("_utils._rebuild_parameter_with_state"),
)
nested_view = _torch("_nested_view_from_buffer")
make_subclass = _torch("Tensor._make_subclass")
#: torch keeps each sparse tensor that it unpickles on a list until this is called.
check_loaded_sparse_tensors = _torch("_utils._validate_loaded_sparse_tensors")
#: A context in which a subclass acts as a plain tensor.
as_plain_tensors = _torch("_C.DisableTorchFunctionSubclass")
set_conj, set_neg = _torch("_C._set_conj"), _torch("_C._set_neg")

from_dlpack = _torch("_C._from_dlpack")
count_modes = _torch("_C._len_torch_function_stack")
keys_of = _torch("_C._dispatch_keys")
_CONJUGATE, _NEGATIVE = _torch("_C.DispatchKey.Conjugate"), _torch("_C.DispatchKey.Negative")


def is_lazy(tensor: Tensor) -> bool:
    """Whether a tensor is yet to be conjugated or negated.

    `is_conj` and `is_neg` give up the GIL, and a daemon thread that is in one at exit aborts the
    process.
    """
    keys = keys_of(tensor)
    return bool(keys.has(_NEGATIVE) or (tensor.dtype.is_complex and keys.has(_CONJUGATE)))


def plain_keys() -> list[Any]:
    """The dispatch keys of a tensor that is no more than its elements, in and out of inference.

    Each set is given as its `repr` if this torch does not compare them by value.
    """
    key, key_set = _torch("_C.DispatchKey"), _torch("_C.DispatchKeySet")
    in_inference = key_set(key.CPU) | key_set(key.AutocastCPU)
    sets = [in_inference | key_set(key.ADInplaceOrView) | key_set(key.AutogradCPU), in_inference]
    return sets if key_set(key.CPU) == key_set(key.CPU) else [repr(it) for it in sets]


def changes_to(tensor: Tensor) -> int:
    """How often it has been changed in place. Raises `RuntimeError` for one from inference mode."""
    return tensor._version


def apply_to_tensors(module: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Replaces each of a module's tensors with what `function` makes of it."""
    return module._apply(function)


# Storages.

#: torch's own method, which `_torch.sharing` goes on to wrap.
is_shared = _torch("UntypedStorage.is_shared")
#: The methods that move a storage into a file of torch's own.
MOVES_TO_FILE = "_share_fd_cpu_", "_share_filename_cpu_"
#: Exchanges the memory of two storages. An older torch lacks it.
swap_memory = _torch("UntypedStorage._swap_data_ptr_")
#: How torch's collate function gets its memory, and how many copies of that function do.
new_shared = _torch("UntypedStorage._new_shared")


def replace_new_shared(function: Callable[..., UntypedStorage]) -> None:
    UntypedStorage._new_shared = staticmethod(function)  # type: ignore[method-assign]


def has_shared_file(storage: Any) -> bool:
    """For a storage whose `is_shared` is true, as it also is for a file that torch has mapped."""
    try:
        return bool(storage._get_shared_fd() >= 0)
    except RuntimeError:
        return True  # It is shared by name.


def typed_storage(storage: UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Without torch's warning that such storages are deprecated."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def untyped_storage(storage: Any) -> Any:
    """The storage itself, or what a typed one wraps. This too gives no warning."""
    return getattr(storage, "_untyped_storage", storage)


def identity_of(storage: Any) -> int:
    """The same for all of Python's objects for one untyped storage."""
    return int(storage._cdata)


# Loaders.

ExceptionWrapper = _torch("_utils.ExceptionWrapper")
BaseIterator = _torch("utils.data.dataloader._BaseDataLoaderIter")
share_pipe_seed = _torch("utils.data.dataloader._share_dist_seed")
pin_memory = _torch("utils.data._utils.pin_memory.pin_memory")
#: From a loader's base seed and a worker's id, that worker's seed for NumPy.
numpy_seed_for = _torch("utils.data._utils.worker._generate_state")
collate = _torch("utils.data._utils.collate.collate")
collate_tensors = _torch("utils.data._utils.collate.collate_tensor_fn")
#: `default_collate`'s function for each type.
COLLATE_FUNCTIONS = _torch("utils.data._utils.collate.default_collate_fn_map")
IS_COLLATING_KNOWN = all((collate, collate_tensors, COLLATE_FUNCTIONS, new_shared))

_worker = _torch("utils.data._utils.worker")


def set_worker_info(**fields: Any) -> None:
    """What `get_worker_info` is to give in this process."""
    _worker._worker_info = _worker.WorkerInfo(**fields)


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Its batch sampler if it makes batches, and else its sampler."""
    return loader._index_sampler


def is_batched(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def has_own_iterator(kind: type[DataLoader[Any]]) -> bool:
    return kind._get_iterator is not DataLoader._get_iterator


def forget_iterator(loader: DataLoader[Any]) -> None:
    """The one that it keeps for its persistent workers."""
    loader._iterator = None
