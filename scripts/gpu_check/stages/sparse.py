"""The Triton kernels of sparse attention beside plain torch, on the last queries of one long document."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from gpu_check.work import Work

_MODELS = "deepseek_v4", "deepseek_v4_all_blocks", "deepseek_v32", "qwen4"
_RATES = {"deepseek_v4": 4, "deepseek_v4_all_blocks": 128}
"""Tokens to a compressed key."""
_TOKENS, _QUERIES, _ROUNDS = 2**17, 2**11, 3
# Each side rounds to bf16 a few times, and of two nearly equal scores either may win.
_TOLERANCE = 0.02


def run(work: Work) -> None:
    if work.is_rehearsal:
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    table = ["| Model | Kernel | Triton, ms | torch, ms | Speed-up | Difference |", "|---|---|--:|--:|--:|--:|"]
    for model in _MODELS[:1] if work.is_rehearsal else _MODELS:
        with work.part(model):
            table += _compare_model(work, model)
    work.say("\n".join(table))


def _compare_model(work: Work, model: str) -> list[str]:
    from seqshard.mixers.attention.options import Scoring
    from seqshard.mixers.sparse import indexer, kernel, triton_attention, triton_indexer
    from seqshard.mixers.sparse.tiles import Bounds, Visibility
    from tests.support.sparse_kernels import ATTENTIONS, INDEXERS

    heads, scorer, length, count = ATTENTIONS[model], INDEXERS.get(model), _TOKENS, _QUERIES
    if work.is_rehearsal:
        heads, length, count = heads._replace(count=2, key_dim=8, width=8, values=slice(0, 8), window=4), 32, 2
        scorer = scorer and scorer._replace(heads=8, dim=8, budget=3)
    torch.manual_seed(0)
    draw = partial(torch.randn, device=work.device, dtype=torch.bfloat16)
    stops = torch.arange(length - count, length) + 1
    blocks = stops // _RATES.get(model, heads.size)
    bounds = Bounds(stops - heads.window, stops, 0 * blocks, blocks, blocks)
    visibility = Visibility(bounds, None, heads.window, torch.device(work.device))

    def compare(name: str, fused: Callable[[], Any], plain: Callable[[], Any], difference: Callable[..., float]) -> Any:
        with patch.object(kernel, "fused_kernels", _none), patch.object(indexer, "fused_kernels", _none):
            result = plain()
            error = difference(fused(), result)
            rounds = [(_milliseconds(fused), _milliseconds(plain)) for _ in range(1 if work.is_rehearsal else _ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        lines.append(f"| {model} | {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} | {error:.1e} |")
        if not error <= _TOLERANCE:
            work.fail(f"Triton and torch differ by {error:.1e} in {model}'s {name}.")
        return result

    lines: list[str] = []
    chosen = None
    if scorer:
        scoring = draw(count, scorer.heads, scorer.dim), draw(count, scorer.heads).float()
        keys = draw(int(blocks[-1]), 1, scorer.dim)
        chosen = compare(
            "indexer",
            partial(triton_indexer.choose_blocks, *scoring, keys, visibility.blocks, scorer.budget, True),
            partial(indexer.choose_blocks, indexer.Index(*scoring, scorer.budget), keys, visibility),
            _share_of_other_blocks,
        )
    row, scale = (heads.groups, heads.width), heads.key_dim**-0.5
    states = draw(count, heads.count, heads.key_dim), draw(length, *row), draw(int(blocks[-1]), heads.size, *row)
    inputs = *states, draw(heads.count).float() if heads.has_sinks else None
    call = kernel.Call(visibility, chosen, Scoring(scale), heads.values)
    arguments = *inputs, chosen, visibility.tokens, visibility.blocks, scale, heads.values
    saved = compare(
        "forward",
        partial(triton_attention.forward, *arguments),
        partial(kernel.attention_forward, call, *inputs),
        _largest_error,
    )
    upstream = draw(saved[0].shape)
    compare(
        "backward",
        partial(triton_attention.backward, *arguments, *saved, upstream),
        partial(kernel.attention_backward, call, *inputs, *saved, upstream),
        _largest_error,
    )
    return lines


def _none(*_: object, **__: object) -> None:
    return None


def _milliseconds(function: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else _none
    wait()
    start = time.perf_counter()
    function()
    wait()
    return 1e3 * (time.perf_counter() - start)


def _share_of_other_blocks(ordered: Tensor, expected: Tensor) -> float:
    places = torch.searchsorted(ordered, expected).clamp_max(ordered.shape[1] - 1)
    return float((ordered.gather(1, places) != expected).float().mean())


def _largest_error(actual: list[Tensor], expected: list[Tensor | None]) -> float:
    pairs = [(one.float(), other.float()) for one, other in zip(actual, expected, strict=True) if other is not None]
    return float(torch.stack([(one - other).norm() / other.norm().clamp_min(1e-30) for one, other in pairs]).max())
