"""Attention kernels, against attention written out with a dense mask."""

import random
from dataclasses import replace

import pytest
import torch

from seqshard.parallel import attention, blockwise, flash_attn
from seqshard.parallel.layout import Spans
from seqshard.parallel.scoring import Scoring
from tests.support.levers import LargestTensor
from tests.support.reference import relative_error
from tests.support.steps import assert_close


def dense_attention(query, key, value, lengths, scoring):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    seen = (document[:, None] == document) & (distance >= 0) & (distance < (scoring.window or len(query)))
    scores = scores.masked_fill(~seen.to(query.device), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.to(scores.dtype)[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(query)], value)


def draw_case(seed, device):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = [rng.choice([1, 2, 7, 16, 23]) for _ in range(rng.randint(1, 4))]
    key_heads = rng.randint(1, 3)
    heads, dim, value_dim = key_heads * rng.randint(1, 3), rng.choice([6, 8]), rng.choice([4, 8, 12])
    shapes = [(heads, dim), (key_heads, dim), (key_heads, value_dim), (heads, value_dim)]
    *states, upstream = (torch.randn(sum(lengths), *shape, generator=generator).to(device) for shape in shapes)
    sinks = torch.randn(heads, generator=generator).to(device) if rng.random() < 0.4 else None
    scoring = Scoring(0.7, rng.choice([None, None, 1, 3, 9, 23]), rng.choice([None, None, 1.5]), sinks)
    leaves = [leaf.requires_grad_() for leaf in (*states, sinks) if leaf is not None]
    return states, lengths, scoring, leaves, upstream


def test_attention_equals_dense_attention(device, monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 5)
    monkeypatch.setattr(blockwise, "ACCELERATOR_BLOCK", 5)
    for seed in range(80):
        states, lengths, scoring, leaves, upstream = draw_case(seed, device)
        actual = attention.attend(*states, Spans.of(lengths, device), scoring)
        expected = dense_attention(*states, lengths, scoring)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, leaves, upstream), torch.autograd.grad(expected, leaves, upstream))


def test_queries_may_begin_inside_a_document(device, monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 5)
    monkeypatch.setattr(blockwise, "ACCELERATOR_BLOCK", 5)
    for seed in range(80):
        (query, key, value), lengths, scoring, leaves, upstream = draw_case(seed, device)
        lead = random.Random(seed).randrange(lengths[0])
        spans = Spans.of([lengths[0] - lead, *lengths[1:]], device, lead)
        results = [
            (output, *torch.autograd.grad(output, leaves, upstream[lead:]))
            for output in (
                attention.attend(query[lead:], key, value, spans, scoring),
                dense_attention(query, key, value, lengths, scoring)[lead:],
            )
        ]
        assert_close(*results)


def test_dropout_keeps_its_mask_for_backward_and_the_mean_weight(monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 3)
    scoring, spans = Scoring(0.5, softcap=2.0, dropout=0.4), Spans.of([7, 3], torch.device("cpu"))

    def seeded(*states):
        torch.manual_seed(0)
        return attention.attend(*states, spans, scoring)

    states = [torch.randn(10, heads, 2, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(seeded, states, fast_mode=True)

    # The first token of a document attends to itself alone: its weight is dropped, or scaled up.
    ones = torch.ones(4000, 1, 8)
    first = attention.attend(ones, ones, ones, Spans.of([1] * 4000, ones.device), scoring)[:, 0, 0]
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.6])
    assert first.mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "options", [{}, {"window": 700}, {"softcap": 5.0}, {"dropout": 0.1}, {"sinks": torch.zeros(2)}], ids=str
)
def test_no_length_by_length_tensor_is_built(options):
    query, key, value = (torch.randn(1500, *shape, requires_grad=True) for shape in [(2, 8), (1, 8), (1, 4)])
    with LargestTensor() as largest:
        output = attention.attend(query, key, value, Spans.of([1500], query.device), Scoring(1.0, **options))
        output.sum().backward()
    assert 1500 <= largest.elements < 1500**2 / 8


@pytest.mark.parametrize("window", [None, 4])
def test_the_call_to_torchs_varlen_kernel_has_the_right_shapes(window):
    query, key = (torch.empty(12, heads, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    output = attention.varlen_attention(query, key, key, Spans.of([5, 7], query.device), Scoring(0.3, window))
    assert output.shape == query.shape


@pytest.mark.parametrize(
    ("capability", "lengths", "lead", "window", "kernel"),
    [
        ((9, 0), [30_000], 0, None, "sdpa_attention"),
        ((10, 0), [50_000, 7], 0, None, "sdpa_attention"),
        ((9, 0), [30_000] + [500] * 9, 0, None, "varlen_attention"),
        ((9, 0), [30_000], 5, None, "varlen_attention"),
        ((9, 0), [30_000], 0, 4096, "varlen_attention"),
        ((8, 0), [30_000], 0, None, "varlen_attention"),
    ],
)
def test_only_long_documents_on_a_recent_gpu_go_to_sdpa(monkeypatch, capability, lengths, lead, window, kernel):
    monkeypatch.setattr(attention, "is_ampere_or_later", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    query = torch.empty(sum(lengths), 32, 128, device="meta", dtype=torch.bfloat16)
    assert (
        attention.choose_kernel(query, Spans.of(lengths, query.device, lead), Scoring(0.1, window)).__name__ == kernel
    )


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"window": 1}, {"window": 50}, {"softcap": 2.0}], ids=str)
@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize(("lead", "are_long"), [(0, False), (131, False), (0, True), (131, True)])
def test_half_precision_kernels_are_as_accurate_as_dense_attention(
    device, monkeypatch, options, with_sinks, lead, are_long
):
    if are_long:
        monkeypatch.setattr(attention, "CUDNN_WORK", 1)
    monkeypatch.setattr(flash_attn, "installed_generations", dict)  # test_flash_attn.py has those
    lengths, scoring = [300, 1, 77], replace(Scoring(0.125), **options)
    spans = Spans.of([300 - lead, 1, 77], device, lead)
    torch.manual_seed(0)
    half = [torch.randn(378, heads, 64, device=device).bfloat16().requires_grad_() for heads in (6, 2, 2)]
    upstream = torch.randn_like(half[0][lead:])
    sinks = [(2 + torch.randn(6, device=device)).requires_grad_()] if with_sinks else []
    scoring = replace(scoring, sinks=sinks[0] if sinks else None)
    if not scoring.softcap:
        assert attention.choose_kernel(half[0], spans, scoring) is not blockwise.blockwise_attention

    def results(output):
        gradients = torch.autograd.grad(output, [*half, *sinks], upstream.to(output.dtype))
        return torch.cat([part.flatten() for part in (output, *gradients)])

    exact = results(dense_attention(*(states.float() for states in half), lengths, scoring)[lead:])
    ours = results(attention.attend(half[0][lead:], *half[1:], spans, scoring))
    stock = results(dense_attention(*half, lengths, scoring)[lead:])
    assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)
