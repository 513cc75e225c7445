"""The choice among flash-attn's generations, and each installed one against attention written out."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from seqshard.parallel import attention
from seqshard.parallel.flash_attn import FlashKernel, Workload, choose_generation, flash_kernel, installed_generations
from seqshard.parallel.layout import Spans
from seqshard.parallel.scoring import Scoring
from tests.support.reference import relative_error

ALL = dict.fromkeys([2, 3, 4], frozenset())
HOPPER = Workload((9, 0), torch.bfloat16, 128)
SINKS = torch.zeros(4)


@pytest.mark.parametrize(
    ("installed", "workload", "scoring", "expected"),
    [
        (ALL, {}, {"window": 8, "softcap": 30.0}, 3),
        ({2: frozenset(), 4: frozenset()}, {}, {}, 4),
        ({}, {}, {}, None),
        (ALL, {"dtype": torch.float32}, {}, None),
        (ALL, {"dim": 264}, {}, None),
        (ALL, {"capability": (7, 5)}, {}, None),
        (ALL, {"capability": (8, 0)}, {"window": 8, "softcap": 30.0}, 2),
        (ALL, {"capability": (10, 0)}, {}, 4),
        (ALL, {"capability": (10, 0), "dim": 160}, {}, 2),
        (ALL, {"capability": (12, 0)}, {}, 2),
        (ALL, {}, {"sinks": SINKS, "window": 8}, 4),
        (ALL, {"capability": (8, 0)}, {"sinks": SINKS}, None),
        (ALL, {}, {"sinks": SINKS, "dropout": 0.1}, None),
        (ALL, {}, {"dropout": 0.1}, 2),
        (ALL, {}, {"dropout": 0.1, "softcap": 30.0}, None),
        (ALL, {"capability": (8, 9), "dim": 256}, {"dropout": 0.1}, None),
        (ALL, {"deterministic": True, "dim": 256}, {}, 2),
        (ALL, {"rocm": True, "capability": (9, 4)}, {}, 2),
        (ALL, {"rocm": True, "capability": (9, 4)}, {"softcap": 30.0}, None),
        ({3: frozenset({"SOFTCAP"})}, {}, {"window": 8}, 3),
        ({3: frozenset({"SOFTCAP"})}, {}, {"softcap": 30.0}, None),
        ({3: frozenset({"HDIM96"})}, {"dim": 80}, {}, None),
        ({3: frozenset({"BACKWARD"}), 2: frozenset()}, {}, {}, 2),
    ],
)
def test_the_best_generation_that_has_every_feature_is_chosen(installed, workload, scoring, expected):
    assert choose_generation(installed, replace(HOPPER, **workload), Scoring(1.0, **scoring)) == expected


def test_no_generation_runs_on_the_host():
    assert flash_kernel(torch.zeros(3, 2, 64, dtype=torch.bfloat16), Scoring(1.0)) is None


def written_out(query, key, value, spans, scoring):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    places = torch.arange(len(key), device=key.device)
    document = torch.bucketize(places, spans.key_offsets.long(), right=True)
    distance = places[-len(query) :, None] - places
    seen = (document[-len(query) :, None] == document) & (distance >= 0) & (distance < (scoring.window or len(key)))
    scores = scores.masked_fill(~seen, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.to(scores.dtype)[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_keys", [0, 130])
@pytest.mark.parametrize("options", [{}, {"window": 50}, {"softcap": 2.0}, {"sinks": 2.0}, {"value_dim": 40}], ids=str)
def test_each_installed_generation_is_as_accurate_as_attention_written_out(device, options, earlier_keys):
    torch.manual_seed(0)
    lengths, options = [300, 1, 77], dict(options)
    shapes = [(378, 6, 64), (378 + earlier_keys, 2, 64), (378 + earlier_keys, 2, options.pop("value_dim", 64))]
    half = [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    upstream = torch.randn(378, 6, shapes[2][2], device=device).bfloat16()
    sinks = []
    if "sinks" in options:
        options["sinks"] = (options["sinks"] + torch.randn(6, device=device)).requires_grad_()
        sinks = [options["sinks"]]
    scoring, spans = Scoring(0.125, **options), Spans.of(lengths, device, earlier_keys)

    def results(function, states):
        output = function(*states, spans, scoring)
        return [output, *torch.autograd.grad(output, [*states, *sinks], upstream.to(output.dtype))]

    exact, rounded = results(written_out, [states.float() for states in half]), results(written_out, half)
    workload = Workload(torch.cuda.get_device_capability(device), torch.bfloat16, 64, bool(torch.version.hip))
    able = [name for name, off in installed_generations().items() if choose_generation({name: off}, workload, scoring)]
    chosen = flash_kernel(half[0], scoring)
    assert chosen.generation in able if able else chosen is None
    if not able:
        pytest.skip("no installed flash-attn has these features")
    for generation in able:
        with patch.object(attention, "flash_kernel", return_value=FlashKernel(generation)):
            actual = results(attention.attend, half)
        for ours, stock, expected in zip(actual, rounded, exact, strict=True):
            assert relative_error(ours, expected) <= max(1.5 * relative_error(stock, expected), 2**-7)
