"""Keep weights where rank 0 can read them without the other ranks."""

import errno
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from seqshard.trainer.export import weight_files
from seqshard.trainer.output.tensor_files import write_values
from seqshard.trainer.sharding.collect import Weights


def snapshot(weights: Weights, folder: Path) -> Weights:
    """In memory if they fill only one weight file. Or else in a file without a name, which lasts as long."""
    if weights.nbytes <= weight_files.FILE_BYTES:
        return Weights(weights.layout, weights.state().__getitem__)
    if shutil.disk_usage(folder).free < 2 * weights.nbytes:
        raise OSError(errno.ENOSPC, "the copy and the saved model would not both fit")
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    layout, firsts, offsets = weights.layout, weights.first_names(), dict[str, int]()

    def read(name: str) -> Tensor:
        file.seek(offsets[firsts[name]])
        values = torch.empty_like(layout[name], device="cpu")
        file.readinto(values.view(-1).view(torch.uint8).numpy().data)
        return values

    weakref.finalize(read, _close, file).atexit = False  # a script may save as it exits
    for name in dict.fromkeys(firsts.values()):
        offsets[name] = file.tell()
        write_values(weights.read(name), file)
    file.flush()
    return Weights(layout, read)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # it would try again what a full disk has refused
        file.close()
