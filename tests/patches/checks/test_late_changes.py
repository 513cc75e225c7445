"""Whenever a model is changed, and however it is then called, what would not be exact is refused."""

import copy
import gc
import weakref
from contextlib import ExitStack
from functools import partial, wraps
from types import MethodType
from unittest.mock import patch

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.masking_utils import sdpa_mask
from transformers.models.llama import modeling_llama

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.methods import classifier
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, reference_step
from tests.support.samples import mixed_samples
from tests.support.steps import assert_same_step, averaged_gradients, raised_by

DOCUMENTS = make_documents([9, 7])
BATCH = collate(DOCUMENTS)[0]


def call(entry, model, batch):
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    match entry:
        case "loss":
            return model(**batch).loss
        case "log-probs":
            return model(**inputs, output_log_probs=True).log_probs
        case "logits" | "classifier":
            return model(**inputs).logits
        case "backbone":
            return model.model(**inputs).last_hidden_state
        case "rollout":
            return seqshard.rollout.generate(model, [DOCUMENTS[0].ids.tolist()], max_new_tokens=2)


class RunningSum(nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(-2)


def summed(forward):
    @wraps(forward)
    def replacement(*args, **kwargs):
        return forward(*args, **kwargs).cumsum(1)

    return replacement


def halved_attention(*args, **kwargs):
    return sdpa_attention_forward(*args, **kwargs)[0] / 2, None


def open_mask(**arguments):
    return sdpa_mask(**arguments | {"mask_function": lambda *indices: indices[2] >= 0})


def doubled_loss(*args, **kwargs):
    return 2 * ForCausalLMLoss(*args, **kwargs)


def alter(model, change, undo):
    """`undo` takes back what would outlive the model, as the ranks serve other tests."""
    layer = model.model.layers[-1]

    def register(interface, name, function):
        undo.enter_context(patch.dict(interface._global_mapping))
        interface.register(name, function)
        model.config._attn_implementation = name

    match change:
        case "a swapped module":
            layer.mlp.act_fn = RunningSum()
        case "an added module":
            layer.mlp = nn.Sequential(layer.mlp, RunningSum())
        case "a swapped attention":
            layer.self_attn = type(layer.self_attn)(model.config, 1).to(model.device)
        case "an instance's forward":
            layer.mlp.forward = summed(layer.mlp.forward)
        case "a class's forward":
            undo.enter_context(patch.object(type(layer.mlp), "forward", summed(type(layer.mlp).forward)))
        case "the model class's forward":
            undo.enter_context(patch.object(type(model), "forward", summed(type(model).forward)))
        case "the decoder's forward":
            model.model.forward = MethodType(type(model.model).forward, model.model)
        case "a swapped decoder":
            model.model = type(model.model)(model.config).to(model.device)
        case "a swapped score":
            model.score = nn.Sequential(model.score, RunningSum())
        case "bidirectional attention":
            layer.self_attn.is_causal = False
        case "a new attention function":
            register(AttentionInterface, "halved", halved_attention)
        case "another sdpa":
            register(AttentionInterface, "sdpa", halved_attention)
        case "sdpa with other settings":
            register(AttentionInterface, "open", partial(sdpa_attention_forward, is_causal=False))
        case "another eager":
            undo.enter_context(patch.object(modeling_llama, "eager_attention_forward", halved_attention))
        case "a mask function":
            register(AttentionMaskInterface, "sdpa", open_mask)
        case "loss_function":
            model.loss_function = doubled_loss
        case "loss_type":
            model.loss_type = "ForMaskedLM"
        case "LOSS_MAPPING":
            undo.enter_context(patch.dict(LOSS_MAPPING, ForCausalLM=doubled_loss))


MESSAGES = {
    "a swapped module": "mlp.act_fn (RunningSum) may mix tokens",
    "an added module": "mlp.1 (RunningSum) may mix tokens",
    "a swapped attention": "self_attn (LlamaAttention) was added after parallelize",
    "an instance's forward": "mlp (LlamaMLP) has had its forward replaced",
    "a class's forward": "mlp (LlamaMLP) has had its forward replaced",
    "the model class's forward": "has a forward of its own",
    "the decoder's forward": "(LlamaModel) was replaced after parallelize",
    "a swapped decoder": "LlamaModel was added after parallelize",
    "a swapped score": "score.1 (RunningSum) may mix tokens",
    "bidirectional attention": "not causal",
    "a new attention function": "custom attention function (halved_attention, as 'halved')",
    "another sdpa": "custom attention function (halved_attention, as 'sdpa')",
    "sdpa with other settings": "custom attention function (sdpa_attention_forward, as 'open')",
    "another eager": "custom attention function (halved_attention, as 'eager')",
    "a mask function": "custom mask function (open_mask, as 'sdpa')",
    "loss_function": "replaced by doubled_loss",
    "loss_type": "replaced by ForMaskedLMLoss",
    "LOSS_MAPPING": "replaced by doubled_loss",
}
LOSSES = ("loss_function", "loss_type", "LOSS_MAPPING")
ENTRIES = ("loss", "logits", "backbone", "classifier", "rollout")
FOR_EVERY_ENTRY = ("a swapped module", "an instance's forward", "a class's forward", "a new attention function")


def refusal_after_a_call(mesh, model, change, entry):
    model, batch = seqshard.parallelize(model, mesh).to(mesh.device), to_device(BATCH, mesh.device)
    with ExitStack() as undo, torch.set_grad_enabled(mesh.pp_size == 1):
        call(entry, model, batch)
        if mesh.is_last_stage:
            alter(model, change, undo)
        return raised_by(call, entry, model, batch)


def assert_refused(errors, message):
    assert all(error.startswith("UnsupportedModelError") and message in error for error in errors), errors


@pytest.mark.parametrize(
    ("change", "entry"),
    [
        *((change, "loss") for change in MESSAGES if change != "a swapped score"),
        *((change, entry) for change in FOR_EVERY_ENTRY for entry in ENTRIES[1:]),
        ("an added module", "logits"),
        ("a swapped score", "classifier"),
    ],
)
@pytest.mark.slow
def test_a_change_after_the_first_call_is_refused(ranks, change, entry):
    model = classifier() if entry == "classifier" else tiny()
    assert_refused(ranks(sp=2).run(refusal_after_a_call, model, change, entry), MESSAGES[change])


@pytest.mark.parametrize("change", ["a swapped module", "loss_type"])
def test_a_change_on_one_stage_is_refused_on_all(ranks, change):
    assert_refused(ranks(pp=2).run(refusal_after_a_call, tiny(), change, "loss"), MESSAGES[change])


def refusal_from_the_start(mesh, model, change):
    with ExitStack() as undo:
        alter(model.to(mesh.device), change, undo)
        return raised_by(lambda: seqshard.parallelize(model, mesh)(**to_device(BATCH, mesh.device)))


@pytest.mark.parametrize("change", [*FOR_EVERY_ENTRY[1:], "another sdpa", "a mask function", *LOSSES[1:]])
def test_so_is_one_before_parallelize(ranks, change):
    assert_refused(ranks(sp=2).run(refusal_from_the_start, tiny(), change), MESSAGES[change])


def refusal_of_the_encoders_attention(mesh, model, batch):
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(batch, mesh.device)
    model(**batch)
    with patch.dict(AttentionInterface._global_mapping, halved=halved_attention):
        model.config.vision_config._attn_implementation = "halved"
        return raised_by(model, **batch)


def test_a_custom_attention_function_of_a_vision_encoder_is_refused(ranks):
    batch = collate(mixed_samples("qwen2_vl")[:1])[0]
    errors = ranks(sp=2).run(refusal_of_the_encoders_attention, tiny("qwen2_vl"), batch)
    assert_refused(errors, "VisionAttention uses a custom attention function")


def refusal_of_late_prompt_learning(mesh, model, kind, entry):
    import peft

    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(BATCH, mesh.device)
    call(entry, model, batch)
    model = peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=2))
    return raised_by(call, entry, model, batch)


@pytest.mark.extras
@pytest.mark.parametrize("entry", ["loss", "logits", "rollout"])
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_prompt_learning_that_is_added_after_parallelize_is_refused(ranks, kind, entry):
    assert_refused(ranks(sp=2).run(refusal_of_late_prompt_learning, tiny(), kind, entry), "prompt learning")


def log_probs_with_another_loss(mesh, model, change):
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(BATCH, mesh.device)
    before = call("log-probs", model, batch)
    with ExitStack() as undo:
        alter(model, change, undo)
        return torch.equal(call("log-probs", model, batch), before)


@pytest.mark.parametrize("change", LOSSES)
def test_another_loss_function_does_not_stand_in_the_way_of_log_probs(ranks, change):
    assert all(ranks(sp=2).run(log_probs_with_another_loss, tiny(), change))


def doubled_mlp(self, hidden):
    return 2 * self.down_proj(self.act_fn(self.gate_proj(hidden)) * self.up_proj(hidden))


def step_with_a_declared_forward(mesh, model, on_class):
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh, tile_tokens=4), to_device(BATCH, mesh.device)
    model(**batch)
    with ExitStack() as undo:
        if on_class:
            undo.enter_context(patch.object(modeling_llama.LlamaMLP, "forward", seqshard.token_wise(doubled_mlp)))
        for layer in () if on_class else model.model.layers:
            layer.mlp.forward = seqshard.token_wise(partial(doubled_mlp, layer.mlp))
        loss = model(**batch).loss
        loss.backward()
    return loss.item(), averaged_gradients(model)


@pytest.mark.parametrize("on_class", [False, True])
def test_a_forward_that_is_declared_token_wise_is_used(ranks, on_class):
    with patch.object(modeling_llama.LlamaMLP, "forward", doubled_mlp):
        expected = reference_step(tiny(), DOCUMENTS)
    assert_same_step(ranks(sp=2).run(step_with_a_declared_forward, tiny(), on_class)[0], expected)


def loss_of_a_wrapped_forward(mesh, model):
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(BATCH, mesh.device)
    model(**batch)
    model.forward = lambda forward=model.forward, **arguments: 2 * forward(**arguments).loss
    return model(**batch).item()


def test_a_wrapper_around_the_models_own_forward_sees_the_full_batch_and_is_free(ranks):
    expected = 2 * reference_step(tiny(), DOCUMENTS)[0]
    assert ranks(sp=2).run(loss_of_a_wrapped_forward, tiny()) == pytest.approx([expected] * 2, abs=2 * LOSS_TOLERANCE)


def test_an_unchanged_model_is_not_walked_again_and_the_check_keeps_no_module_alive(device):
    model, batch = seqshard.parallelize(tiny().to(device), seqshard.init_mesh()), to_device(BATCH, device)
    model(**batch)
    with patch("seqshard.patches.checks.guard.check_modules", side_effect=AssertionError("checked again")):
        model(**batch)
        model.eval()(**batch)
    attention, head = copy.deepcopy(model.model.layers[0].self_attn), weakref.ref(model.lm_head)
    assert not attention.config.patch.checked
    del model
    gc.collect()
    assert head() is None
