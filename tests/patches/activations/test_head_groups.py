"""With `tile_tokens`, attention runs a few heads at a time, and no result changes."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

import seqshard
from seqshard.mixers.attention import exchange
from seqshard.mixers.attention.head_groups import GroupedAttention, head_groups
from seqshard.patches.activations import tiled_attention
from tests.patches.activations.test_memory_options import BATCH, DOCUMENTS, exhaustive, own_step, step_with_options
from tests.patches.test_compiling import compiled_steps
from tests.support.batches import collate, make_documents, to_device
from tests.support.device_maps import spread, step_of
from tests.support.devices import two_devices  # noqa: F401
from tests.support.memory_options import ALL_MEMORY_OPTIONS, with_memory_options
from tests.support.models import CORE_TYPES, model_of, tiny, with_lora
from tests.support.reference import reference_step, relative_error
from tests.support.steps import assert_matches_reference, assert_same_step

TILED = {"tile_tokens": 5}
TWELVE_HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4}
PROJECTED_TOGETHER = ("deepseek_v3", "deepseek_v4", "gpt2", "gpt_bigcode", "gpt_neox", "olmo2", "olmo3", "phi", "phi3")


@pytest.fixture
def mesh():
    return seqshard.init_mesh()


@contextmanager
def grouped_heads():
    """The query heads of each group that a forward attends to."""
    seen, forward = [], GroupedAttention.forward

    def spy(attention, group, query, *others):
        seen.append(query.shape[1])
        return forward(attention, group, query, *others)

    with patch.object(GroupedAttention, "forward", spy):
        yield seen


def step_in_groups(mesh, model, batches, reentrant=False, **options):
    with grouped_heads() as seen:
        step = step_with_options(mesh, model, batches, reentrant, **options)
    assert 0 < max(seen) < model.config.get_text_config().num_attention_heads
    return step


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "tiles", "expected"),
    [
        (32, 8, 1, 100, (8, 1)),
        (32, 8, 8, 100, (1, 4)),
        (32, 8, 4, 100, (2, 4)),
        (32, 8, 4, 2, (2, 1)),
        (32, 32, 8, 100, (4, 1)),
        (16, 2, 1, 3, (2, 2)),
        (9, 3, 2, 2, (1, 3)),
        (8, 8, 8, 100, (1, 1)),
        (32, 8, 1, 1, (1, 1)),
    ],
)
def test_groups_hold_each_head_once_and_give_no_kv_head_to_more_ranks(heads, kv_heads, ranks, tiles, expected):
    groups = head_groups(heads, kv_heads, ranks, tiles)
    assert (groups[0].kv_groups, groups[0].parts) == expected
    own = [group.queries(torch.arange(heads), 0) for group in groups]
    assert sorted(torch.cat(own).flatten().tolist()) == list(range(heads))
    for group, queries in zip(groups, own, strict=True):
        assert (queries // (heads // kv_heads) == group.keys(torch.arange(kv_heads), 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sp", "lengths", "reentrant", "options"),
    [
        ("qwen3", 2, [43], False, TILED),
        ("gpt_oss", 3, [13, 1, 22, 7], None, TILED),
        ("qwen3_5_text", 2, [30, 13], False, ALL_MEMORY_OPTIONS),
        exhaustive("qwen3_5_text", 3, [43], True, {**TILED, "offload_activations": True}),
        exhaustive("qwen2", 2, [43], None, {**TILED, "exchange": "all_to_all"}),
        exhaustive("gemma2", 4, [50, 3], False, ALL_MEMORY_OPTIONS),
        exhaustive("llama", 2, [10, 10, 10, 10], False, TILED),
    ],
    ids=str,
)
def test_groups_match_the_reference(ranks, family, sp, lengths, reentrant, options):
    model, documents = tiny(family, **TWELVE_HEADS), make_documents(lengths)
    assert_matches_reference(ranks(sp=sp), model, documents, step=step_in_groups, reentrant=reentrant, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [name if name in ("olmo", "olmo2") else exhaustive(name) for name in CORE_TYPES if name != "opt"]
)
def test_a_model_is_grouped_unless_its_heads_are_projected_together(mesh, device, family):
    with grouped_heads() as seen:
        step = own_step(seqshard.parallelize(tiny(family), mesh, **TILED), device)
    assert_same_step(step, reference_step(model_of(family), DOCUMENTS))
    assert bool(seen) == (family not in PROJECTED_TOGETHER)


def _doubled_first_head(axis):
    def hook(_, __, output):
        scale = torch.ones(output.shape[axis], device=output.device)
        scale[: output.shape[axis] // 2] = 2
        return output * scale.view(-1, *[1] * (-1 - axis))

    return seqshard.token_wise(hook)


def _changed(change, family="qwen3"):
    model = tiny(family)
    for layer in model.model.layers:
        change(layer.self_attn)
    return model


_WAYS = {
    "lora": (lambda: with_lora(tiny("qwen2"), target_modules="all-linear"), True),
    "lora of values": (lambda: with_lora(tiny(), target_modules=["v_proj"]), True),
    "hook on o_proj": (partial(_changed, lambda one: one.o_proj.register_forward_hook(_doubled_first_head(-1))), True),
    "dora": (lambda: with_lora(tiny(), target_modules=["q_proj"], use_dora=True), False),
    "hook on k_proj": (partial(_changed, lambda one: one.k_proj.register_forward_hook(_doubled_first_head(-1))), False),
    "hook on q_norm": (partial(_changed, lambda one: one.q_norm.register_forward_hook(_doubled_first_head(-2))), False),
    "weights for each head": (partial(tiny, "cohere", use_qk_norm=True), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", _WAYS)
def test_what_needs_all_heads_gets_them(mesh, device, way):
    make, is_grouped = _WAYS[way]
    with grouped_heads() as seen:
        step = own_step(with_memory_options(make(), mesh, **TILED), device)
    assert_same_step(step, reference_step(make(), DOCUMENTS))
    assert bool(seen) == is_grouped


def test_a_merged_adapter_can_be_turned_off(mesh, device):
    model = seqshard.parallelize(with_lora(tiny(), target_modules="all-linear").to(device), mesh, **TILED)
    model.merge_adapter()
    with torch.no_grad(), model.disable_adapter(), grouped_heads() as seen:
        loss = model(**to_device(BATCH, device)).loss
    assert seen and loss.item() == pytest.approx(reference_step(tiny(), DOCUMENTS)[0], abs=1e-5)


@pytest.mark.parametrize("target", ["q_proj", "up_proj"])
def test_backward_is_refused_with_other_adapters_than_its_forwards(mesh, device, target):
    model = seqshard.parallelize(with_lora(tiny(), target_modules=[target]).to(device), mesh, **TILED)
    model.get_input_embeddings().requires_grad_()
    with model.disable_adapter():
        loss = model(**to_device(BATCH, device)).loss
    with pytest.raises(RuntimeError, match="adapters switched"):
        loss.backward()


def _step_watched_on_one_rank(mesh, model, batches):
    widths = set()
    if mesh.sp_rank == 0:
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, __, output: widths.add(output.shape[2]))
    step = step_in_groups(mesh, model, batches, **TILED)
    assert widths == ({48} if mesh.sp_rank == 0 else set())
    return step


@pytest.mark.slow
def test_a_hook_that_watches_on_one_rank_sees_all_heads(ranks):
    assert_matches_reference(ranks(sp=2), model_of(), DOCUMENTS, step=_step_watched_on_one_rank)


@pytest.mark.parametrize("options", [{}, {"keep_attention": True}], ids=str)
def test_all_groups_share_the_mask_of_loras_dropout(mesh, device, options):
    def step(**options):
        model = with_lora(tiny(), target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], lora_dropout=0.4)
        return own_step(with_memory_options(model, mesh, **options), device)

    assert_same_step(step(**TILED, **options), step())


def test_backward_sees_the_masks_of_attentions_dropout(mesh, device):
    """The loss along the gradient changes as the gradient says, with the masks held by their seed."""
    model = seqshard.parallelize(tiny(attention_dropout=0.4).double(), mesh, **TILED)
    _, gradients = own_step(model, device)
    name = "model.layers.0.self_attn.k_proj.weight"

    def loss_at(distance):
        moved = copy.deepcopy(model)
        moved.get_parameter(name).data += distance * gradients[name].to(device)
        return own_step(moved, device)[0]

    assert (loss_at(0.01) - loss_at(-0.01)) / 0.02 == pytest.approx(gradients[name].square().sum().item(), rel=0.01)


@pytest.mark.parametrize("autocast", [False, True])
def test_groups_round_no_worse_than_the_stock_module(mesh, device, autocast):
    def gradients(dtype, autocast=False, **options):
        model = seqshard.parallelize(tiny("qwen3", **TWELVE_HEADS).bfloat16().to(dtype), mesh, **options)
        return own_step(model, device, autocast)[1]

    dtype = torch.float32 if autocast else torch.bfloat16
    exact, stock, ours = gradients(torch.float32), gradients(dtype, autocast), gradients(dtype, autocast, **TILED)
    for name in (name for name in exact if "_proj" in name or "embed" in name):
        assert relative_error(ours[name], exact[name]) <= 1.5 * relative_error(stock[name], exact[name]), name


def test_holes_and_shared_prefixes_are_grouped_too(mesh, device):
    ids = torch.stack([document.ids for document in make_documents([20, 20, 20])])
    ids[1, :12] = ids[0, :12]
    for mask in (torch.ones_like(ids), torch.ones_like(ids).index_fill_(1, torch.tensor([4, 15]), 0)):
        batch, steps = to_device({"input_ids": ids, "attention_mask": mask, "labels": ids}, device), []
        for options in ({}, TILED):
            model = seqshard.parallelize(tiny("mistral").to(device), mesh, **options)
            with grouped_heads() as seen:
                (loss := model(**batch).loss).backward()
            steps.append((loss.item(), {name: weight.grad.cpu() for name, weight in model.named_parameters()}))
        assert seen
        assert_same_step(*steps)


def test_a_shard_of_one_tile_is_not_grouped(mesh, device):
    with patch.object(tiled_attention, "_Call", side_effect=AssertionError):
        own_step(seqshard.parallelize(tiny(), mesh, tile_tokens=BATCH["input_ids"].numel()), device)


@pytest.mark.slow
def test_groups_follow_a_device_map(mesh, devices):
    model = with_memory_options(spread(model_of("qwen3"), devices), mesh, **TILED)
    with grouped_heads() as seen:
        assert_same_step(step_of(model, DOCUMENTS), reference_step(model_of("qwen3"), DOCUMENTS))
    assert seen


@pytest.mark.slow
def test_a_compiled_module_serves_shards_of_one_tile_and_of_several(ranks):
    batches = [make_documents(lengths) for lengths in ([9, 7], [43], [5, 8], [30, 31])]
    steps = ranks().run(compiled_steps, model_of(), batches, "eager", tile_tokens=20)[0]
    for step, documents in zip(steps, batches, strict=True):
        assert_same_step(step, reference_step(model_of(), documents))
    assert steps[1][2] == steps[-1][2]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, exhaustive(torch.float32)], ids=str)
def test_a_gpus_kernels_give_the_same_gradients(cuda_ranks, dtype):
    model, batches = tiny("qwen3", **TWELVE_HEADS).to(dtype), [collate(make_documents([30, 13]))[0]]
    plain = cuda_ranks(sp=2).run(step_with_options, model, batches)[0][1]
    grouped = cuda_ranks(sp=2).run(step_in_groups, model, batches, **ALL_MEMORY_OPTIONS)[0][1]
    for name, expected in plain.items():
        assert relative_error(grouped[name], expected) < 20 * torch.finfo(dtype).eps, name


def _bytes_and_queries(mesh, length, **options):
    model = tiny(num_attention_heads=8, num_key_value_heads=2, num_hidden_layers=1).to(mesh.device)
    with_memory_options(model, mesh, **options)
    batch, before = to_device(collate(make_documents([length]))[0], mesh.device), mesh.traffic.bytes
    with patch.object(exchange, "attend", wraps=exchange.attend) as calls:
        model(**batch).loss.backward()
    return mesh.traffic.bytes - before, sum(call.args[0].shape[:2].numel() for call in calls.call_args_list)


@pytest.mark.slow
def test_groups_send_their_inputs_once_more_and_attend_no_more(ranks):
    run = partial(ranks(sp=2).run, _bytes_and_queries, 40, exchange="all_to_all")
    (plain, queries), (grouped, grouped_queries) = run()[0], run(**TILED)[0]
    assert grouped_queries == queries
    # Half of a shard's 20 tokens × 12 heads leave it, with 8 values of 4 bytes each.
    assert grouped - plain == 20 * 12 // 2 * 8 * 4


@pytest.mark.slow
def test_queries_that_would_stay_do_so_in_groups_too(ranks):
    plain, grouped = (ranks(sp=2).run(_bytes_and_queries, 120, **options) for options in ({}, TILED))
    # Keys and values travel in four passes, and not in three.
    assert 3 * sum(sent for sent, _ in grouped) == 4 * sum(sent for sent, _ in plain) > 0
