"""A model that a `device_map` spreads over two devices trains as the unsplit stock model does."""

import copy
import threading
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.hooks import remove_hook_from_module
from peft import get_peft_model
from transformers import AutoModelForCausalLM

import seqshard
from seqshard.errors import UnsupportedModelError
from seqshard.loss import Objective
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout
from tests.patches.test_classifier import classifier
from tests.support.batches import collate, make_documents
from tests.support.cases import exhaustive_except
from tests.support.device_maps import device_map, dispatched, documents_for, spread, step_of
from tests.support.devices import (
    LOGICAL,
    in_threads,
    logical_devices,
    matmuls_as_launches,
    runnable,
    two_devices,  # noqa: F401
)
from tests.support.models import model_of, tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, document_statistics, losses, reference_step
from tests.support.steps import assert_close, assert_same_step, checkpointed, precision_of, raised_by
from tests.support.trees import forest

DOCUMENTS = documents_for("llama")
TYPES = ["llama", "opt", "gemma2", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text", "qwen3_vl", "qwen2_5_vl", "deepseek_v4"]


def expected_step(stock, documents):
    if stock.config.model_type == "deepseek_v4":
        # In fp32, the reference's own gradient of hc_scale, a sum that nearly cancels, is off by 3e-5.
        (stock := copy.deepcopy(stock).double()).set_experts_implementation("eager")
    with precision_of(stock):
        return reference_step(stock, documents)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_loss_and_gradients_in_a_worker_thread(devices, model_type):
    stock, documents = model_of(model_type), documents_for(model_type)
    model = spread(stock, devices)
    assert {weight.device for weight in model.parameters()} == set(devices)
    assert_same_step(*in_threads(partial(step_of, model, documents)), expected_step(stock, documents))


@pytest.mark.slow
@pytest.mark.parametrize("unnamed", [None, "model.rotary_emb"])
def test_successive_batches_of_different_lengths(devices, unnamed):
    """The head is tied, so each goes from device 0 to 1 and back to 0. The frequencies change with the length."""
    rope = {"rope_type": "dynamic", "rope_theta": 20.0, "factor": 2.0}
    stock = tiny(tie_word_embeddings=True, rope_parameters=rope, max_position_embeddings=8)
    model = spread(stock, devices, unnamed)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for lengths in ([3], [40], [2, 5], []):
        documents = make_documents(lengths)
        assert_same_step(step_of(model, documents), reference_step(stock, documents))


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "deepseek_v4"])
def test_checkpointing_recomputes_on_the_layers_device(devices, model_type, reentrant):
    stock = model_of(model_type)
    model = checkpointed(spread(stock, devices), reentrant)
    assert_same_step(step_of(model, DOCUMENTS), expected_step(stock, DOCUMENTS))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(["gpt_oss", "qwen3_5_moe_text", "deepseek_v4"], "gpt_oss"))
def test_each_device_plans_a_prefix_tree_for_itself(devices, model_type):
    stock = model_of(model_type)
    assert_same_step(step_of(spread(stock, devices), forest()), expected_step(stock, forest()))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5", "deepseek_v4"])
def test_an_automatic_map(devices, model_type):
    stock, documents = tiny(model_type), documents_for(model_type)
    share = sum(weight.nbytes for weight in stock.parameters())
    numbers = infer_auto_device_map(stock, {0: share * 2 // 3, 1: 2 * share}, list(stock._no_split_modules))
    assert set(numbers.values()) == {0, 1}
    model = dispatch_model(copy.deepcopy(stock), {name: str(devices[number]) for name, number in numbers.items()})
    seqshard.parallelize(model, seqshard.init_mesh())
    assert_same_step(step_of(model, documents), expected_step(stock, documents))


def test_a_checkpoint_is_given_its_inputs_on_the_layers_device(devices):
    """torch keeps the random state of the inputs' devices alone, and dropout must repeat itself."""
    model, seen = checkpointed(spread(model_of(), devices), False), []
    for layer in model.model.layers:
        layer._gradient_checkpointing_func = lambda function, states: seen.append(states.device) or function(states)
    step_of(model, DOCUMENTS)
    assert seen == list(devices)
    # Older transformers calls it before the layer's hook.
    layer._gradient_checkpointing_func(lambda states: None, torch.zeros(1, device=devices[0]))
    assert seen[2:] == [devices[1]]


@pytest.mark.slow
def test_from_pretrained_with_triton_on_the_second_device(devices, tmp_path):
    stock = model_of()
    stock.save_pretrained(tmp_path / "before")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "before", device_map=device_map(stock, *devices))
    seqshard.parallelize(model, seqshard.init_mesh(), loss_backend=runnable("triton", devices))
    assert model.lm_head.weight.device == devices[1]
    assert_same_step(step_of(model, DOCUMENTS, "left_padded"), reference_step(stock, DOCUMENTS))
    model.save_pretrained(tmp_path / "after")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "after").state_dict(), stock.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_every_output(devices, tied):
    stock, (document,) = tiny("qwen3_moe", tie_word_embeddings=tied), make_documents([12])
    model, batch = spread(stock, devices), collate([document])[0]
    value_head = torch.nn.Linear(stock.config.hidden_size, 1)
    model.value_head = copy.deepcopy(value_head).to(devices[tied])
    log_probs, entropy, count = document_statistics(stock, document)
    routing = losses(stock, [document])
    expected = stock(document.ids[None], output_hidden_states=True)

    weights = torch.linspace(-1, 1, 12)[None]
    objective = Objective(lambda log_probs, entropy, weights: weights * log_probs, {"weights": weights})
    with matmuls_as_launches():
        fused = model(**batch, objective=objective, output_values=True)
        per_token = model(**batch, output_log_probs=True, output_entropy=True, output_hidden_states=True)
        full = model(document.ids[None], output_hidden_states=True)
        inner = model.model(inputs_embeds=expected.hidden_states[0].to(devices[1]))
    assert_close(fused.language_loss, (weights * log_probs).sum() / count)
    assert_close(fused.token_values, value_head(expected.hidden_states[-1])[..., 0])
    assert_close((fused.aux_loss, full.aux_loss, fused.expert_load), (routing.balance, routing.balance, routing.load))
    assert_close((per_token.log_probs[0], per_token.entropy[0]), (log_probs, entropy))
    assert_close((per_token.hidden_states, full.hidden_states), (expected.hidden_states,) * 2)
    assert_close((full.logits, full.router_logits), (expected.logits, expected.router_logits))
    kept = torch.tensor([1, 3])
    assert_close(model(document.ids[None], logits_to_keep=kept).logits, expected.logits[:, kept])
    assert_close(inner.last_hidden_state.cpu(), expected.hidden_states[-1])


def test_a_classifier(devices):
    stock, ids = classifier("llama"), DOCUMENTS[0].ids[None]
    with matmuls_as_launches():
        assert_close(spread(stock, devices)(ids).logits, stock(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("head", [{"target_modules": ["v_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_lora(devices, head):
    stock, mesh = with_lora(tiny(), **head), seqshard.init_mesh()
    places = device_map(model_of(), *devices) | {"model.norm": str(devices[0])}
    model = get_peft_model(dispatch_model(tiny(), places), copy.deepcopy(stock.peft_config["default"]))
    model.load_state_dict(stock.state_dict())
    assert_same_step(step_of(seqshard.parallelize(model, mesh), DOCUMENTS), reference_step(stock, DOCUMENTS))
    assert_close(model(DOCUMENTS[0].ids[None]).logits, stock(DOCUMENTS[0].ids[None]).logits)


@pytest.mark.slow
def test_stock_generate(devices):
    stock, ids = tiny("qwen3_5_text").eval(), DOCUMENTS[0].ids[None]
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    with matmuls_as_launches():
        actual = spread(stock, devices).generate(ids.to(devices[0]), **options)
    assert actual.tolist() == stock.generate(ids, **options).tolist()


@pytest.mark.slow
def test_a_copy_has_its_own_weights_and_devices(devices):
    model = checkpointed(spread(model_of(), devices), False)
    step_of(model, DOCUMENTS)
    twin = copy.deepcopy(model)
    for weight in model.parameters():
        weight.detach().fill_(torch.nan)
    remove_hook_from_module(model, recurse=True)
    assert_same_step(step_of(twin, DOCUMENTS), reference_step(model_of(), DOCUMENTS))


@pytest.mark.slow
def test_casting_a_copy_leaves_the_original(devices):
    model = spread(model_of(), devices)
    twin = copy.deepcopy(model)
    assert twin.to(torch.bfloat16) is twin
    assert (model.dtype, twin.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "deepseek_v4"])
def test_a_training_step_after_inference_mode(devices, model_type):
    stock = model_of(model_type)
    model, expected = spread(stock, devices), expected_step(stock, DOCUMENTS)
    with torch.inference_mode():
        assert model(**collate(DOCUMENTS)[0]).loss.item() == pytest.approx(expected[0], abs=LOSS_TOLERANCE)
    assert_same_step(step_of(model, DOCUMENTS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("map_first", [True, False])
def test_unparallelize_leaves_the_map(devices, map_first):
    stock, (document,) = tiny("qwen3_moe", output_router_logits=False), make_documents([9])
    if map_first:
        model = spread(stock, devices)
    else:
        model = dispatched(seqshard.parallelize(copy.deepcopy(stock), seqshard.init_mesh()), devices)
    assert_same_step(step_of(checkpointed(model, False), DOCUMENTS), reference_step(stock, DOCUMENTS))
    seqshard.unparallelize(model)
    values = [value for module in model.modules() for value in vars(module).values()]
    assert not [value for value in values if type(value).__module__.startswith("seqshard")]
    assert_close(model(document.ids[None], labels=document.labels[None]).logits, stock(document.ids[None]).logits)


def test_threads_that_share_a_model_take_turns(devices):
    model, barrier = spread(model_of(), devices), threading.Barrier(2)
    batches = [make_documents([7], seed=seed) for seed in range(2)]
    step_of(model, DOCUMENTS)

    def meet(*_):
        # Were both let in, each would have shadowed the head by now. As it is, the first gives up.
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait(0.2)

    def loss_of(documents):
        return model(**collate(documents)[0]).loss.item()

    model.lm_head.register_forward_pre_hook(meet)
    actual = in_threads(*(partial(loss_of, documents) for documents in batches))
    assert actual == pytest.approx([reference_step(model_of(), documents)[0] for documents in batches], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["", "model"], ids=["classifier", "decoder"])
def test_threads_that_share_a_classifier_or_a_decoder_take_turns(devices, part):
    model, barrier = spread(classifier("llama"), devices), threading.Barrier(2)

    def meet(*_):
        with pytest.raises(threading.BrokenBarrierError):
            barrier.wait(0.2)

    model.model.norm.register_forward_pre_hook(meet)
    in_threads(*[partial(model.get_submodule(part), DOCUMENTS[0].ids[None])] * 2)


def test_a_layout_has_one_copy_for_each_device(devices):
    layout = Layout.cut(find_documents((2, 3)), seqshard.init_mesh(), devices[0])
    moved = layout.to(devices[1])
    assert layout.to(str(devices[0])) is layout and layout.to(str(devices[1]), non_blocking=True) is moved
    assert (moved.device, moved.spans.offsets.device, moved.to(devices[0]).device) == (*[devices[1]] * 2, devices[0])


@pytest.mark.parametrize("offloaded", ["model.layers.1", "lm_head"])
@pytest.mark.parametrize("map_first", [True, False])
def test_offloading_is_refused(tmp_path, offloaded, map_first):
    model, mesh = tiny(), seqshard.init_mesh()
    places = device_map(model, mesh.device, mesh.device) | {offloaded: "disk"}
    calls = [partial(dispatch_model, model, places, offload_dir=tmp_path), partial(seqshard.parallelize, model, mesh)]
    with pytest.raises(UnsupportedModelError, match=f"{offloaded}.* is offloaded"):
        for call in calls if map_first else calls[::-1]:
            call()
        step_of(model, DOCUMENTS)


def test_weights_away_from_their_hooks_are_refused(devices):
    tied = tiny(tie_word_embeddings=True)
    dispatch_model(tied, device_map(tied, *devices) | {"lm_head": str(devices[1])})
    with pytest.raises(UnsupportedModelError, match="Give modules with tied weights the same device"):
        seqshard.parallelize(tied, seqshard.init_mesh())
    with pytest.raises(UnsupportedModelError, match="do not move the model"):
        step_of(spread(model_of(), devices).cpu(), DOCUMENTS)


@pytest.mark.parametrize("attribute", ["forward", "_old_forward"])
def test_a_forward_replaced_around_or_beneath_a_hook_is_refused(devices, attribute):
    for name in ("", "model.layers.1.mlp"):
        model = dispatched(model_of(), devices)
        setattr(model.get_submodule(name), attribute, lambda states: states.cumsum(1))
        with pytest.raises(UnsupportedModelError, match="replaced"):
            seqshard.parallelize(model, seqshard.init_mesh())


def _replica_step(mesh, model, replicas):
    devices = LOGICAL
    if mesh.device.type != "cpu":
        devices = mesh.device, torch.device("cuda", (mesh.device.index + 1) % torch.cuda.device_count())
    spy = patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce)
    with logical_devices() if devices is LOGICAL else nullcontext(), spy as all_reduce:
        step = step_of(seqshard.parallelize(dispatched(model, devices), mesh), replicas[mesh.dp_rank])
    # On another device NCCL would open a communicator, which a replica with another map might not join.
    assert [call.args[0].device for call in all_reduce.call_args_list] == [mesh.device] * 2
    return step


@pytest.mark.slow
def test_replicas_with_maps_of_their_own(ranks):
    stock = model_of("qwen3_moe")
    (loss, first), (_, second) = ranks(dp=2).run(_replica_step, stock, [DOCUMENTS[:1], DOCUMENTS[1:]])
    averaged = {name: (first[name] + second[name]) / 2 for name in first}
    assert_same_step((loss, averaged), reference_step(stock, DOCUMENTS))


def _refusal(mesh, model):
    with logical_devices():
        return raised_by(seqshard.parallelize, dispatched(model, LOGICAL), mesh)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"sp": 2}, {"pp": 2}], ids=str)
def test_a_map_is_refused_above_one_rank_for_each_replica(ranks, sizes):
    for message in ranks(**sizes).run(_refusal, model_of()):
        assert message.startswith("UnsupportedModelError: A device_map has placed")
