"""A step of Gated DeltaNet models, and the activations that a rank saves."""

from types import SimpleNamespace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import llama, ranks
from benchmarks.agreement import Limits
from benchmarks.report import Report
from benchmarks.splits import compare_steps, contenders_of
from benchmarks.steps import LIMITS, Contender

# The vocabulary is small, so that the figures are the decoder's and owe little to the fused head.
VOCABULARY = 1024
LINEAR, FULL = "linear_attention", "full_attention"
MIXERS = {"alone": [LINEAR] * 4, "hybrid": [LINEAR] * 3 + [FULL]}


def make_model(layer_types: list[str], hidden: int) -> nn.Module:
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


def run(settings: SimpleNamespace, report: Report) -> None:
    batch = llama.make_batch(VOCABULARY, settings.tokens)
    limits = LIMITS if ranks.ON_GPU else Limits(LIMITS.loss, 5e-4)
    for name in settings.mixers:
        torch.manual_seed(0)
        contenders = contenders_of(make_model(MIXERS[name], settings.hidden).to(ranks.DEVICE, ranks.DTYPE))
        title = f"{MIXERS[name].count(LINEAR)} DeltaNet, {MIXERS[name].count(FULL)} attention"
        compare_steps(report, title, contenders, batch, limits, settings.rounds, {"saved": Contender.saved_bytes})
