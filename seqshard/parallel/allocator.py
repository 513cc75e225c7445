"""The setting of CUDA's caching allocator that suits batches of changing length."""

import os

import torch

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def use_expandable_segments(device: torch.device) -> None:
    """Fixed segments fragment when each batch has other sizes, and a long batch then fails with memory to spare.

    A user's own settings stand. So does the allocator of a process that has used it already, whose other code may
    need fixed segments, as for CUDA IPC or a memory pool.
    """
    if not any(map(os.environ.get, ALLOCATOR_VARIABLES)) and not torch.accelerator.memory_reserved(device):
        # torch reads the variables only once, and TrainingArguments may have started CUDA. No public call does this.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
