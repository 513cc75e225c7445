"""Zeros in the middle of `attention_mask` give the stock model's loss and gradients."""

import copy
import random
from functools import partial

import pytest
import torch

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import CORE_TYPES, tiny
from tests.support.reference import balance_coefficient, relative_error, stock_step
from tests.support.samples import Image, sample
from tests.support.steps import (
    assert_close,
    assert_same_step,
    both_exchanges,
    checkpointed,
    ranks_of_tokens,
    refusal_of_forward,
    sharded_step,
)

# The window is 5, so each hole is shorter than it. One lies on the edge of contiguous shards at sp=2.
MASK = torch.tensor([[1] * 4 + [0] * 3 + [1] * 8 + [0] * 2 + [1] * 3, [1] + [0] + [1] * 10 + [0] * 8])
TYPES = [name for name in CORE_TYPES if name not in ("deepseek_v4", "gemma3")]


def with_holes(mask=MASK, learns_holes=False, seed=0):
    """The token after a hole is a target, which the stock model predicts from the hole's last token."""
    ids = torch.stack([one.ids for one in make_documents([mask.shape[1]] * len(mask), seed=seed)])
    before_the_end = mask.flip(1).cumsum(1).flip(1) > 0
    labels = ids.masked_fill(~before_the_end if learns_holes else mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def assert_matches_stock(ranks, model, batch, **options):
    assert_same_step(ranks.run(sharded_step, model, [batch], **options)[0], stock_step(model, batch))


@pytest.mark.parametrize("learns_holes", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "opt", "gemma2", "gpt_oss", "qwen3_5_moe_text"])
@pytest.mark.slow
def test_holes_keep_their_place_in_positions_windows_and_states(ranks, model_type, learns_holes):
    assert_matches_stock(ranks(sp=2), tiny(model_type), with_holes(learns_holes=learns_holes))


@both_exchanges
def test_a_hole_may_lie_on_each_edge_of_a_shard(ranks, exchange):
    mask = torch.ones(1, 24, dtype=torch.long)
    for edge in ranks_of_tokens([24], 2, exchange).diff().nonzero()[:, 0]:
        mask[0, edge : edge + 2] = 0
    assert_matches_stock(ranks(sp=2), tiny("gemma2"), with_holes(mask, learns_holes=True), exchange=exchange)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(
        TYPES,
        "cohere2",
        "deepseek_v3",
        "gpt_bigcode",
        "ministral3",
        "mixtral",
        "qwen2_vl",
        "qwen3_next",
        "qwen3_vl_moe",
    ),
)
def test_every_family_takes_holes(ranks, model_type):
    model = tiny(model_type)
    # In transformers 5.17, some image-text models read this only from the arguments.
    flag = {"output_router_logits": True} if balance_coefficient(model) else {}
    assert_matches_stock(ranks(sp=3), model, with_holes() | flag)


@pytest.mark.parametrize("model_type", ["llama", "opt"])
def test_position_ids_may_pass_over_the_holes(ranks, model_type):
    positions = (MASK.cumsum(1) - 1).masked_fill(MASK == 0, 1)
    assert_matches_stock(ranks(sp=2), tiny(model_type), with_holes() | {"position_ids": positions})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_holes_match_the_stock_model_even_if_they_fill_a_window_or_a_shard(ranks, seed):
    rng = random.Random(seed)
    mask = [1 - index % 2 for index in range(5) for _ in range(rng.choice([1, 2, 7, 15]))]
    model = tiny(rng.choice(["mistral", "qwen3_next"]))
    model.set_attn_implementation("sdpa")  # where a query sees no key, eager attention sees the future
    batch = with_holes(torch.tensor([mask]), learns_holes=seed % 2, seed=seed)
    options = {"prepare": partial(checkpointed, reentrant=False), "exchange": "all_to_all" if seed < 3 else "auto"}
    assert_matches_stock(ranks(sp=4), model, batch, **options)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "glm4v", "qwen3_5"])
def test_holes_beside_an_image_take_no_position(ranks, model_type):
    documents = [sample(model_type, "abcd", Image(2, 3), "efghij"), sample(model_type, "only some text", seed=1)]
    batch = collate(documents, "right_padded")[0]
    batch["attention_mask"][:, 1:3] = batch["attention_mask"][0, -6:-4] = 0
    batch["labels"][batch["attention_mask"] == 0] = -100
    assert_matches_stock(ranks(sp=2), tiny(model_type), batch)


def logits_of(mesh, model, batch):
    return seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(batch, mesh.device)).logits.detach().cpu()


def test_the_logits_at_a_hole_are_the_stock_ones(ranks):
    model, batch = tiny("mistral"), with_holes(MASK[:1])
    del batch["labels"]
    assert_close(ranks(sp=2).run(logits_of, model, batch)[1], model(**batch).logits)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_holes_stay_hidden_from_a_gpus_fused_kernels_in_half_precision(cuda_ranks, dtype):
    model, batch = tiny("ministral"), with_holes()
    half = copy.deepcopy(model).to(dtype)
    steps = cuda_ranks(sp=2).run(sharded_step, half, [batch])[0], stock_step(half, batch), stock_step(model, batch)
    ours, stock, exact = (torch.cat([one.flatten().float() for one in step[1].values()]) for step in steps)
    assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)


def test_a_mixer_that_cannot_mask_a_token_refuses_holes_on_all_ranks(ranks):
    for error in ranks(sp=2).run(refusal_of_forward, tiny("deepseek_v4"), with_holes()):
        assert "BatchError: attention_mask has a 0 within a document, at row 0, position 4" in error


def test_a_hole_within_an_image_or_at_no_learned_position_is_refused(ranks):
    batch = collate([sample("qwen2_vl", "ab", Image(2, 3), "cd")], "right_padded")[0]
    batch["attention_mask"][0, 5] = 0
    assert "hides some of an image's" in ranks().run(refusal_of_forward, tiny("qwen2_vl"), batch)[0]
    batch = with_holes() | {"position_ids": MASK.cumsum(1) * MASK - 1}
    assert "position_ids is negative" in ranks().run(refusal_of_forward, tiny("gpt2"), batch)[0]
