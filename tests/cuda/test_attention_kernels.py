"""Attention's GPU routes, on the simulated device's kernels."""

import copy
import logging
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

import seqshard
from seqshard import notices
from seqshard.mixers.attention import block_plan, flash_attn, fused_sdpa, kernels, tree_plan
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.layout import Spans
from tests.mixers.test_attention import GPU_KERNELS, GPU_LAYERS, TREE_LAYERS, compare_gpu_kernels
from tests.mixers.test_block_attention import compare_gpu_kernels_on_blocks
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import tiny
from tests.support.reference import relative_error
from tests.support.simulated_cuda import counted
from tests.support.steps import assert_matches_reference, assert_within_bf16_limit, raised_by
from tests.support.tree_shapes import comb, groups, spans_of
from tests.support.trees import assert_shared_step_matches_reference, forest

pytestmark = pytest.mark.slow
CUDNN, FLASH = "_scaled_dot_product_cudnn_attention", "_flash_attention_forward"
EFFICIENT = "_efficient_attention_forward"
THREE_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 48}


def compare_kernels(mesh, layer, past_keys):
    return compare_gpu_kernels(mesh.device, layer, past_keys)


@pytest.mark.parametrize("past_keys", [0, 128, 131])
@pytest.mark.parametrize("layer", GPU_LAYERS)
@pytest.mark.exhaustive
def test_each_kernel_is_as_accurate_as_dense_attention(cuda_ranks, layer, past_keys):
    (able,) = cuda_ranks().run(compare_kernels, layer, past_keys)
    assert len(able) > 1 or layer == "soft cap"


def attention_launches(mesh, lengths, past_keys, dim, dtype):
    states = [
        torch.zeros(sum(lengths) + more, 1, dim, device=mesh.device, dtype=dtype) for more in (0, past_keys, past_keys)
    ]
    spans = Spans.of(lengths, mesh.device, past_keys)
    with patch.object(kernels, "CUDNN_WORK", 256**2 * dim), counted() as counts:
        kernels.attend(*states, spans, Scoring(1.0))
    assert not counts.syncs
    return {name: count for name, count in counts.launches.items() if "attention" in name}


@pytest.mark.parametrize(
    ("lengths", "past_keys", "dim", "dtype", "expected"),
    [
        ([300] + [9] * 100, 0, 8, torch.bfloat16, {CUDNN: 1, FLASH: 1}),
        ([200, 9], 256, 8, torch.bfloat16, {CUDNN: 2, FLASH: 1}),
        ([200, 9], 256, 160, torch.bfloat16, {FLASH: 1}),
        ([200] + [9] * 100, 77, 8, torch.float32, {EFFICIENT: 3}),
        ([200], 77, 512, torch.bfloat16, {EFFICIENT: 2}),
    ],
)
def test_every_document_and_piece_gets_a_fused_kernel(cuda_ranks, lengths, past_keys, dim, dtype, expected):
    assert cuda_ranks().run(attention_launches, lengths, past_keys, dim, dtype) == [expected]


def check_dropout(mesh, kernel, dtype, blocks):
    """The output is linear in the values, so if backward drops what forward did, these two are equal."""
    query, key, value = (torch.randn(size, 2, 8).to(mesh.device, dtype) for size in (40, 70, 70))
    scoring, spans = (
        Scoring(0.3, dropout=0.4, kernel=kernel, blocks=blocks),
        Spans.of([30, 6, 4], mesh.device, 30, None, (range(20, 58),)),
    )
    output = kernels.attend(query, key, value.requires_grad_(), spans, scoring)
    (gradient,) = torch.autograd.grad(output, value, output.detach())
    assert (gradient.float() * value).sum().item() == pytest.approx(output.float().square().sum().item(), rel=2e-3)
    assert relative_error(output, kernels.attend(query, key, value, spans, Scoring(0.3, blocks=blocks))) > 0.3


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("flash", torch.float16), pytest.param("efficient", torch.float32, marks=pytest.mark.recent)]
)
@pytest.mark.parametrize("blocks", [None, "in window"])
def test_dropout_keeps_its_mask_for_backward(cuda_ranks, kernel, dtype, blocks):
    cuda_ranks().run(check_dropout, kernel, dtype, blocks)


class VarlenFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, named):
        left, right = named["window_size"] if named["window_size"][1] == 0 else (None, None)
        ctx.named = {"scale": named["softmax_scale"], "window_size_left": left, "window_size_right": right}
        ctx.lengths = [named[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
        ctx.lengths += [0.0, named["causal"]]
        output, lse, *ctx.seeds, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.lengths, False, **ctx.named
        )
        ctx.save_for_backward(query, key, value, output, lse)
        return output

    @staticmethod
    def backward(ctx, upstream):
        arguments = (upstream, *ctx.saved_tensors, *ctx.lengths, *ctx.seeds)
        return *torch.ops.aten._flash_attention_backward(*arguments, **ctx.named), None


def with_packages():
    return patch.multiple(
        flash_attn,
        installed_generations=lambda: dict.fromkeys([2, 3, 4], frozenset()),
        _varlen_function=lambda _: lambda *states, **named: VarlenFunction.apply(*states, named),
    )


def compare_with_packages(mesh, layer, past_keys=131, on_tree=False):
    with with_packages():
        return compare_gpu_kernels(mesh.device, layer, past_keys, on_tree)


@pytest.mark.parametrize("layer", ["encoder", "window", "odd heads"])
def test_flash_attns_packages_are_given_the_documents_the_mask_and_one_head_size(cuda_ranks, layer):
    assert {"flash_attn_2", "flash_attn_3", "flash_attn_4"} < set(*cuda_ranks().run(compare_with_packages, layer))


def compare_on_a_tree(mesh, layer, past_keys):
    """The stand-in for the packages has neither soft caps nor sinks, and on a tree it is given no sinks."""
    if layer == "soft cap":
        return compare_gpu_kernels(mesh.device, layer, past_keys, on_tree=True)
    with patch.object(kernels, "MOST_DOCUMENTS", 5), patch.object(tree_plan, "GATHERED_KEYS", 1):
        return compare_with_packages(mesh, layer, past_keys, on_tree=True)


@pytest.mark.parametrize("past_keys", [128, 0, 295])
@pytest.mark.parametrize("layer", exhaustive_except(TREE_LAYERS, "plain", "sinks and window", "odd heads"))
@pytest.mark.exhaustive
def test_each_kernel_is_as_accurate_on_a_tree(cuda_ranks, layer, past_keys):
    (able,) = cuda_ranks().run(compare_on_a_tree, layer, past_keys)
    assert len(able) > 1 or layer == "soft cap"
    assert able == GPU_KERNELS or layer != "plain"


def tree_launches(mesh, tree, dtype, options):
    states = [torch.zeros(sum(tree[0]), 1, 8, device=mesh.device, dtype=dtype, requires_grad=True) for _ in range(3)]
    spans = spans_of(*tree, mesh.device)
    with counted() as counts:
        output = kernels.attend(*states, spans, Scoring(1.0, **options))
        output.backward(output)
    assert not counts.syncs
    return {name: counts.launches[name] for name in (CUDNN, FLASH, EFFICIENT) if counts.launches[name]}


@pytest.mark.parametrize(
    ("tree", "dtype", "options", "expected"),
    [
        (groups(64), torch.bfloat16, {}, {FLASH: 4}),
        (groups(64), torch.float32, {}, {EFFICIENT: 4}),
        (groups(64), torch.bfloat16, {"window": 16}, {FLASH: 1}),
        (comb(100, 0.5), torch.bfloat16, {}, {FLASH: 8}),
        (([256, 128], [-1, 127]), torch.bfloat16, {"kernel": "cudnn"}, {CUDNN: 4}),
    ],
)
def test_a_tree_takes_a_few_fused_calls_however_many_branches_it_has(cuda_ranks, tree, dtype, options, expected):
    assert cuda_ranks().run(tree_launches, tree, dtype, options) == [expected]


def test_a_step_on_a_tree_is_exact_in_fp32(cuda_ranks):
    assert_shared_step_matches_reference(cuda_ranks(sp=2), tiny("gpt_oss", **THREE_HEADS), forest())


def compare_on_blocks(mesh, layer, *case):
    with nullcontext() if layer == "soft cap" else with_packages(), patch.object(kernels, "MOST_DOCUMENTS", 3):
        return compare_gpu_kernels_on_blocks(mesh.device, layer, *case)


@pytest.mark.parametrize("case", [("in window", False), ("whole", False), ("whole", True)], ids=str)
@pytest.mark.parametrize("layer", exhaustive_except(TREE_LAYERS, "plain", "window", "sinks and window"))
@pytest.mark.exhaustive
def test_each_kernel_is_as_accurate_on_blocks(cuda_ranks, layer, case):
    (able,) = cuda_ranks().run(compare_on_blocks, layer, *case)
    assert len(able) > 1 or layer == "soft cap"
    assert able == GPU_KERNELS or layer != "plain"


def block_launches(mesh, dim, options):
    """Of 100 frames."""
    states = [torch.zeros(800, 1, dim, device=mesh.device, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    spans = Spans.of([800], mesh.device, blocks=tuple(range(start, start + 6) for start in range(0, 800, 8)))
    with counted() as counts:
        output = kernels.attend(*states, spans, Scoring(1.0, **options))
        output.backward(output)
    assert not counts.syncs
    return {name: counts.launches[name] for name in (CUDNN, FLASH, EFFICIENT) if counts.launches[name]}


@pytest.mark.parametrize(
    ("dim", "options", "expected"),
    [
        (8, {}, {FLASH: 1}),
        (8, {"blocks": "whole", "window": 6}, {FLASH: 2}),
        (8, {"blocks": "in window", "window": 4}, {FLASH: 2}),
        (8, {"blocks": "whole", "window": 4}, {FLASH: 3}),
        (512, {"blocks": "whole"}, {EFFICIENT: 2}),
    ],
)
def test_a_hundred_blocks_take_only_one_or_two_more_fused_calls(cuda_ranks, dim, options, expected):
    assert cuda_ranks().run(block_launches, dim, options) == [expected]


def launches_of_a_long_video(mesh):
    with patch.object(block_plan, "GATHERED_QUERIES", 125):
        compare_gpu_kernels_on_blocks(mesh.device, "window", "whole", False)
        return block_launches(mesh, 8, {"blocks": "in window"})


def test_a_long_videos_blocks_are_gathered_a_few_at_a_time(cuda_ranks):
    assert cuda_ranks().run(launches_of_a_long_video) == [{FLASH: 1 + 4}]


def compare_past_the_limits(mesh, layer):
    """flash makes three calls. efficient makes six, as it cuts the earlier keys too, and halves four by heads."""
    with (
        patch.object(fused_sdpa, "EFFICIENT_ELEMENTS", 3 * 130 * 64),
        patch.multiple(kernels, EFFICIENT_KEYS=130, MOST_DOCUMENTS=2),
        counted() as counts,
    ):
        compare_with_packages(mesh, layer)
    return counts.launches[EFFICIENT], counts.launches[FLASH]


@pytest.mark.parametrize(("layer", "expected"), [("plain", (10, 15)), ("fp32", (10, 0))])
def test_what_is_too_large_for_one_call_is_split(cuda_ranks, layer, expected):
    assert cuda_ranks().run(compare_past_the_limits, layer) == [expected]


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_share_that_starts_inside_a_document_is_exact_in_fp32(cuda_ranks, model_type):
    assert_matches_reference(cuda_ranks(sp=2), tiny(model_type, **THREE_HEADS), make_documents([5, 40, 1, 3]))


def test_a_step_in_bf16_is_within_the_limit(cuda_ranks):
    batches = [make_documents([5, 40, 1, 3], seed=seed) for seed in range(16)]
    assert_within_bf16_limit(cuda_ranks(sp=2), tiny("llama", **THREE_HEADS), batches)


def steps_with_kernel(mesh, model, batch, kernel):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend="torch", attention_kernel=kernel)
    model = copy.deepcopy(model)
    notices.say_once.cache_clear()
    with patch.object(notices.logger, "handle") as handle, counted() as counts:
        for _ in range(2):
            model(**to_device(batch, mesh.device)).loss.backward()
    said = [call.args[0].getMessage() for call in handle.call_args_list if call.args[0].levelno >= logging.WARNING]
    return {name for name in (CUDNN, FLASH, EFFICIENT) if counts.launches[name]}, said


@pytest.mark.parametrize(
    ("kernel", "expected", "notice"),
    [
        ("auto", {FLASH}, "runs on cudnn for long documents, and on flash for the others"),
        ("cudnn", {CUDNN}, "runs on cudnn, and"),
        ("efficient", {EFFICIENT}, "runs on efficient."),
    ],
)
def test_attention_kernel_chooses_and_the_first_rank_says_so_once(cuda_ranks, kernel, expected, notice):
    batch = collate(make_documents([512]))[0]
    (first, (said,)), second = cuda_ranks(sp=2).run(steps_with_kernel, tiny("llama").bfloat16(), batch, kernel)
    assert (first, second) == (expected, (expected, []))
    assert notice in said


def refusal_of_kernel(mesh, model, batch, kernel):
    return raised_by(steps_with_kernel, mesh, model, batch, kernel)


def test_a_kernel_that_lacks_a_layers_window_is_refused_on_all_ranks_even_for_a_shorter_batch(cuda_ranks):
    model, batch = tiny("mistral", sliding_window=64).bfloat16(), collate(make_documents([1]))[0]
    first, second = cuda_ranks(sp=2).run(refusal_of_kernel, model, batch, "cudnn")
    assert first == second
    assert first.startswith("UnsupportedModelError: attention_kernel is cudnn, which has no sliding window.")


@pytest.mark.parametrize(
    ("model_type", "kernel", "message"),
    [
        ("llama", "flash_attention_2", "There is no attention kernel 'flash_attention_2'. Choose one of auto,"),
        ("deepseek_v4", "flash", "has a kernel of its own. Leave attention_kernel out."),
    ],
)
def test_a_kernel_that_would_be_ignored_is_refused(cuda_ranks, model_type, kernel, message):
    assert message in cuda_ranks().run(refusal_of_kernel, tiny(model_type), {}, kernel)[0]
