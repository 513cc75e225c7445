"""A step of a small DeepSeek-V4 against the stock eager model, and a rank's peak memory."""

from types import SimpleNamespace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import llama, ranks
from benchmarks.agreement import Limits
from benchmarks.allocation import peak_bytes
from benchmarks.report import Report
from benchmarks.splits import compare_steps, contenders_of
from benchmarks.steps import Batch, Contender

LIMITS = Limits(2e-3, 2e-1) if ranks.ON_GPU else Limits(1e-6, 5e-4)
# The vocabulary and the experts are few, so that the figures owe little to the fused head or to averaging gradients.
VOCABULARY = 1024
LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


def make_model(index_topk: int) -> nn.Module:
    """The default config's window, rates and streams, with its widths, head counts and head sizes scaled down."""
    config = AutoConfig.for_model(
        "deepseek_v4",
        vocab_size=VOCABULARY,
        hidden_size=256,
        num_hidden_layers=len(LAYERS),
        layer_types=LAYERS,
        mlp_layer_types=["moe"] * len(LAYERS),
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


def run(settings: SimpleNamespace, report: Report) -> None:
    for tokens in settings.lengths:
        torch.manual_seed(0)
        contenders = contenders_of(make_model(settings.index_topk).to(ranks.DEVICE, ranks.DTYPE))
        batch = llama.make_batch(VOCABULARY, tokens)
        compare_steps(report, f"{tokens} tokens", contenders, batch, LIMITS, settings.rounds, {"peak": step_peak})
