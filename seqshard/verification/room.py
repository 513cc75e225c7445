"""Whether a check fits this machine's memory. A host that runs out of it may freeze."""

import psutil
import torch


def lack_of_room(weights: int, dtype: torch.dtype, ranks: int, device: str) -> str | None:
    """Each rank holds weights and gradients, and rank 0 also the reference's. Those in fp64 join the fp32 ones."""
    size = 4 if dtype == torch.float32 else 4 + dtype.itemsize
    needed = size * weights * (2 * ranks + 2 if device == "cpu" else ranks + 1)
    if needed <= (memory := psutil.virtual_memory().total):
        return None
    return (
        f"Its {weights:,} weights need {needed / 2**30:,.0f} GiB on {ranks} ranks, and this machine has "
        f"{memory / 2**30:,.0f}."
    )
