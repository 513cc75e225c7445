"""A step of other families, as the stock model takes it and as seqshard does, unsharded and sharded."""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

import seqshard
from benchmarks.harness import llama, ranks
from benchmarks.harness.agreement import OURS, Limits, Outcome, compare, errors_of
from benchmarks.harness.contender import LIMITS, Batch, Contender
from benchmarks.harness.counters import peak_bytes
from benchmarks.harness.llama import STOCK
from benchmarks.harness.report import Report
from benchmarks.harness.timing import Spread, milliseconds, step_seconds, take_turns
from seqshard.verification.compare import StayInFp64

UNSHARDED = f"{OURS} at sp=1"
# The vocabulary is small, so that the figures are the decoder's and owe little to the fused head.
VOCABULARY = 1024

LINEAR, FULL = "linear_attention", "full_attention"
MIXERS = {"alone": [LINEAR] * 4, "hybrid": [LINEAR] * 3 + [FULL]}

V4_LIMITS = Limits(2e-3, 2e-1) if ranks.ON_GPU else Limits(1e-6, 5e-4)
V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


def run_delta_net(settings: SimpleNamespace, report: Report) -> None:
    """A step of Gated DeltaNet models, and the activations that a rank saves."""
    batch = llama.make_batch(VOCABULARY, settings.tokens)
    limits = LIMITS if ranks.ON_GPU else Limits(LIMITS.loss, 5e-4)
    for name in settings.mixers:
        torch.manual_seed(0)
        contenders = contenders_of(make_delta_net(MIXERS[name], settings.hidden).to(ranks.DEVICE, ranks.DTYPE))
        title = f"{MIXERS[name].count(LINEAR)} DeltaNet, {MIXERS[name].count(FULL)} attention"
        compare_steps(report, title, contenders, batch, limits, settings.rounds, {"saved": Contender.saved_bytes})


def run_deepseek_v4(settings: SimpleNamespace, report: Report) -> None:
    """A step of a small DeepSeek-V4 against the stock eager model, and a rank's peak memory."""
    for tokens in settings.lengths:
        torch.manual_seed(0)
        contenders = contenders_of(make_deepseek_v4(settings.index_topk).to(ranks.DEVICE, ranks.DTYPE))
        batch = llama.make_batch(VOCABULARY, tokens)
        compare_steps(report, f"{tokens} tokens", contenders, batch, V4_LIMITS, settings.rounds, {"peak": step_peak})


def make_delta_net(layer_types: list[str], hidden: int) -> nn.Module:
    """The proportions and head sizes of Qwen3.5-9B."""
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        num_attention_heads=hidden // 256,
        num_key_value_heads=max(hidden // 1024, 1),
        linear_num_key_heads=hidden // 256,
        linear_num_value_heads=hidden // 128,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    for name, parameter in model.named_parameters():
        # As they are initialised, most heads forget within a token, and so fast that a CPU meets denormal numbers.
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-7, -1, len(parameter))
    return model


def make_deepseek_v4(index_topk: int) -> nn.Module:
    """The default config's window, rates and streams, with its widths, head counts and head sizes scaled down.

    The experts are few, so that the figures owe little to averaging gradients.
    """
    config = AutoConfig.for_model(
        "deepseek_v4",
        vocab_size=VOCABULARY,
        hidden_size=256,
        num_hidden_layers=len(V4_LAYERS),
        layer_types=V4_LAYERS,
        mlp_layer_types=["moe"] * len(V4_LAYERS),
        num_attention_heads=8,
        head_dim=128,
        q_lora_rank=64,
        o_groups=2,
        o_lora_rank=128,
        index_n_heads=16,
        index_head_dim=32,
        index_topk=index_topk,
        moe_intermediate_size=128,
        n_routed_experts=6,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).train()
    for name, weight in model.named_parameters():
        # As they are initialised the streams stay almost equal, and the gradients of their mixing are only rounding.
        if name.endswith("_hc.base"):
            nn.init.normal_(weight)
        # The indexer gets no gradient, and neither does the mixing of the first layer's streams, which are equal.
        weight.requires_grad_(".indexer." not in name and "layers.0.attn_hc." not in name)
    return model


def step_peak(contender: Contender, batch: Batch) -> int:
    """With the gradients, and without the weights."""
    contender.model.zero_grad()
    return peak_bytes(lambda: contender.step(batch))


def contenders_of(stock: Any, with_unsharded: bool = True) -> dict[str, Contender]:
    """Each has weights of its own, because DDP puts hooks on them."""
    found = {STOCK: Contender(stock)}
    if with_unsharded:
        found[UNSHARDED] = Contender(seqshard.parallelize(copy.deepcopy(stock), seqshard.init_mesh()))
    found[OURS] = Contender(seqshard.parallelize(copy.deepcopy(stock), seqshard.init_mesh(sp=ranks.SIZE)), True)
    return found


def worst_gradients(report: Report, contenders: dict[str, Contender], batch: Batch, limits: Limits) -> dict[str, float]:
    """Among thousands of queries, one may have two keys whose index scores differ in the last bit, and either may win.

    So on a CPU such a model's miss is repeated in fp64, where that vanishes and a fault stays.
    """
    outcomes = {name: one.outcome(batch) for name, one in contenders.items()}
    worst = max(errors_of(one, outcomes[STOCK])[1] for one in outcomes.values())
    has_indexer = any(type(module).__name__.endswith("Indexer") for module in contenders[STOCK].model.modules())
    if has_indexer and not ranks.ON_GPU and limits.gradient < worst < 100 * limits.gradient:
        report.note(f"In fp32 the worst gradient is off by {worst:.1e}, so the table has the errors of fp64.")
        outcomes = {name: _outcome_in_fp64(one, batch) for name, one in contenders.items() if name != STOCK}
        # On one rank only, as the stock model takes 10 GB in fp64.
        outcomes[STOCK] = outcomes[OURS] if ranks.RANK else _outcome_in_fp64(contenders[STOCK], batch)
    return {name: compare(report, name, one, outcomes[STOCK], limits) for name, one in outcomes.items()}


def _outcome_in_fp64(contender: Contender, batch: Batch) -> Outcome:
    (model := copy.deepcopy(contender.model).double()).set_experts_implementation("eager")
    with StayInFp64():
        loss, gradients = Contender(model, contender.sharded).outcome(batch)
    return Outcome(loss, [gradient.float() for gradient in gradients])


def compare_steps(
    report: Report,
    title: str,
    contenders: dict[str, Contender],
    batch: Batch,
    limits: Limits,
    rounds: int,
    sizes: dict[str, Callable[[Contender, Batch], int]],
) -> dict[str, Any]:
    """Each of `sizes` gives a column, of the rank that has most over stock's. The sharded row is returned."""
    rows: dict[str, dict[str, Any]] = {name: {} for name in contenders}
    for kind, size_of in sizes.items():
        most = {name: max(ranks.gather(size_of(contender, batch))) for name, contender in contenders.items()}
        for name, row in rows.items():
            row[f"{kind} / stock's"] = most[name] / most[STOCK]
        if UNSHARDED in rows:
            rows[OURS][f"{kind} / sp=1's"] = most[OURS] / most[UNSHARDED]

    errors = worst_gradients(report, contenders, batch, limits)
    # The sharded step pays for averaging its gradients; the others have nothing to average.
    averaging = DistributedDataParallel(contenders[OURS].model, gradient_as_bucket_view=True)
    contenders = contenders | {OURS: Contender(averaging, sharded=True)}
    turns = take_turns({name: partial(one.step, batch) for name, one in contenders.items()}, rounds)
    times = {name: step_seconds(turns[name], one.sharded) for name, one in contenders.items()}
    for name, row in rows.items():
        row["stock's time / this"] = Spread.of(times[STOCK] / times[name])
        row["time / seqshard's"] = Spread.of(times[name] / times[OURS])
        row |= milliseconds(times[name]) | {"worst gradient": errors[name]}
    report.table(title, dict(reversed(rows.items())))
    return rows[OURS]
