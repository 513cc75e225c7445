"""What cannot be exact is refused by name, on every rank, and the ranks can go on afterwards."""

import pytest
import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    LlamaForCausalLM,
)

import seqshard
from seqshard.patches.families.base import FAMILIES
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import VOCABULARY, tiny, tiny_config
from tests.support.steps import assert_matches_reference, raised_by, refusal_of_forward, sharded_step

BATCH = collate(make_documents([9, 7]))[0]


def refusal_of_type(mesh, model_type):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
    error = raised_by(seqshard.parallelize, model, mesh)
    assert "forward" not in vars(model), "a refused model is left as it was"
    return error


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("rwkv", "(RwkvSelfAttention)"),
        ("bloom", "(BloomAttention)"),
        ("doge", "model type 'doge'"),
        ("modernbert-decoder", "model type 'modernbert-decoder'"),
    ],
)
def test_an_unknown_token_mixer_or_family_is_refused_by_name(ranks, model_type, message):
    (error,) = ranks().run(refusal_of_type, model_type)
    assert error.startswith("UnsupportedModelError")
    assert message in error


class RunningMeanMLP(nn.Module):
    def forward(self, hidden):
        return running_mean(hidden)


def running_mean(hidden):
    return hidden.cumsum(1)


class ExtraLoss(LlamaForCausalLM):
    def forward(self, **arguments):
        return super().forward(**arguments).loss + 1


def altered(change):
    model = tiny()
    match change:
        case "mixer":
            model.model.layers[1].mlp = RunningMeanMLP()
        case "loss function":
            model.loss_function = print
        case "instance forward":
            model.forward = print
        case "inner forward":
            model.model.layers[0].mlp.forward = running_mean
    return model


def refusal_of_model(mesh, model):
    return raised_by(seqshard.parallelize, model, mesh)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: altered("mixer"), "model.layers.1.mlp (RunningMeanMLP) may mix tokens"),
        (lambda: altered("loss function"), "loss_function was replaced"),
        (lambda: altered("instance forward"), "Call parallelize before"),
        (lambda: altered("inner forward"), "layers.0.mlp (LlamaMLP) has had its forward replaced"),
        (lambda: tiny("opt", layerdrop=0.1), "layerdrop"),
        (lambda: ExtraLoss(tiny_config("llama")), "ExtraLoss has a forward of its own"),
        (lambda: tiny("gemma3_text", use_bidirectional_attention=True), "not causal"),
        (lambda: tiny("gpt2", add_cross_attention=True), "crossattention (GPT2Attention)"),
        (lambda: AutoModel.from_config(tiny_config("llama")), "AutoModelForCausalLM"),
        (lambda: nn.Linear(2, 2), "not a transformers model"),
    ],
)
def test_a_known_family_is_refused_once_it_is_altered(ranks, make, message):
    assert message in ranks().run(refusal_of_model, make())[0]


@pytest.mark.parametrize(
    ("decoder", "message"),
    [("doge", "DogeModel (model type 'doge') belongs to no"), ("qwen2_moe", "lacks what Qwen2MoE knows")],
)
def test_a_known_model_around_a_decoder_that_its_family_does_not_know_is_refused(ranks, decoder, message):
    config = AutoConfig.for_model("llava", text_config={"model_type": decoder})
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    assert message in ranks().run(refusal_of_model, model)[0]


def test_a_rotary_scale_that_follows_the_length_outside_longrope_is_refused(ranks):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 8}
    model = tiny("phimoe", rope_parameters=rope | {"short_mscale": 1.0, "long_mscale": 1.2})
    assert "chooses long_mscale" in ranks().run(refusal_of_model, model)[0]


class LogitsOnlyRouter(nn.Linear):
    pass


def test_a_router_that_does_not_return_its_choices_is_refused(ranks):
    model = tiny("mixtral")
    model.model.layers[0].mlp.gate = LogitsOnlyRouter(48, 4)
    for error in ranks(sp=2).run(error_of_a_step, model):
        assert "LogitsOnlyRouter does not return" in error


def error_of_a_step(mesh, model):
    return raised_by(sharded_step, mesh, model, [BATCH])


def refusal_of_a_late_mixer(mesh, model):
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(BATCH, mesh.device)
    model(**batch)
    model.model.layers[0].mlp = RunningMeanMLP()
    return raised_by(model, **batch)


def test_a_mixer_added_after_the_first_forward_is_refused(ranks):
    assert all("RunningMeanMLP" in error for error in ranks(sp=2).run(refusal_of_a_late_mixer, tiny()))


@pytest.mark.extras
def test_prompt_tuning_is_refused(ranks):
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(tiny(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "prompt learning" in ranks().run(refusal_of_model, model)[0]


def refusal_without_the_layout(mesh, model):
    def drop(attention, args, kwargs):
        return args, {name: kwargs[name] for name in ("hidden_states", "position_embeddings")}

    model.model.layers[0].self_attn.register_forward_pre_hook(seqshard.token_wise(drop), with_kwargs=True)
    return error_of_a_step(mesh, model)


def test_a_layer_that_drops_the_layout_is_refused_not_run_on_its_shard(ranks):
    for error in ranks(sp=2).run(refusal_without_the_layout, tiny()):
        assert "LlamaAttention was not given the batch's layout" in error


class Gate(nn.Module):
    def forward(self, hidden):
        return hidden * hidden.sigmoid()


class Gated(seqshard.Family):
    token_wise = ("Gate",)


def register_gated(mesh):
    seqshard.register("gated_llama")(Gated)


def forget_gated(mesh):
    del FAMILIES["gated_llama"]


def test_users_can_register_a_family(ranks):
    model = tiny()
    model.config.model_type, model.model.layers[0].mlp.act_fn = "gated_llama", Gate()
    pool = ranks(sp=2)
    pool.run(register_gated)
    try:
        assert_matches_reference(pool, model, make_documents([9, 7]))
    finally:
        if pool.pool.processes:  # the ranks outlive this test, unless one of them failed
            pool.run(forget_gated)


def with_last(values, value):
    return torch.cat([values[:, :-1], torch.tensor([[value]])], 1)


BAD_BATCHES = {
    "input_ids holds 67": {"input_ids": with_last(BATCH["input_ids"], VOCABULARY)},
    "labels holds -1": {"labels": with_last(BATCH["labels"], -1)},
    "labels has shape [1, 15]": {"labels": BATCH["labels"][:, 1:]},
    "labels is torch.float32": {"labels": BATCH["labels"].float()},
    "attention_mask has shape [1, 1, 16, 16]": {"attention_mask": torch.ones(1, 1, 16, 16)},
    "learned only 128 positions": {"position_ids": with_last(BATCH["position_ids"], 128)},
    "exactly one of input_ids and inputs_embeds": {"input_ids": None},
    "text only in seqshard, and the batch has pixel_values": {"pixel_values": torch.zeros(1)},
    "argument output_attentions": {"output_attentions": True},
    "argument ignore_index": {"ignore_index": 0},
    "past_key_values cannot be used": {"past_key_values": DynamicCache()},
    "logits_to_keep has no effect": {"logits_to_keep": 1},
    "temperature must be": {"temperature": 0},
    "cu_seq_lens_k differs": {"cu_seq_lens_k": torch.tensor([0, 16])},
}


def bad_batch_on_the_last_replica(mesh, model, change):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    batch = {**BATCH, **change} if mesh.dp_rank == mesh.dp_size - 1 else BATCH
    error = raised_by(model, **to_device(batch, mesh.device))
    assert model(**to_device(BATCH, mesh.device)).loss.isfinite()
    return error


@pytest.mark.slow
@pytest.mark.parametrize(("sp", "dp"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("message", BAD_BATCHES)
def test_a_bad_batch_on_one_replica_is_raised_on_every_rank(ranks, message, sp, dp):
    errors = ranks(sp, dp).run(bad_batch_on_the_last_replica, tiny("gpt2"), BAD_BATCHES[message])
    assert all(message in error for error in errors), errors


def different_batches(mesh, model):
    batch = collate(make_documents([16], seed=mesh.sp_rank * mesh.dp_rank))[0]
    return raised_by(sharded_step, mesh, model, [batch] * 2)


def test_ranks_of_one_sp_group_with_different_batches_are_told_so(ranks):
    assert all("different batches" in error for error in ranks(2, 2).run(different_batches, tiny()))


def log_probs_of_embeddings(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend="triton")
    return raised_by(model, inputs_embeds=torch.zeros(1, 4, 48, device=mesh.device), output_log_probs=True)


def test_log_probs_without_any_token_ids_name_the_backend(ranks):
    for error in ranks(sp=2).run(log_probs_of_embeddings, tiny()):
        assert error.startswith("RuntimeError: The triton backend")


def test_a_window_that_only_one_attention_kernel_applies_is_refused(ranks):
    (error,) = ranks().run(refusal_of_forward, tiny("olmoe", sliding_window=4), BATCH)
    assert error.startswith("UnsupportedModelError: OLMoE applies config.sliding_window")


def test_a_head_narrower_than_the_vocabulary_is_refused(ranks):
    model = tiny()
    model.lm_head = nn.Linear(model.config.hidden_size, 10)
    (error,) = ranks().run(refusal_of_forward, model, BATCH)
    assert error.startswith("UnsupportedModelError: The head predicts 10 tokens")
