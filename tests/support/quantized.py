"""Tiny checkpoints in the formats that models ship in, each with the values that it stands for."""

import json
from itertools import product

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stock_quantized(folder, kind, auto_class=AutoModelForCausalLM, dtype=torch.float32, **settings):
    """As a QLoRA script loads it. In training mode, where a CPU's int8 layers round only their weights."""
    if kind == "int8":
        settings = {"load_in_8bit": True, "llm_int8_threshold": 0.0, **settings}
    else:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": True, **settings}
    options = {"dtype": dtype, "device_map": "cpu", "attn_implementation": "eager"}
    return auto_class.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**settings), **options).train()


def ship_bitsandbytes(folder, kind, **settings):
    """Replaces the checkpoint in `folder`, and gives the stock model that it holds."""
    model, tokenizer = stock_quantized(folder, kind, **settings), AutoTokenizer.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def ship_fp8(folder, block=8, suffix="_scale_inv"):
    def encode(name, weight):
        if weight.ndim != 2 or not name.endswith("proj.weight"):
            return None
        codes, values = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
        scales = torch.empty([-(-size // block) for size in weight.shape])
        for row, column in product(*map(range, scales.shape)):  # the last ones may be shorter
            part = slice(row * block, (row + 1) * block), slice(column * block, (column + 1) * block)
            scales[row, column] = scale = weight[part].abs().max() / 448
            codes[part] = (weight[part] / scale).to(codes.dtype)
            values[part] = codes[part].float() * scale
        return {name: codes, name + suffix: scales}, values

    return _ship(folder, encode, {"quant_method": "fp8", "weight_block_size": [block, block]})


def ship_mxfp4(folder):
    """gpt-oss's experts, with random codes."""
    generator = torch.Generator().manual_seed(0)

    def encode(name, weight):
        if weight.ndim != 3:
            return None
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        exponents = torch.randint(-5, -3, codes.shape[:-1], generator=generator)
        blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored = {f"{name}_blocks": blocks, f"{name}_scales": (exponents + 127).to(torch.uint8)}
        return stored, (_FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2)

    return _ship(folder, encode, {"quant_method": "mxfp4"})


def _ship(folder, encode, settings):
    """Replaces the checkpoint in `folder`, and gives a plain model with the values that it stands for."""
    path, plain, stored = folder / "model.safetensors", {}, {}
    for name, weight in load_file(path).items():
        tensors, plain[name] = encode(name, weight.clone()) or ({name: weight.clone()}, weight.clone())
        stored |= tensors
    assert stored.keys() != plain.keys()

    def write(tensors):
        path.unlink()  # a loaded model may map it
        save_file({name: one.contiguous() for name, one in tensors.items()}, path, {"format": "pt"})

    write(plain)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").train()
    write(stored)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return model
