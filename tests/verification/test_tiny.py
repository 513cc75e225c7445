"""A shrunk architecture keeps what decides whether a shard is exact."""

import pytest
from transformers import AutoConfig

from seqshard.verification.tiny import on_meta, shrink


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next", "qwen3_5_moe"])
def test_head_counts_and_layer_kinds_stay(model_type):
    full = AutoConfig.for_model(model_type)
    before = full.to_dict()
    small = shrink(full)
    assert full.to_dict() == before
    for key, value in full.get_text_config().to_dict().items():
        if key.endswith("_heads"):
            assert getattr(small.get_text_config(), key) == value
        if key == "layer_types":
            assert set(small.get_text_config().layer_types) == set(value)
    classes = [{type(module) for module in on_meta(config).modules()} for config in (full, small)]
    assert classes[0] == classes[1]
    assert sum(weight.numel() for weight in on_meta(small).parameters()) < 5e6


def test_a_window_acts_within_a_short_document():
    assert shrink(AutoConfig.for_model("mistral", sliding_window=4096)).sliding_window == 5
