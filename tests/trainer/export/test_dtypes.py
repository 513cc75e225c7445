"""A state dict takes its source's dtypes, also where loading has renamed or tied its weights."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from seqshard.trainer.export.dtypes import round_stochastically, source_dtypes, write_dtype, write_in_dtypes
from seqshard.trainer.export.source import read_json
from seqshard.trainer.export.weight_files import write_weights
from seqshard.trainer.sharding.collect import Weights
from tests.support.models import auto_class, tiny


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "kept"), [("mixtral", ".gate."), ("qwen2_5_vl", "merger.ln_q")])
def test_renamed_weights_that_the_source_keeps_in_fp32_stay_so(tmp_path, model_type, kept):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny(model_type, tie_word_embeddings=True).save_pretrained(source)
    stored = load_file(source / "model.safetensors")
    stored = {name: weight if kept in name else weight.bfloat16() for name, weight in stored.items()}
    save_file(stored, source / "model.safetensors", {"format": "pt"})

    model = auto_class(model_type).from_pretrained(source, dtype=torch.float32)
    state = model.state_dict(keep_vars=True)
    assert any(kept in name and name not in state for name in stored)
    model.save_pretrained(out, state_dict={})
    write = partial(write_weights, model=model, folder=out)
    dtype = write_in_dtypes(write, Weights.of(state), source_dtypes(model, source))
    write_dtype(out, dtype)

    saved, config = load_file(out / "model.safetensors"), read_json(out / "config.json")
    assert {name: one.dtype for name, one in saved.items()} == {name: one.dtype for name, one in stored.items()}
    assert config["dtype"] == config.get("text_config", config)["dtype"] == "bfloat16"
    assert model.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_has_the_right_mean_and_keeps_what_needs_none(dtype):
    spacing = torch.finfo(dtype).eps
    values = torch.tensor([1 + spacing / 8, -1 - 0.7 * spacing, 2 - spacing / 4]).repeat(20_000, 1)
    rounded = round_stochastically(values, dtype, "a")
    torch.testing.assert_close(rounded.double().mean(0), values[0].double(), rtol=0, atol=spacing / 50)
    assert ((rounded - values).abs() < spacing).all() and torch.equal(rounded, round_stochastically(values, dtype, "a"))
    exact = torch.tensor([0, -0.5, 3, -torch.inf, torch.finfo(dtype).max])
    assert torch.equal(round_stochastically(exact, dtype, "a"), exact.to(dtype))
