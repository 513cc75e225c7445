"""Write tensors from any device with little host memory. safetensors' own writer copies them all to the host first."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import IO

import torch
from safetensors.torch import save
from torch import Tensor

_COPY_BYTES = 2**26


def write_safetensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].itemsize)  # so that each is aligned
    header, end = {}, 0
    for name, one in ordered:
        offsets = end, (end := end + one.nbytes)
        header[name] = {"dtype": _dtype_name(one.dtype), "shape": list(one.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, one in ordered:
            write_values(one, file)


def write_values(tensor: Tensor, file: IO[bytes]) -> None:
    for part in tensor.detach().reshape(-1).split(_COPY_BYTES // tensor.itemsize) if tensor.numel() else ():
        file.write(part.cpu().contiguous().view(torch.uint8).numpy().data)


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    """From the header of a file without values."""
    return str(json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"])
