"""For the scripts that tests run under torchrun."""

import gc

import torch
import torch.distributed as dist


def leave_group():
    """Ends gloo's threads, which would make torch abort if one asked for the GIL during the exit.

    That takes the group's last reference. A model holds one, and so does `torch.distributed.nn` if
    it is imported after the group is made.
    """
    gc.collect()
    # torch 2.3 drops a group with the GIL held, and so hangs if one of those threads is freeing a
    # tensor. It lets go of the GIL to drop a backend.
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del backend
