"""safetensors reads what our writer writes."""

import random

import pytest
import torch
from safetensors.torch import load_file

from seqshard.trainer.output import tensor_files

DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool


@pytest.mark.parametrize("seed", range(5))
def test_any_tensors_come_back(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tensor_files, "_COPY_BYTES", 24)
    draw, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), {}
    for place in range(30):
        shape = [draw.randrange(6) for _ in range(draw.randrange(4))]
        tensor = (9 * torch.rand(shape, generator=generator)).to(draw.choice(DTYPES))
        tensors[f'é"|{place}'] = tensor.transpose(0, -1) if draw.random() < 0.5 else tensor.flatten()[1:]
    tensor_files.write_safetensors(tensors, tmp_path / "file")
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
