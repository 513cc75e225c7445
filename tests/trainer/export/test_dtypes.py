"""A state dict takes its source's dtypes, also where loading has renamed or tied its weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from seqshard.trainer.export.dtypes import cast_as_source, write_dtype
from seqshard.trainer.export.source import read_json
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
    state = model.state_dict()
    assert any(kept in name and name not in state for name in stored)
    dtype = cast_as_source(state, model, source)
    model.save_pretrained(out, state_dict=state)
    write_dtype(out, dtype)

    saved, config = load_file(out / "model.safetensors"), read_json(out / "config.json")
    assert {name: one.dtype for name, one in saved.items()} == {name: one.dtype for name, one in stored.items()}
    assert config["dtype"] == config.get("text_config", config)["dtype"] == "bfloat16"
    assert model.dtype == torch.float32
