"""What `seqshard verify` does not run is exact too, or refused, in the families that `tiny` cannot build."""

import copy
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.nn.utils import parametrize
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification, TrainerCallback

import seqshard
from scripts.architectures import MODEL_TYPES, default_config, variants
from seqshard.patches.families.base import FAMILIES
from seqshard.patches.parallelize import freeze_unreached
from seqshard.verification.documents import SMALL, Writer
from seqshard.verification.subject import without_noise
from seqshard.verification.tiny import on_meta, random_model, randomise, shrink
from tests.rollout.common import assert_stock_log_probs, roll_out_on_ranks
from tests.support.batches import Document, collate, to_device
from tests.support.cases import exhaustive_except
from tests.support.memory_options import with_memory_options
from tests.support.models import CORE_TYPES
from tests.support.reference import assert_same_gradients, gradients_of, mean_loss, reference_step, stock_inputs
from tests.support.stages import staged_trainer
from tests.support.steps import assert_close, assert_same_step, averaged_gradients, checkpointed, refusal_of_forward

pytestmark = pytest.mark.slow

_IDS = torch.randint(12, 60, (37,), generator=torch.Generator().manual_seed(0))  # no model's special tokens
DOCUMENTS = [Document(ids, ids) for ids in _IDS.split([23, 1, 13])]
BATCH = collate(DOCUMENTS)[0]
NAMES = [name for name in MODEL_TYPES if name in FAMILIES and name not in CORE_TYPES]
NAMES += ["gemma4_text, shared keys", "gemma4_text, experts"]
SAMPLE = ["gemma4_text, shared keys", "glm4_moe", "llava"]
NO_STAGES = {
    *("deepseek_vl_hybrid", "gemma4", "gemma4_text", "gemma4_text, shared keys", "llava_next", "llava_next_video"),
    *("gemma3n_text", "llava_onevision", "longcat_flash", "mistral_large4", "phi4_multimodal", "unlimited_ocr"),
    *("deepseek_ocr2", "granite4_vision", "zamba", "zamba2", "zaya"),
}
NO_ATTENTION = {"falcon_mamba", "mamba", "mamba2"}
NO_TILES = {"biogpt", "ctrl", *NO_ATTENTION}
NO_CHECKPOINTING = NO_CLASSIFIER = {"ctrl"}


@cache
def config_of(name):
    model_type, _, variant = name.partition(", ")
    config = default_config(model_type)
    return shrink(without_noise(variants(config)[variant] if variant else config))


def widened(model):
    """In fp32, rounding alone takes a few of these models' gradients beyond the limit."""
    model.double().set_experts_implementation("eager")
    freeze_unreached(model.requires_grad_(True))  # as from_pretrained leaves it
    return model.train()


def model_of(name):
    model = random_model(config_of(name))
    for module in filter(parametrize.is_parametrized, list(model.modules())):  # an audio codec's, which pickle refuses
        parametrize.remove_parametrizations(module, "weight")
        module._load_state_dict_pre_hooks.clear()
    if name in ("qwen4_moe", "qwen4_exp"):
        # As drawn, one token's n-gram gate takes the root of 6e-5, whose slope magnifies the stock model's fp32 norms.
        randomise(model, only=".ple.")
    return widened(model)


@cache
def documents_of(name):
    """Text, and one for each kind of medium that the model takes."""
    config, documents = config_of(name), list(DOCUMENTS)
    writer = Writer(config, FAMILIES[config.model_type]())
    for kind in writer.encoders:
        medium = writer.around(kind, writer.medium(kind, SMALL))
        media = {key: one.double() if one.is_floating_point() else one for key, one in medium.items()}
        if name.endswith("_thinker"):  # or the stock model gives media the positions of text
            media["attention_mask"] = torch.ones_like(media["input_ids"])
        documents.insert(1, Document(media.pop("input_ids")[0], media.pop("labels")[0], media))
    return documents


def batch_of(documents):
    unmasked = [{key: one for key, one in own.media.items() if key != "attention_mask"} for own in documents]
    return collate([replace(own, media=media) for own, media in zip(documents, unmasked, strict=True)])[0]


def or_refusal(mesh, function, model, *arguments):
    on_meta(model.config)  # transformers records an encoder's hidden states only if this process has built its class
    try:
        return function(mesh, model, *arguments)
    except seqshard.UnsupportedModelError as error:
        return str(error)


@pytest.mark.parametrize("name", exhaustive_except(NAMES, *SAMPLE, "afmoe"))
def test_just_the_weights_that_the_stock_loss_does_not_reach_are_frozen(name):
    model = model_of(name)
    frozen = {key for key, weight in model.named_parameters() if not weight.requires_grad}
    mean_loss(model.requires_grad_(True), documents_of(name)).backward()
    assert frozen == {key for key, one in model.named_parameters() if one.grad is None}


def step_with_memory_options(mesh, model, tile_tokens, batch=BATCH):
    model = model.to(mesh.device)
    options = {"offload_activations": True, "keep_attention": model.config.model_type not in NO_ATTENTION}
    model = with_memory_options(model, mesh, tile_tokens=tile_tokens, **options)
    (loss := model(**to_device(batch, mesh.device)).loss).backward()
    return loss.item(), averaged_gradients(model)


@pytest.mark.parametrize("name", exhaustive_except(NAMES, *SAMPLE, "ctrl"))
def test_the_memory_options_are_exact(ranks, name):
    model = model_of(name)
    step = ranks(sp=2).run(or_refusal, step_with_memory_options, model, 5, batch_of(documents_of(name)))[0]
    if name in NO_TILES:
        assert "Leave tile_tokens out" in step
        if name in NO_CHECKPOINTING:
            return
        step = ranks(sp=2).run(step_with_memory_options, model, None)[0]
    assert not isinstance(step, str), step
    assert_same_step(step, reference_step(model, documents_of(name)))


@pytest.mark.recent  # transformers 5.17 cannot read DBRX's config back
def test_tiles_leave_out_attention_that_is_named_a_norm_and_take_routing_without_a_batch_axis(ranks):
    model = model_of("dbrx")
    assert_same_step(ranks(sp=2).run(step_with_memory_options, model, 5)[0], reference_step(model, DOCUMENTS))


class Gradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **others):
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        self.held = {name: one.cpu().clone() for name, one in gradients.items() if one is not None}


def step_in_stages(mesh, model, folder, documents):
    options = {"per_device_train_batch_size": len(documents), "gradient_accumulation_steps": 1, "max_grad_norm": 0}
    parts = {"callbacks": [seen := Gradients()], "data_collator": lambda _: batch_of(documents)}
    trainer = staged_trainer(mesh, model, folder, documents, trainer=parts, **options)
    return trainer.train().training_loss, seen.held


@pytest.mark.parametrize("name", exhaustive_except(NAMES, *SAMPLE, "gemma4_text, experts"))
def test_a_split_of_the_layers_is_exact(ranks, name, tmp_path):
    model = model_of(name)
    first, last = ranks(pp=2).run(or_refusal, step_in_stages, model, tmp_path, documents_of(name))
    if name in NO_STAGES:
        assert "pp=1" in first and first == last
        return
    assert not isinstance(first, str), first
    assert_same_step((last[0], first[1] | last[1]), reference_step(model, documents_of(name)))


@pytest.mark.parametrize("name", exhaustive_except(NAMES, *SAMPLE))
def test_rollouts_have_the_stock_models_log_probs(ranks, name):
    model = model_of(name)
    options = {"num_samples": 2, "max_new_tokens": 4, "suppress_tokens": [*range(12), *range(60, 320)]}
    samples, _ = ranks(sp=2).run(roll_out_on_ranks, model, DOCUMENTS, **options)[0]
    assert_stock_log_probs(model, DOCUMENTS, samples)


def logits_and_gradients(mesh, model, batch=BATCH):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    logits = model(**to_device({**batch, "labels": None}, mesh.device)).logits
    logits.sin().sum().backward()
    return logits.detach().cpu(), averaged_gradients(model)


@pytest.mark.parametrize("name", exhaustive_except(NAMES, *SAMPLE))
def test_full_logits_are_the_stock_models_and_so_are_a_classifiers(ranks, name):
    models, config = [model_of(name)], config_of(name)
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        classifier = AutoModelForSequenceClassification.from_config(copy.deepcopy(config), attn_implementation="eager")
        models.append(widened(randomise(classifier)))
    if name in NO_CLASSIFIER:
        assert "is not a decoder with" in ranks(sp=2).run(or_refusal, logits_and_gradients, models.pop())[0]
    for model in models:
        logits, gradients = ranks(sp=2).run(or_refusal, logits_and_gradients, model, batch_of(documents_of(name)))[0]
        alone = [model(**stock_inputs(model, one), use_cache=False).logits for one in documents_of(name)]
        (expected := torch.cat(alone, -2)).sin().sum().backward()
        assert_close(logits, expected)
        assert_same_gradients(gradients, gradients_of(model))


def refusal_when_reentrant(mesh, model):
    return refusal_of_forward(mesh, checkpointed(model, reentrant=True), BATCH)


def test_shared_keys_refuse_reentrant_checkpointing(ranks):
    errors = ranks(sp=2).run(refusal_when_reentrant, model_of("gemma4_text, shared keys"))
    assert all("reentrant checkpointing loses" in error for error in errors)


@pytest.mark.parametrize("name", ["labels", "input_ids"])
@pytest.mark.recent  # transformers 5.17 has no Apertus 1.5
def test_a_target_beyond_a_narrow_head_is_named(ranks, name):
    (config := copy.deepcopy(config_of("apertus1p5_text"))).output_vocab_size = 100
    ids = torch.tensor([[200, 20, 150, 30]])  # the first is no target
    batch = {"input_ids": ids} | ({"labels": ids} if name == "labels" else {"output_log_probs": True})
    for error in ranks(sp=2).run(refusal_of_forward, random_model(config), batch):
        assert f"{name} holds 150 at row 0, position 2, which is outside the model's vocabulary of 100" in error
