"""Attention kernels, against attention written out with a dense mask."""

import random
from dataclasses import replace

import pytest
import torch

from seqshard.mixers.attention import blockwise, kernels
from seqshard.mixers.attention.kernels import Workload, obstacle
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.layout import Spans
from tests.support.memory_options import LargestTensor
from tests.support.reference import relative_error
from tests.support.steps import assert_close
from tests.support.tree_shapes import on_each_path, spans_of


def dense_attention(query, key, value, lengths, scoring):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    seen = (
        (document[:, None] == document)
        & ((distance >= 0) | (not scoring.causal))
        & (distance < (scoring.window or len(query)))
    )
    scores = scores.masked_fill(~seen.to(query.device), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.to(scores.dtype)[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(query)], value)


def draw_case(seed, device):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 2, 7, 16, 23]) for _ in range(rng.randint(1, 4))]
    states, scoring, leaves, upstream = draw_states(sum(lengths), rng, seed, device)
    return states, lengths, scoring, leaves, upstream


def draw_states(tokens, rng, seed, device):
    kv_heads, generator = rng.randint(1, 3), torch.Generator().manual_seed(seed)
    heads, dim, value_dim = kv_heads * rng.randint(1, 3), rng.choice([6, 8]), rng.choice([4, 8, 12])
    shapes = [(heads, dim), (kv_heads, dim), (kv_heads, value_dim), (heads, value_dim)]
    *states, upstream = (torch.randn(tokens, *shape, generator=generator).to(device) for shape in shapes)
    sinks = torch.randn(heads, generator=generator).to(device) if rng.random() < 0.4 else None
    scoring = Scoring(0.7, rng.choice([None, None, 1, 3, 9, 23]), rng.choice([None, None, 1.5]), sinks)
    leaves = [leaf.requires_grad_() for leaf in (*states, sinks) if leaf is not None]
    return states, scoring, leaves, upstream


def test_attention_equals_dense_attention(device, monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 5)
    monkeypatch.setattr(blockwise, "ACCELERATOR_BLOCK", 5)
    for seed in range(80):
        states, lengths, scoring, leaves, upstream = draw_case(seed, device)
        actual = kernels.attend(*states, Spans.of(lengths, device), scoring)
        expected = dense_attention(*states, lengths, scoring)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, leaves, upstream), torch.autograd.grad(expected, leaves, upstream))


@pytest.mark.parametrize("kernel", ["auto", "blockwise"])
def test_an_encoders_queries_see_all_of_their_document(device, monkeypatch, kernel):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 5)
    monkeypatch.setattr(blockwise, "ACCELERATOR_BLOCK", 5)
    for seed in range(20):
        states, lengths, scoring, leaves, upstream = draw_case(seed, device)
        scoring = replace(scoring, window=None, causal=False, kernel=kernel)
        outputs = (
            kernels.attend(*states, Spans.of(lengths, device), scoring),
            dense_attention(*states, lengths, scoring),
        )
        assert_close(*((output, *torch.autograd.grad(output, leaves, upstream)) for output in outputs))


def test_queries_may_begin_inside_a_document(device, monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 5)
    monkeypatch.setattr(blockwise, "ACCELERATOR_BLOCK", 5)
    for seed in range(80):
        (query, key, value), lengths, scoring, leaves, upstream = draw_case(seed, device)
        past_keys = random.Random(seed).randrange(lengths[0])
        spans = Spans.of([lengths[0] - past_keys, *lengths[1:]], device, past_keys)
        results = [
            (output, *torch.autograd.grad(output, leaves, upstream[past_keys:]))
            for output in (
                kernels.attend(query[past_keys:], key, value, spans, scoring),
                dense_attention(query, key, value, lengths, scoring)[past_keys:],
            )
        ]
        assert_close(*results)


def test_dropout_keeps_its_mask_for_backward_and_the_mean_weight(monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 3)
    scoring, spans = Scoring(0.5, softcap=2.0, dropout=0.4), Spans.of([7, 3], torch.device("cpu"))

    def seeded(*states):
        torch.manual_seed(0)
        return kernels.attend(*states, spans, scoring)

    states = [torch.randn(10, heads, 2, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(seeded, states, fast_mode=True)

    # The first token of a document attends to itself alone: its weight is dropped, or scaled up.
    ones = torch.ones(4000, 1, 8)
    first = kernels.attend(ones, ones, ones, Spans.of([1] * 4000, ones.device), scoring)[:, 0, 0]
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.6])
    assert first.mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "options", [{}, {"window": 700}, {"softcap": 5.0}, {"dropout": 0.1}, {"sinks": torch.zeros(2)}], ids=str
)
def test_no_length_by_length_tensor_is_built(options):
    query, key, value = (torch.randn(1500, *shape, requires_grad=True) for shape in [(2, 8), (1, 8), (1, 4)])
    with LargestTensor() as largest:
        output = kernels.attend(query, key, value, Spans.of([1500], query.device), Scoring(1.0, **options))
        output.sum().backward()
    assert 1500 <= largest.elements < 1500**2 / 8


GPU_KERNELS = ["cudnn", "flash", "efficient", "blockwise", "flash_attn_2", "flash_attn_3", "flash_attn_4"]
GPU_LAYERS = {
    "plain": {},
    "encoder": {"causal": False},
    "window of one": {"window": 1},
    "window": {"window": 50},
    "soft cap": {"softcap": 2.0},
    "sinks": {"sinks": True},
    "sinks and window": {"sinks": True, "window": 50},
    "narrow values": {"dims": (192, 128)},
    "odd heads": {"dims": (20, 36)},
    "wide heads": {"dims": (512, 512)},
    "fp32": {"dtype": torch.float32},
}
TREE_LAYERS = [layer for layer in GPU_LAYERS if layer != "encoder"]


def compare_gpu_kernels(device, layer, past_keys, on_tree=False):
    """Each kernel that serves the layer is as accurate as dense attention in the same dtype. Gives their names."""
    lengths = [256, 1, 1, 130, 1, 27]
    if on_tree:  # 128 keys that cuDNN can take unmasked, forks within forks, and a second tree
        lengths, parents = [290, 1, 9, 130, 1, 27, 5, 3], [-1, 270, 255, 127, 310, -1, 440, 435]
    past_keys *= GPU_LAYERS[layer].get("causal", True)
    spans = Spans.of([lengths[0] - past_keys, *lengths[1:]], device, past_keys)
    if on_tree:
        spans = spans_of(lengths, parents, device).part(sum(lengths) - past_keys, (range(sum(lengths)),))

    def dense(query, key, value, scoring):
        if on_tree:
            return on_each_path(dense_attention, query, key, value, (lengths, parents), scoring)[past_keys:]
        return dense_attention(query, key, value, lengths, scoring)[past_keys:]

    def ours(query, key, value, scoring):
        return kernels.attend(query[past_keys:], key, value, spans, scoring)

    return compare_with_dense(device, layer, sum(lengths), ours, dense)


def compare_with_dense(device, layer, tokens, ours, dense):
    """Both take the queries, keys, values and scoring, and give the output of all tokens, or of the last ones."""
    options = dict(GPU_LAYERS[layer])
    (dim, value_dim), dtype = options.pop("dims", (64, 64)), options.pop("dtype", torch.bfloat16)
    torch.manual_seed(0)
    shapes = [(4, dim), (2, dim), (2, value_dim), (4, value_dim)]
    # The queries have the layout that a partial rotation leaves.
    query, key, value, upstream = (torch.randn(tokens, *shape).to(device, dtype) for shape in shapes)
    leaves = [query.transpose(0, 1).contiguous().transpose(0, 1), key, value]
    if options.get("sinks"):
        options["sinks"] = (2 + torch.randn(4)).to(device)
        leaves.append(options["sinks"])
    query, key, value, *_ = (leaf.requires_grad_() for leaf in leaves)
    scoring = Scoring(dim**-0.5, **options)

    def results(output, leaves=leaves):
        return [output, *torch.autograd.grad(output, leaves, upstream[-len(output) :].to(output.dtype))]

    wide = [states.double() for states in (query, key, value)]
    exact = results(dense(*wide, scoring), [*wide, *leaves[3:]])
    rounded = results(dense(query, key, value, scoring))
    able = [name for name in GPU_KERNELS if not obstacle(name, Workload.of(query, value), scoring)]
    for name in able:
        actual = results(ours(query, key, value, replace(scoring, kernel=name)))
        # With a window of one, the gradients of the queries and keys are 0 but for rounding.
        compared = [0, 3] if scoring.window == 1 else range(len(exact))
        for part in compared:
            limit = 5e-6 if dtype == torch.float32 else 1.5 * relative_error(rounded[part], exact[part])
            assert relative_error(actual[part], exact[part]) <= limit, (name, part)
    return able


@pytest.mark.gpu
@pytest.mark.parametrize("past_keys", [0, 128, 131])
@pytest.mark.parametrize("layer", GPU_LAYERS)
def test_each_gpu_kernel_is_as_accurate_as_dense_attention(device, layer, past_keys):
    assert compare_gpu_kernels(device, layer, past_keys)


@pytest.mark.gpu
@pytest.mark.parametrize("past_keys", [0, 128, 295])
@pytest.mark.parametrize("layer", TREE_LAYERS)
def test_each_gpu_kernel_is_as_accurate_on_a_tree(device, layer, past_keys):
    assert compare_gpu_kernels(device, layer, past_keys, on_tree=True)
