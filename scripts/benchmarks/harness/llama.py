"""A random Llama, its batches, and the contenders that train it."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import seqshard
from benchmarks.harness import ranks
from benchmarks.harness.agreement import OURS, Outcome, Value, admit, attempt, compare
from benchmarks.harness.contender import LIMITS, Batch, Contender, twin
from benchmarks.harness.peers import deepspeed, liger, liger_layers
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, take_turns
from seqshard.patches.activations.recompute import enable_checkpointing

STOCK = "stock"
OURS_TILED = f"{OURS}, tiled"
UNSHARED = f"{OURS}, share_prefixes=False"
DEEPSPEED_TILED = "DeepSpeed, tiled loss and MLP"
Makers = dict[str, Callable[[], Contender]]


def make_model(sizes: SimpleNamespace, tied: bool = False, checkpointed: bool = False, seed: int = 0) -> Any:
    """Built on the device, and equal on all ranks."""
    config = LlamaConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.mlp,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_size,
        max_position_embeddings=2**24,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(seed)
    with ranks.DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=ranks.DTYPE, attn_implementation="sdpa").train()
    return with_checkpointing(model) if checkpointed else model


def with_checkpointing(model: Any) -> Any:
    enable_checkpointing(model)
    return model


def make_batch(vocabulary: int, tokens: int, documents: int = 1) -> Batch:
    """One row of equal documents."""
    return pack(vocabulary, equal_lengths(tokens, documents))


def equal_lengths(tokens: int, documents: int) -> list[int]:
    return [tokens // documents + (index < tokens % documents) for index in range(documents)]


def drawn_lengths(tokens: int, longest: int, seed: int) -> list[int]:
    """Unequal, since equal documents would end at the shards' edges by themselves."""
    draw, lengths = random.Random(seed), []
    while left := tokens - sum(lengths):
        lengths.append(min(draw.randint(1, longest), left))
    return lengths


def pack(vocabulary: int, lengths: list[int]) -> Batch:
    """One row, as transformers' flattening collator gives it."""
    ids = torch.randint(vocabulary, (1, sum(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    batch = {"input_ids": ids, "labels": ids}
    if len(lengths) > 1:
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        batch |= {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return {name: values.to(ranks.DEVICE) for name, values in batch.items()}


def each_document_alone(stock: Any, batch: Batch, lengths: list[int]) -> Outcome:
    """The reference for a packed row."""
    parts = batch["input_ids"].split(lengths, 1)
    targets, loss = sum(part.shape[1] - 1 for part in parts), torch.zeros((), device=ranks.DEVICE)
    totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in stock.parameters()]
    for part in parts:
        share = stock(input_ids=part, labels=part, num_items_in_batch=targets, use_cache=False).loss
        for total, gradient in zip(totals, torch.autograd.grad(share, [*stock.parameters()]), strict=True):
            total += gradient
        loss += share.detach()
    return Outcome(loss, totals)


def ours(stock: Any, with_liger: bool = False, sp: int = ranks.SIZE, **options: Any) -> Contender:
    contender = liger_layers(twin(stock)) if with_liger else Contender(twin(stock))
    seqshard.parallelize(contender.model, seqshard.init_mesh(sp=sp), **options)
    contender.sharded = True
    return contender


def makers(stock: Any, settings: SimpleNamespace) -> Makers:
    """With a tile size, memory is what counts: seqshard's memory options join, and DeepSpeed tiles all."""
    found: Makers = {STOCK: partial(Contender, stock), OURS: partial(ours, stock)}
    if saves_memory := hasattr(settings, "tile_tokens"):
        found[OURS_TILED] = partial(ours, stock, tile_tokens=settings.tile_tokens)
        # A CPU has nowhere to offload to.
        if ranks.ON_GPU:
            memory_options = {"tile_tokens": settings.tile_tokens, "offload_activations": True}
            found[f"{OURS}, tiled and offloaded"] = partial(ours, stock, **memory_options)
    if "liger" in settings.against:
        found[f"{OURS}, Liger's layers"] = partial(ours, stock, with_liger=True)
        found["Liger"] = lambda: liger(twin(stock))
    if "deepspeed" in settings.against:
        if not saves_memory:
            # On one rank, with neither an exchange nor tiles, it would be the stock model.
            if ranks.SIZE > 1:
                found["DeepSpeed"] = lambda: deepspeed(twin(stock), tiled_loss=False, tiled_mlp=False)
            found["DeepSpeed, tiled loss"] = lambda: deepspeed(twin(stock), tiled_loss=True, tiled_mlp=False)
            rows = 2048 if ranks.ON_GPU else 256
            found[f"DeepSpeed, loss in tiles of {rows}"] = lambda: deepspeed(twin(stock), True, False, loss_rows=rows)
        tile = settings.tile_tokens if saves_memory else None
        found[DEEPSPEED_TILED] = lambda: deepspeed(twin(stock), tiled_loss=True, tiled_mlp=True, tile_tokens=tile)
    return found


def build(report: Report, wanted: Makers) -> dict[str, Contender]:
    made = {name: attempt(report, name, make) for name, make in wanted.items()}
    return {name: contender for name, contender in made.items() if contender is not None}


def warm_up(
    report: Report, contenders: dict[str, Contender], settings: SimpleNamespace, tokens: int | None = None
) -> dict[str, Contender]:
    """Those that can take a step. What only a first step does then counts in no figure."""
    batch = make_batch(settings.vocabulary, tokens or 16 * ranks.SIZE)
    losses = {name: attempt(report, name, partial(one.step, batch)) for name, one in contenders.items()}
    return {name: contenders[name] for name, loss in losses.items() if loss is not None}


def time_lone_steps(
    report: Report, title: str, contenders: dict[str, Contender], batch: Batch, expected: Outcome, rounds: int
) -> dict[str, Tensor]:
    """Checks, times and tabulates the steps of one rank, and gives their seconds."""
    errors = admit(report, {name: partial(one.outcome, batch) for name, one in contenders.items()}, expected, LIMITS)
    turns = take_turns({name: partial(contenders[name].step, batch) for name in errors}, rounds)
    rows: Rows = {
        name: {"time / seqshard's": Spread.of(own / turns[OURS]), **milliseconds(own), "worst gradient": errors[name]}
        for name, own in turns.items()
    }
    report.comparison(title, rows)
    return turns


def measure_each(
    report: Report,
    contenders: dict[str, Contender],
    batch: Batch,
    way: Callable[[Contender, Batch], tuple[Outcome, Value]],
) -> Iterator[tuple[str, Value, float]]:
    """The name, figure and worst gradient of each one that fits. The first of them is the reference."""
    expected, at = None, f"{batch['input_ids'].numel():,} tokens"
    for name, contender in contenders.items():
        if (result := attempt(report, name, partial(way, contender, batch), at)) is not None:
            (outcome, figure), expected = result, expected or result[0]
            error = compare(report, name, outcome, expected, LIMITS)
            del outcome, result
            yield name, figure, error
