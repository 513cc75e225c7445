"""Model FLOPs are what torch counts in the stock model, less masked scores and the head's rows without a target."""

import copy
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import seqshard
from seqshard.parallel.sync import BatchSync
from seqshard.patches.activations.recompute import enable_checkpointing
from seqshard.patches.batch import count_batch
from seqshard.patches.families.base import registered_family
from seqshard.patches.flops import BatchCounts, model_flops
from seqshard.patches.state import patch_of
from seqshard.patches.structure import transformers_model
from seqshard.trainer.metrics import peak_flops
from tests.support.batches import collate, make_documents, to_device
from tests.support.launchers import FSDP2, ZERO3, launched, launcher
from tests.support.models import tiny, with_lora
from tests.support.multimodal import image_samples, multimodal_model
from tests.support.samples import Image, Video, sample
from tests.support.training import DOCUMENTS, make_trainer

SOME = make_documents([13, 3, 22])


def stock_flops(model, documents, head_width=16):
    """`head_width` is a head's query dim + value dim."""
    model, total = copy.deepcopy(model), 0
    model.set_experts_implementation("eager")
    for one in documents:
        rows = (one.labels[1:] != -100).nonzero()[:, 0]
        with FlopCounterMode(display=False) as counter:
            output = model(one.ids[None], **one.media, logits_to_keep=rows, output_attentions=True, use_cache=False)
            # Some versions multiply the positions by the frequencies in a matmul.
            counts = counter.get_flop_counts()
            total -= sum(sum(counts[name].values()) for name in counts if name.endswith(("rotary_emb", "pos_emb")))
            output.logits.sum().backward()
        total += counter.get_total_flops()
        for weights in output.attentions:
            total -= 2 * head_width * int((weights == 0).sum()) * (3 if weights.requires_grad else 1)
    return total


def counted(model, batch):
    patch = patch_of(model)
    return count_batch(patch.family.backbone(model), batch, BatchSync(patch.mesh, all_replicas=False))


def our_flops(model, documents, form="packed"):
    mesh = seqshard.init_mesh()
    model = seqshard.parallelize(copy.deepcopy(model).to(mesh.device), mesh)
    inner, work, batch = transformers_model(model), BatchCounts(), collate(documents, form)[0]
    model(**to_device(batch, mesh.device))
    work.add(counted(inner, batch))
    return model_flops(inner, work, torch.Tensor.size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "head_width"),
    [("llama", 16), ("gpt2", 16), ("gemma2", 16), ("qwen3_moe", 16), ("gpt_oss", 16), ("deepseek_v3", 24)],
)
def test_dense_windowed_and_routed_layers(model_type, head_width):
    model = tiny(model_type)
    assert our_flops(model, SOME) == pytest.approx(stock_flops(model, SOME, head_width), rel=1e-9)


@pytest.mark.parametrize("form", ["left_padded", "cu_seq_lens", "shift_labels"])
def test_padding_and_the_form_of_a_batch_change_nothing(form):
    assert our_flops(tiny(), SOME, form) == stock_flops(tiny(), SOME)


@pytest.mark.parametrize("trained", [("layers.2.", "lm_head"), ("lm_head",), ("embed_tokens",)])
def test_frozen_weights_take_no_gradient_and_the_layers_below_a_trained_one_no_backward(trained):
    model = tiny(num_hidden_layers=3)
    for name, weight in model.named_parameters():
        weight.requires_grad_(any(part in name for part in trained))
    assert our_flops(model, SOME) == stock_flops(model, SOME)


@pytest.mark.extras
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_lora(saved):
    model = with_lora(tiny(), target_modules="all-linear", modules_to_save=saved)
    ours = our_flops(model, SOME)
    model.enable_input_require_grads()  # the first trained layer counts with its input's gradient
    assert ours == stock_flops(model, SOME)


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen3_vl", "glm4v"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_vision_encoder(model_type, frozen):
    model = tiny(model_type)
    model.model.visual.requires_grad_(not frozen)
    documents = [sample(model_type, "ab", Image(3, 5), "c", Image(1, 2)), sample(model_type, "d", Video(4, 2, 3), "e")]
    assert our_flops(model, documents) == stock_flops(model, documents, head_width=24)


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize(("model_type", "margin"), [("gemma3", 1e-9), ("llava_next", 0.02), ("internvl", 0.02)])
def test_the_generic_encoder_and_the_scores_within_an_image(model_type, margin):
    """The count leaves out a class token, which is one of few here."""
    model, documents = multimodal_model(model_type), image_samples(model_type)[-1:]
    head_width = 2 * model.config.text_config.head_dim
    assert our_flops(model, documents) == pytest.approx(stock_flops(model, documents, head_width), rel=margin)


def test_a_run_that_never_logs_keeps_one_count_for_each_length():
    model, work = seqshard.parallelize(tiny(), seqshard.init_mesh()), BatchCounts()
    for _ in range(5):
        work.add(counted(model, collate(SOME, "packed")[0]))
    assert work.lengths == {13: 5, 3: 5, 22: 5}


def mixer_flops(model, length):
    family, lengths = registered_family(model), np.array([float(length)])
    return {name: flops for name, module in model.named_modules() if (flops := family.mixer_flops(module, lengths))}


def test_compressed_attention_counts_the_keys_that_the_stock_model_attends_to():
    model, (document,) = tiny("deepseek_v4"), make_documents([23])
    attentions = model(document.ids[None], output_attentions=True, use_cache=False).attentions
    expected = {
        f"model.layers.{index}.self_attn": 2 * 16 * int(one.count_nonzero()) for index, one in enumerate(attentions)
    }
    # An indexer's 16 heads of 8 score each block of two tokens so far.
    scores = 2 * 16 * 8 * sum(seen // 2 for seen in range(1, 24))
    expected |= {f"model.layers.{index}.self_attn.compressor.indexer": scores for index in (1, 3)}
    assert mixer_flops(model, 23) == expected


def test_a_recurrent_layer_costs_three_passes_over_its_state_for_each_token():
    flops = 23 * 3 * 2 * (4 * 16 * 8)
    assert mixer_flops(tiny("qwen3_next"), 23) == {f"model.layers.{index}.linear_attn": flops for index in (0, 2)}


def logs_of_steps_of_a_second(mesh, environment, model, folder, **arguments):
    clock = SimpleNamespace(perf_counter=count(1).__next__)
    with launched(environment), patch("seqshard.trainer.metrics.time", clock):
        settings = {"gradient_accumulation_steps": 4 // mesh.dp_size, "per_device_train_batch_size": 1, **arguments}
        trainer = make_trainer(mesh, model, folder, train_sampling_strategy="sequential", max_steps=3, **settings)
        trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sp", "dp", "pp"),
    [
        ("ddp", 2, 2, 1),
        ("ddp", 1, 1, 2),
        pytest.param("fsdp2", 2, 1, 1, marks=FSDP2.marks),
        pytest.param("zero3", 2, 1, 1, marks=ZERO3.marks),
    ],
)
def test_the_log_has_each_steps_flops_on_any_mesh_and_none_for_recomputation(ranks, tmp_path, name, sp, dp, pp):
    model = tiny("mistral", tie_word_embeddings=True)
    expected = [stock_flops(model, DOCUMENTS[start : start + 4]) / (sp * dp * pp) / 1e12 for start in (0, 4, 8)]
    enable_checkpointing(model)
    model.disable_input_require_grads()  # its hook cannot be sent to a rank
    for logs in ranks(sp, dp, pp).run(logs_of_steps_of_a_second, launcher(name), model, tmp_path):
        assert [entry["tflops_per_device"] for entry in logs] == pytest.approx(expected, rel=5e-4)
        assert torch.cuda.is_available() or not any("mfu" in entry for entry in logs)


@pytest.mark.slow
def test_split_experts_have_the_flops_of_all(ranks, tmp_path):
    model = tiny("qwen3_moe")
    expected = [stock_flops(model, DOCUMENTS[start : start + 4]) / 2 / 1e12 for start in (0, 4, 8)]
    for logs in ranks(sp=2, ep=2).run(logs_of_steps_of_a_second, launcher("ddp"), model, tmp_path):
        assert [entry["tflops_per_device"] for entry in logs] == pytest.approx(expected, rel=5e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", torch.bfloat16, 312),
        ("NVIDIA A100 80GB PCIe", torch.float32, 19.5),
        ("NVIDIA H100 80GB HBM3", torch.float16, 989),
        ("NVIDIA H100 PCIe", torch.bfloat16, 756),
        ("NVIDIA H200 NVL", torch.bfloat16, 835),
        ("NVIDIA GB200", torch.bfloat16, 2500),
        ("NVIDIA B200", torch.bfloat16, 2250),
        ("NVIDIA L40S", torch.bfloat16, 362),
        ("AMD Instinct MI300X", torch.bfloat16, 1307),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", torch.bfloat16, None),
        ("NVIDIA RTX A1000", torch.bfloat16, None),
        ("NVIDIA A10G", torch.bfloat16, None),
        ("NVIDIA H20", torch.bfloat16, None),
    ],
)
def test_a_peak_is_known_only_for_a_listed_gpu(name, dtype, teraflops):
    assert peak_flops(name, dtype) == (teraflops and teraflops * 1e12)


def test_fp32_has_the_tensor_cores_peak_once_tf32_is_allowed():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert peak_flops("NVIDIA A100-SXM4-80GB", torch.float32) == 156e12
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
