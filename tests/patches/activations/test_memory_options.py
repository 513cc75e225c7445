"""Tiles, offloading and kept attention change no result, and are refused where they would do nothing."""

import copy
import pickle
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import seqshard
from seqshard.mixers.attention import exchange, partition
from tests.support.batches import collate, make_documents, to_device
from tests.support.memory_options import ALL_MEMORY_OPTIONS, MEMORY_OPTIONS, with_memory_options
from tests.support.models import HYBRID_TYPES, MOE_TYPES, model_of, tiny, with_lora
from tests.support.reference import assert_same_gradients, gradients_of, reference_step, relative_error
from tests.support.samples import mixed_samples
from tests.support.sharding import SHARDINGS, fsdp_steps, zero_steps
from tests.support.steps import assert_matches_reference, assert_same_step, averaged_gradients, checkpointed
from tests.support.vision import ALL_VISION_TYPES

DOCUMENTS = make_documents([13, 1, 22, 7])
BATCH = collate(DOCUMENTS)[0]
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def step_with_options(mesh, model, batches, reentrant=False, **memory_options):
    model, held = with_memory_options(model.to(mesh.device), mesh, reentrant, **memory_options), []
    model.get_decoder().register_forward_hook(lambda _, __, output: held.append(output[0].shape[:2].numel()))
    loss = model(**to_device(batches[mesh.dp_rank], mesh.device)).loss
    loss.backward()
    return loss.item(), averaged_gradients(model), held


def own_step(model, device, autocast=False):
    torch.manual_seed(0)
    with torch.autocast(device.type, torch.bfloat16, autocast):
        loss = model.to(device)(**to_device(BATCH, device)).loss
    loss.backward()
    return loss.item(), {name: gradient.cpu() for name, gradient in gradients_of(model).items()}


@pytest.fixture
def mesh():
    return seqshard.init_mesh()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory_options", "reentrant"),
    [
        *[(memory_options, False) for memory_options in MEMORY_OPTIONS.values()],
        (ALL_MEMORY_OPTIONS, False),
        ({"tile_tokens": 5}, None),
        ({"tile_tokens": 1, "offload_activations": 0.5}, True),
    ],
    ids=str,
)
def test_memory_options_alone_and_together_match_the_reference(ranks, memory_options, reentrant):
    assert_matches_reference(
        ranks(sp=2), model_of(), DOCUMENTS, step=step_with_options, reentrant=reentrant, **memory_options
    )


_DEFAULT_FAMILIES = ("gemma2", "gpt2", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text")
_OTHERS = ("cohere", "gemma3_text", "gpt_neox", "olmo2", "phi", "phi3", "qwen3", "apertus", *MOE_TYPES, *HYBRID_TYPES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [*_DEFAULT_FAMILIES, *(exhaustive(name) for name in _OTHERS if name not in _DEFAULT_FAMILIES)]
)
def test_families_match_the_reference(ranks, family):
    assert_matches_reference(ranks(sp=2), model_of(family), DOCUMENTS, step=step_with_options, **ALL_MEMORY_OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name if name == "qwen3_vl" else exhaustive(name) for name in ALL_VISION_TYPES])
def test_images_match_the_reference(ranks, family):
    assert_matches_reference(
        ranks(sp=2), model_of(family), mixed_samples(family)[:2], step=step_with_options, **ALL_MEMORY_OPTIONS
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v4", exhaustive("qwen3_5_moe_text")])
def test_reentrant_checkpoints_of_experts_match_the_reference(ranks, family):
    memory_options = {"tile_tokens": 5, "offload_activations": True}
    assert_matches_reference(
        ranks(sp=2), model_of(family), DOCUMENTS, step=step_with_options, reentrant=True, **memory_options
    )


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[1], exhaustive([])])
def test_a_rank_without_tokens_keeps_step(ranks, lengths):
    replicas = make_documents(lengths), DOCUMENTS
    assert_matches_reference(
        ranks(sp=2, dp=2), model_of("qwen3_moe"), *replicas, step=step_with_options, **ALL_MEMORY_OPTIONS
    )


def fsdp_of_every_linear(mesh, model, steps, **memory_options):
    model.to(mesh.device)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            fully_shard(module, mesh=init_device_mesh(mesh.device.type, (mesh.world_size,)))
    return fsdp_steps(mesh, model, steps, **memory_options)


def _steps_under(mesh, run, model, steps, reentrant, memory_options):
    return run(mesh, model if reentrant is None else checkpointed(model, reentrant), steps, **memory_options)


_MODELS = {
    "dense": model_of,
    "experts": partial(model_of, "qwen3_5_moe_text"),
    "lora": lambda: with_lora(tiny(), target_modules="all-linear"),
}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "run",
    [
        *SHARDINGS.values(),
        pytest.param(partial(zero_steps, stage=1), id="zero1", marks=[pytest.mark.extras, pytest.mark.exhaustive]),
        fsdp_of_every_linear,
    ],
)
@pytest.mark.parametrize("kind", _MODELS)
@pytest.mark.parametrize("reentrant", [False, True, None])
def test_replicas_with_different_numbers_of_tiles_share_their_weights(ranks, run, kind, reentrant):
    memory_options = {
        False: ALL_MEMORY_OPTIONS,
        True: {"tile_tokens": 5, "offload_activations": True},
        None: {"tile_tokens": 5},
    }
    model, short = _MODELS[kind](), make_documents([4], seed=1)
    steps = [(DOCUMENTS, short), ([], DOCUMENTS), (short, DOCUMENTS[:2])]
    batches = [[collate(documents)[0] for documents in step] for step in steps]
    results = ranks(dp=2).run(_steps_under, run, model, batches, reentrant, memory_options[reentrant])
    for step, actual in zip(steps, results[0], strict=True):
        assert_same_step(actual, reference_step(model, [*step[0], *step[1]]))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["post_attention_layernorm"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_an_adapter_may_come_after_the_tiles(mesh, device, family, targets):
    expected = reference_step(with_lora(tiny(family), **targets), DOCUMENTS)
    model = with_lora(with_memory_options(tiny(family), mesh, **ALL_MEMORY_OPTIONS), **targets)
    assert_same_step(own_step(model, device), expected)


@pytest.mark.parametrize(
    ("family", "heads", "key_heads", "expected"),
    [("olmo2", 12, 6, [4, 4, 2, 2]), ("phi3", 6, 1, [6])],
)
def test_heads_that_are_projected_together_are_attended_to_in_groups(mesh, device, family, heads, key_heads, expected):
    make = partial(tiny, family, num_attention_heads=heads, num_key_value_heads=key_heads)
    with (
        patch.object(partition, "GROUP_QUERIES", 1),
        patch.object(exchange, "attend_across_shards", wraps=exchange.attend_across_shards) as calls,
    ):
        step = own_step(with_memory_options(make(), mesh, tile_tokens=5, offload_activations=True), device)
    assert_same_step(step, reference_step(make(), DOCUMENTS))
    assert [call.args[0].shape[1] for call in calls.call_args_list] == expected * 4  # two layers, each run twice


def test_a_weights_hook_sees_one_gradient(mesh, device):
    model, seen = seqshard.parallelize(tiny().to(device), mesh, tile_tokens=5), []
    for name, weight in model.named_parameters():
        weight.register_hook(lambda _, name=name: seen.append(name))
    own_step(model, device)
    assert sorted(seen) == sorted(dict(model.named_parameters()))


@pytest.mark.parametrize("autocast", [False, True])
def test_many_tiles_round_no_worse_than_none(mesh, device, autocast):
    """Summed in bf16, 400 tiles' gradients would be several times further off."""
    states, gradient = torch.randn(2, 1, 400, 48, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()

    def gradients(dtype, autocast=False, **memory_options):
        mlp = seqshard.parallelize(tiny().bfloat16().to(device, dtype), mesh, **memory_options).model.layers[0].mlp
        with torch.autocast(device.type, torch.bfloat16, autocast):
            output = mlp(states.to(dtype))
        output.backward(gradient.to(output.dtype))
        return gradients_of(mlp)

    dtype = torch.float32 if autocast else torch.bfloat16
    exact, stock, ours = gradients(torch.float32), gradients(dtype, autocast), gradients(dtype, autocast, tile_tokens=1)
    for name, expected in exact.items():
        assert relative_error(ours[name], expected) <= 1.5 * relative_error(stock[name], expected), name


def test_backward_sees_the_dropout_masks_of_forward(mesh, device):
    def step(**memory_options):
        return own_step(
            with_memory_options(tiny("gpt2", attn_pdrop=0.3, resid_pdrop=0.3), mesh, **memory_options), device
        )

    # Without a checkpoint, and with the same tiles, because a mask follows its tensor's shape.
    assert_same_step(step(**ALL_MEMORY_OPTIONS), step(reentrant=None, tile_tokens=ALL_MEMORY_OPTIONS["tile_tokens"]))
    assert_same_step(step(tile_tokens=1000), step(reentrant=None))


def test_each_tiles_dropout_is_replayed(mesh, device):
    mlp = seqshard.parallelize(tiny("gpt2", resid_pdrop=0.5).to(device), mesh, tile_tokens=3).transformer.h[0].mlp
    output = mlp(torch.randn(1, 20, 48, device=device))
    output.sum().backward()
    assert torch.equal(mlp.c_proj.bias.grad, 2.0 * (output != 0).sum((0, 1)))


def test_forwards_may_overlap_and_a_graph_be_used_twice(mesh, device):
    model = with_memory_options(tiny().to(device), mesh, **ALL_MEMORY_OPTIONS)
    first, second = (model(**to_device(collate(part)[0], device)).loss for part in (DOCUMENTS, DOCUMENTS[:1]))
    first.backward(retain_graph=True)
    (first + second).backward()
    (_, full), (_, part) = reference_step(tiny(), DOCUMENTS), reference_step(tiny(), DOCUMENTS[:1])
    assert_same_gradients(gradients_of(model.cpu()), {name: 2 * full[name] + part[name] for name in full})


class _Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.attentions = self.exchanges = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = str(function)
        self.attentions += ("attention" in name or "attn" in name) and "backward" not in name
        self.exchanges += "alltoall" in name
        return function(*args, **(kwargs or {}))


def _backward_operations(mesh, reentrant, **memory_options):
    loss = with_memory_options(tiny().to(mesh.device), mesh, reentrant, **memory_options)(
        **to_device(BATCH, mesh.device)
    ).loss
    with _Operations() as counted:
        loss.backward()
    return counted.attentions, counted.exchanges


@pytest.mark.slow
def test_backward_repeats_neither_attention_nor_its_exchange(ranks):
    run = partial(ranks(sp=2).run, _backward_operations)
    (plain, _), (recomputed, _) = run(None), run(False)
    assert recomputed[0] > plain[0] == 0
    assert recomputed[1] > plain[1] > 0
    assert run(False, keep_attention=True)[0] == plain
    # Groups of heads are projected and sent again, but attended to no more often.
    tiled = run(None, tile_tokens=5)[0]
    assert run(False, **ALL_MEMORY_OPTIONS)[0] == tiled
    assert tiled[0] == 0


def _attributes(model):
    return {name: sorted(vars(module)) for name, module in model.named_modules()}


def test_unparallelize_removes_the_memory_options(mesh, device):
    model = checkpointed(tiny(), False)
    before = _attributes(model)
    own_step(seqshard.parallelize(model, mesh, **ALL_MEMORY_OPTIONS), device)
    assert _attributes(seqshard.unparallelize(model)) == before
    seqshard.parallelize(seqshard.parallelize(model, mesh, **ALL_MEMORY_OPTIONS), mesh)
    assert "forward" not in vars(model.model.layers[0].mlp)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_tiles_its_own_weights(mesh, device, duplicate):
    model = seqshard.parallelize(tiny(), mesh, tile_tokens=5)
    assert_same_step(own_step(duplicate(model), device), reference_step(tiny(), DOCUMENTS))
    assert all(weight.grad is None for weight in model.parameters())


@torch.no_grad()
def test_evaluation_and_decoding_need_no_checkpoints(mesh, device):
    model, stock = seqshard.parallelize(tiny().to(device), mesh, **ALL_MEMORY_OPTIONS).eval(), tiny().to(device).eval()
    prompt = DOCUMENTS[2].ids[None].to(device)
    torch.testing.assert_close(model(prompt).logits, stock(prompt).logits, atol=2e-5, rtol=2e-5)
    assert torch.equal(*(one.generate(prompt, max_new_tokens=3, do_sample=False) for one in (model, stock)))


def _wrapped(model):
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    return model


def _with_own_offload(model):
    def function(*args):
        with torch.autograd.graph.save_on_cpu():
            return torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)

    model._set_gradient_checkpointing(True, function)
    return model


@pytest.mark.parametrize(
    ("option", "prepare", "message"),
    [
        ("offload_activations", lambda model: model, "offload_activations would do nothing"),
        ("keep_attention", lambda model: checkpointed(model, False).eval(), "keep_attention would do nothing"),
        ("keep_attention", lambda model: checkpointed(model, True), "use_reentrant"),
        ("keep_attention", _wrapped, "checkpoint_wrapper"),
        ("offload_activations", _with_own_offload, "stores a layer's input by itself"),
    ],
)
def test_a_memory_option_that_cannot_work_is_refused_in_the_forward(mesh, device, option, prepare, message):
    with pytest.raises(seqshard.UnsupportedModelError, match=message):
        own_step(prepare(seqshard.parallelize(tiny(), mesh, **{option: True})), device)


@pytest.mark.parametrize(
    ("family", "overrides", "memory_options", "message"),
    [
        *[("llama", {}, {"tile_tokens": value}, "tile_tokens is") for value in (0, True, 2.0)],
        *[("llama", {}, {"offload_activations": value}, "share of the layers") for value in (2, -0.1, "yes")],
        ("llama", {}, {"keep_attention": 1}, "True or False"),
        ("opt", {}, {"tile_tokens": 4}, "has no MLP module"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, {"keep_attention": True}, "no softmax attention"),
    ],
)
def test_a_refused_memory_option_leaves_the_model_stock(mesh, family, overrides, memory_options, message):
    model = tiny(family, **overrides)
    with pytest.raises((ValueError, seqshard.UnsupportedModelError), match=message):
        seqshard.parallelize(model, mesh, **memory_options)
    assert not any("forward" in vars(module) for module in model.modules())
