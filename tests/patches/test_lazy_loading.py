"""A lazily loaded model is `from_pretrained`'s, bit for bit, whichever of its rows are read."""

import os
from copy import deepcopy
from functools import partial
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load, load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    modeling_utils,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import seqshard
from scripts.architectures import MODEL_TYPES
from seqshard.patches import lazy_weights
from seqshard.patches.families.base import FAMILIES
from seqshard.patches.lazy_loading import WEIGHT_FILES
from seqshard.patches.lazy_weights import is_unread, read, read_weights
from seqshard.patches.structure import auto_class_of
from seqshard.pretrained import import_bitsandbytes
from seqshard.recipe.quantization import load_plain
from seqshard.verification.tiny import random_model
from tests.support.cases import exhaustive_except
from tests.support.experts import tiny_moe
from tests.support.live_bytes import LiveBytes
from tests.support.models import CORE_TYPES, tiny, with_lora
from tests.support.quantized import ship_fp8, ship_mxfp4
from tests.support.reads import counted_reads
from tests.support.shrunk import shrunk_config

# An older transformers cannot build all of the shrunk configs.
TYPES = [
    pytest.param(name, marks=[] if name in CORE_TYPES else [pytest.mark.recent])
    for name in sorted(set(FAMILIES) & set(MODEL_TYPES) & set(CONFIG_MAPPING_NAMES))
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(lazy_weights, "PIECE_BYTES", 3000)


def ties(model):
    first = {}
    return {name: first.setdefault(one, name) for name, one in model.named_parameters(remove_duplicate=False)}


def assert_same_model(lazy, stock, lacks=()):
    assert ties(lazy) == ties(stock)
    torch.testing.assert_close(dict(lazy.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)
    for name, weight in lazy.named_parameters():
        expected = stock.get_parameter(name)
        # transformers pads the bias of a tied head.
        assert is_unread(weight) == (name not in lacks and weight.ndim > 0) or name == "lm_head.bias", name
        assert weight.requires_grad == expected.requires_grad
        edges = [0, 1, len(weight) // 2, len(weight) - 1, len(weight)] if weight.ndim else []
        for start, stop in pairwise(edges):
            torch.testing.assert_close(read(weight.detach()[start:stop]), expected[start:stop], rtol=0, atol=0)
    read_weights(lazy)
    assert ties(lazy) == ties(stock) and {type(weight) for weight in lazy.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(lazy.state_dict(), stock.state_dict(), rtol=0, atol=0)


def assert_loads_as_stock(folder, auto_class=AutoModelForCausalLM, **options):
    load = partial(auto_class.from_pretrained, folder, output_loading_info=True, use_kernels=False, **options)
    torch.manual_seed(0)
    stock, expected = load()
    torch.manual_seed(0)
    lazy, report = seqshard.load_lazily(load)
    assert report == expected and lazy.config.to_dict() == stock.config.to_dict()
    assert_same_model(lazy, stock, report["missing_keys"])
    return lazy, report


@pytest.mark.parametrize(
    "model_type", exhaustive_except(TYPES, "deepseek_v3", "deepseek_v4", "gpt_oss", "mixtral", "qwen3_vl_moe", "gpt2")
)
def test_each_familys_weights_are_from_pretraineds(tmp_path, model_type):
    model = tiny(model_type) if model_type in CORE_TYPES else random_model(shrunk_config(model_type))
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert_loads_as_stock(tmp_path, auto_class_of(model.config), dtype=torch.bfloat16)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("width", [16, 24, 48])  # at the last two, an expert's matrix is square
def test_fused_experts_are_transposed_just_where_transformers_does_so(tmp_path, width, is_transposed):
    model = tiny_moe("qwen3_vl_moe", moe_intermediate_size=width, hidden_size=48)
    model.save_pretrained(tmp_path)
    saved = load((path := tmp_path / "model.safetensors").read_bytes())
    path.unlink()
    save_file(
        {key: one.mT.contiguous() if is_transposed and one.ndim == 3 else one for key, one in saved.items()}, path
    )
    assert_loads_as_stock(tmp_path, auto_class_of(model.config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_quantised_checkpoint_is_dequantised_as_it_is_read(tmp_path, kind, dtype):
    model = tiny_moe("deepseek_v3") if kind == "fp8" else tiny_moe("gpt_oss", hidden_size=64, intermediate_size=32)
    model.save_pretrained(tmp_path)
    values = ship_fp8(tmp_path, block=10) if kind == "fp8" else ship_mxfp4(tmp_path)
    load = partial(AutoModelForCausalLM.from_pretrained, tmp_path, dtype=dtype)
    lazy = seqshard.load_lazily(load_plain, load, config := AutoConfig.from_pretrained(tmp_path))
    name, experts = next((name, one) for name, one in lazy.named_parameters() if one.ndim == 3)
    with counted_reads() as one:
        assert torch.equal(read(experts.detach()[2:3]), values.get_parameter(name)[2:3].to(dtype))
    with counted_reads() as every:
        read(experts)
    assert 0 < 8 * one.bytes == every.bytes
    assert_same_model(lazy, load_plain(load, config))


def test_experts_in_4_bits_with_powers_of_two_for_scales_are_dequantised_too(tmp_path):
    """As DeepSeek-V4 ships them."""
    tiny_moe("deepseek_v3").save_pretrained(tmp_path)
    ship_fp8(tmp_path)
    saved = load((path := tmp_path / "model.safetensors").read_bytes())
    for name in [name for name in saved if ".experts." in name]:
        rows, columns = saved[name].shape
        if name.endswith("weight"):
            saved[name] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8).view(torch.int8)
        else:
            saved[name] = torch.randint(120, 127, (rows, columns), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    save_file(saved, path)
    stock = partial(
        load_plain, partial(AutoModelForCausalLM.from_pretrained, tmp_path), AutoConfig.from_pretrained(tmp_path)
    )
    assert_same_model(seqshard.load_lazily(stock), stock())


def test_only_a_file_and_a_few_pieces_are_in_memory_beside_what_has_been_read(tmp_path):
    tiny_moe(num_experts=64, vocab_size=2000).save_pretrained(tmp_path, max_shard_size=10_000)
    model = seqshard.load_lazily(AutoModelForCausalLM.from_pretrained, tmp_path, dtype=torch.bfloat16)
    with LiveBytes() as live:
        half = read(model.model.layers[0].mlp.experts.gate_up_proj.detach().chunk(2)[1].float())
    assert half.nbytes == live.now < live.peak <= half.nbytes + 10_000 + 4 * 3072 < 1.2 * half.nbytes
    with counted_reads() as reads:
        read(model.lm_head.weight)
    assert reads.largest <= 3000 < reads.bytes == 2 * model.lm_head.weight.nbytes


@pytest.mark.parametrize("change", [0, 0.1])
def test_a_head_that_is_stored_twice_is_tied_only_if_both_are_equal(tmp_path, change):
    model = tiny()
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    model.lm_head.weight.data[-1] += change
    model.save_pretrained(tmp_path)
    tiny(tie_word_embeddings=True).config.save_pretrained(tmp_path)
    lazy, _ = assert_loads_as_stock(tmp_path)
    assert (lazy.lm_head.weight is lazy.model.embed_tokens.weight) == (change == 0)


def test_a_new_head_starts_and_is_reported_as_ever(tmp_path):
    tiny().save_pretrained(tmp_path)
    _, report = assert_loads_as_stock(tmp_path, AutoModelForSequenceClassification, num_labels=1)
    assert report["missing_keys"] == {"score.weight"}


def test_a_checkpoint_in_torchs_format_loads_too(tmp_path):
    tiny_moe().save_pretrained(tmp_path)
    torch.save(load_file(path := tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    path.unlink()
    assert_loads_as_stock(tmp_path)


@pytest.mark.parametrize("cause", ["format", "mount"])
def test_files_that_cannot_be_mapped_are_read_once_with_a_notice(tmp_path, monkeypatch, caplog, cause):
    (stock := tiny_moe()).save_pretrained(tmp_path)
    if cause == "format":
        state = load((path := tmp_path / "model.safetensors").read_bytes())
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        path.unlink()
    else:
        monkeypatch.setattr(modeling_utils, "_is_on_hf_mount", lambda path: True)
    model = seqshard.load_lazily(AutoModelForCausalLM.from_pretrained, tmp_path)
    for path in tmp_path.iterdir():
        path.unlink()
    read_weights(model)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert "every rank reads the full model" in caplog.text


@pytest.mark.parametrize("lost", ["3.gate_proj", "3.down_proj"])
def test_a_checkpoint_that_lacks_an_expert_is_refused_as_ever(tmp_path, lost):
    tiny_moe().save_pretrained(tmp_path)
    saved = load((path := tmp_path / "model.safetensors").read_bytes())
    del saved[f"model.layers.0.mlp.experts.{lost}.weight"]
    save_file(saved, path)
    with pytest.raises(RuntimeError) as stock:
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(RuntimeError) as lazy:
        seqshard.load_lazily(AutoModelForCausalLM.from_pretrained, tmp_path)
    assert str(lazy.value) == str(stock.value)


def test_an_adapter_loads_with_its_base_model_and_the_files_of_both_are_listed(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    with_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "adapter")
    model = seqshard.load_lazily(AutoModelForCausalLM.from_pretrained, tmp_path / "adapter")
    assert list(map(os.path.basename, vars(model)[WEIGHT_FILES])) == ["model.safetensors", "adapter_model.safetensors"]


def test_a_file_that_has_changed_since_is_not_read(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = seqshard.load_lazily(AutoModelForCausalLM.from_pretrained, tmp_path)
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(seqshard.CheckpointError, match=r"model\.safetensors was changed or removed"):
        read_weights(model)


def test_the_stock_model_runs_copies_and_saves_before_its_weights_are_read(tmp_path):
    (stock := tiny_moe().eval()).save_pretrained(tmp_path / "start")
    with counted_reads() as reads:
        lazy = seqshard.load_lazily(
            AutoModelForCausalLM.from_pretrained, tmp_path / "start", attn_implementation="eager"
        )
        copied = deepcopy(lazy).double()
    assert reads.bytes == 0
    ids = torch.arange(9)[None]
    with torch.inference_mode():
        assert torch.equal(lazy(ids).logits, stock(ids).logits)
    copied.save_pretrained(tmp_path / "copy")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "copy").state_dict()
    torch.testing.assert_close(saved, stock.double().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("option", [{"device_map": "cpu"}, {"disable_mmap": True}], ids=str)
def test_an_option_that_would_have_no_effect_is_refused(tmp_path, option):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"Leave {next(iter(option))}"):
        seqshard.load_lazily(AutoModelForCausalLM.from_pretrained, tmp_path, **option)


@pytest.mark.extras
@pytest.mark.slow
def test_quantising_while_loading_is_refused(tmp_path):
    tiny().save_pretrained(tmp_path)
    import_bitsandbytes()
    settings = BitsAndBytesConfig(load_in_4bit=True)
    with pytest.raises(seqshard.UnsupportedModelError, match="Quantised weights cannot be loaded in parts"):
        seqshard.load_lazily(AutoModelForCausalLM.from_pretrained, tmp_path, quantization_config=settings)
