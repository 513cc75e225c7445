"""Liger's layers and loss kernel in a parallelized model, against the reference without Liger."""

import copy
import sys
from functools import partial

import pytest

import seqshard
from seqshard.patches.liger import apply_liger_layers
from seqshard.patches.structure import transformers_model
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.liger import liger_allowed, liger_calls
from tests.support.memory_options import ALL_MEMORY_OPTIONS, with_memory_options
from tests.support.models import tiny, with_lora
from tests.support.reference import reference_step
from tests.support.samples import mixed_samples
from tests.support.steps import (
    assert_matches_reference,
    assert_same_step,
    assert_within_bf16_limit,
    averaged_gradients,
    sharded_step,
)
from tests.support.vision import ALL_VISION_TYPES

pytestmark = pytest.mark.extras
DOCUMENTS = make_documents([7, 1, 4])
ALL_LAYERS = {"LigerRMSNormFunction", "LigerRopeFunction", "LigerSiLUMulFunction"}
OTHER_TYPES = [
    *("deepseek_v3", "deepseek_v4", "exaone4", "gemma", "gemma2", "gemma3_text", "glm4", "gpt_oss", "granite"),
    *("ministral", "mistral", "mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen2_5_vl", "qwen2_vl", "qwen3"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl"),
    *("qwen3_vl_moe", "smollm3", "glm4v_moe"),
]


def liger_step(mesh, model, batches, backend="liger", prepare=None, used=ALL_LAYERS):
    with liger_allowed(model), liger_calls() as calls:
        apply_liger_layers(transformers_model(model), mesh.device)
        prepare = prepare and partial(prepare, mesh=mesh)
        result = sharded_step(mesh, model, batches, backend, prepare)
    assert used <= calls
    return result


@pytest.mark.slow
def test_a_step_with_ligers_layers_and_loss_is_exact(ranks):
    assert_matches_reference(ranks(2), tiny(), DOCUMENTS, step=liger_step)


@pytest.mark.gpu
@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize(
    "prepare", [None, partial(with_memory_options, **ALL_MEMORY_OPTIONS)], ids=["plain", "options"]
)
def test_the_compiled_kernels_are_exact_in_fp32(ranks, sp, prepare):
    assert_matches_reference(ranks(sp), tiny(), make_documents([40, 1, 23]), step=liger_step, prepare=prepare)


@pytest.mark.gpu
def test_the_compiled_kernels_are_within_the_bf16_limit(ranks):
    class WithLiger:
        def run(self, _, *args):
            return ranks(2).run(liger_step, *args)

    assert_within_bf16_limit(WithLiger(), tiny(), [make_documents([40, 1, 23], seed=n) for n in range(16)], "liger")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(OTHER_TYPES, "gemma2", "mixtral", "qwen3_vl"))
def test_each_family_that_liger_knows_is_exact(ranks, model_type):
    documents = mixed_samples(model_type)[:2] if model_type in ALL_VISION_TYPES else DOCUMENTS
    assert_matches_reference(ranks(2), tiny(model_type), documents, step=liger_step, used={"LigerRMSNormFunction"})


@pytest.mark.slow
def test_a_norm_does_not_overwrite_the_gradient_of_the_residual(ranks):
    documents = mixed_samples("glm4v")[:1]
    assert_matches_reference(ranks(2), tiny("glm4v"), documents, step=liger_step, used={"LigerRMSNormFunction"})


def step_with_liger_by_hand(mesh, model, batches, after_a_forward):
    from liger_kernel.transformers import apply_liger_kernel_to_glm4v

    with liger_allowed(model), liger_calls() as calls:
        if after_a_forward:
            seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(batches[0], mesh.device))
        apply_liger_kernel_to_glm4v(model=model, fused_linear_cross_entropy=False, swiglu=False)
        if not after_a_forward:
            seqshard.parallelize(model.to(mesh.device), mesh)
        loss = model(**to_device(batches[0], mesh.device)).loss
        loss.backward()
    assert "LigerRMSNormFunction" in calls
    return loss.item(), averaged_gradients(model)


@pytest.mark.slow
@pytest.mark.parametrize("after_a_forward", [False, True])
def test_nor_does_a_norm_that_a_script_has_applied(ranks, after_a_forward):
    model, documents = tiny("glm4v"), mixed_samples("glm4v")[:1]
    step = ranks(2).run(step_with_liger_by_hand, model, [collate(documents)[0]], after_a_forward)[0]
    assert_same_step(step, reference_step(model, documents))


@pytest.mark.slow
def test_the_memory_options_are_exact_with_ligers_layers(ranks):
    """Liger's backward overwrites the gradients that it is given, and its rotation the queries and keys."""
    prepare = partial(with_memory_options, **ALL_MEMORY_OPTIONS)
    assert_matches_reference(
        ranks(2),
        tiny("qwen3", num_hidden_layers=1, layer_types=["full_attention"]),
        DOCUMENTS,
        step=liger_step,
        prepare=prepare,
    )


@pytest.mark.slow
def test_lora_and_a_rank_without_a_token_are_exact(ranks):
    model = with_lora(tiny(), target_modules="all-linear", modules_to_save=["norm"])
    assert_matches_reference(ranks(3), model, make_documents([2], masked=0), step=liger_step)


def greedy_tokens(mesh, model, uses_liger):
    with liger_allowed(model), liger_calls() as calls:
        if uses_liger:
            apply_liger_layers(model, mesh.device)
        seqshard.parallelize(model.to(mesh.device), mesh)
        prompts = [document.ids.tolist() for document in DOCUMENTS]
        results = seqshard.rollout.generate(model, prompts, max_new_tokens=3, temperature=0)
    assert bool(calls) == uses_liger
    return [list(samples[0].tokens) for samples in results]


@pytest.mark.slow
def test_a_rollout_gives_the_same_tokens(ranks):
    assert ranks(2).run(greedy_tokens, tiny(), True) == ranks(2).run(greedy_tokens, tiny(), False)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before loading", "before parallelize", "after parallelize"])
def test_ligers_own_patch_never_runs_its_loss_in_the_place_of_ours(device, when):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model, mesh, batch = tiny(num_hidden_layers=1), seqshard.init_mesh(), collate(DOCUMENTS)[0]
    expected = reference_step(model, DOCUMENTS)
    with liger_allowed(model), liger_calls() as calls:
        if when == "after parallelize":
            seqshard.parallelize(model.to(device), mesh)
        apply_liger_kernel_to_llama(model=None if when == "before loading" else model)
        if when == "before loading":
            weights, model = model.state_dict(), type(model)(model.config)
            model.load_state_dict(weights)
        if when == "after parallelize":
            with pytest.raises(seqshard.UnsupportedModelError, match="Call parallelize again"):
                model(**to_device(batch, device))
        assert_same_step(sharded_step(mesh, model, [batch]), expected)
    assert calls == ALL_LAYERS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config", "options", "message"),
    [
        ("gpt2", {}, {}, "no layers for gpt2"),
        ("llama", {}, {"rotary": True}, "no option 'rotary'.*rope"),
        ("llama", {}, {"fused_linear_cross_entropy": True}, 'loss_backend="liger"'),
        ("llama", {"hidden_act": "relu"}, {}, r"swiglu would replace the activation of model.layers.0.mlp \(ReLU"),
        ("gemma2", {"hidden_activation": "gelu"}, {}, "geglu would replace the activation"),
    ],
)
def test_what_liger_would_pass_over_or_change_is_refused(device, model_type, config, options, message):
    model = tiny(model_type, **config)
    file = vars(sys.modules[type(model).__module__])
    before = copy.copy(file)
    with liger_allowed(model):
        with pytest.raises(ValueError, match=message):
            apply_liger_layers(model, device, options)
        assert file == before
    assert not any("forward" in vars(module) for module in model.modules())
