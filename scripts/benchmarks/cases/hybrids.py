"""A step of the long-context models, against the stock model on one core.

Each has a published model's mix of layers and its proportions, at a smaller width. The experts are few, so that the
figures owe little to averaging gradients, and an indexer's budget is as far below the length as in long runs.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.cases.families import FULL, LINEAR, V4_LIMITS, VOCABULARY, compare_steps, contenders_of
from benchmarks.harness import llama, ranks
from benchmarks.harness.agreement import OURS
from benchmarks.harness.contender import Contender
from benchmarks.harness.report import Report
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout
from seqshard.patches.families.base import registered_family
from seqshard.patches.layers.indexed import IndexedFamily
from seqshard.patches.state import patch_of

Settings = dict[str, Any]
INDEXED = "indexed_attention"
EXPERTS = 16
# With fewer, some keys score exactly 0, and the stock model orders equal scores as it likes.
INDEXER_HEADS = 16


def nemotron_h(hidden: int, budget: int) -> Settings:
    """Nemotron 3 Nano."""
    return {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*EME",
        "mamba_num_heads": hidden // 32,
        "n_groups": hidden // 256,
        "num_attention_heads": hidden // 64,
        "num_key_value_heads": 1,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": hidden * 11 // 16,
        "moe_shared_expert_intermediate_size": hidden * 11 // 8,
    }


def kimi_linear(hidden: int, budget: int) -> Settings:
    """Heads are half as wide as Kimi Linear's, as the stock model keeps 64 times a head's states for backward."""
    heads = hidden // 64
    return {
        "model_type": "kimi_linear",
        "num_hidden_layers": 4,
        "layer_types": [LINEAR] * 3 + [FULL],
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "linear_num_heads"), heads),
        **dict.fromkeys(("linear_head_dim", "qk_nope_head_dim", "v_head_dim"), 64),
        "qk_rope_head_dim": 32,
        "kv_lora_rank": hidden // 4,
        "intermediate_size": 4 * hidden,
        "num_local_experts": EXPERTS,
        "moe_intermediate_size": hidden * 7 // 16,
    }


def qwen4(hidden: int, budget: int) -> Settings:
    return {
        "model_type": "qwen4_text",
        "num_hidden_layers": 4,
        "layer_types": [LINEAR] * 3 + [INDEXED],
        "num_attention_heads": hidden // 32,
        "num_key_value_heads": hidden // 256,
        "head_dim": 64,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
        | {"mrope_section": [3, 3, 2]},
        "linear_num_key_heads": hidden // 128,
        "linear_num_value_heads": hidden // 64,
        "hc_lowrank": hidden * 5 // 32,
        "indexer_n_heads": INDEXER_HEADS,
        "indexer_head_dim": hidden // 8,
        "indexer_budget": budget,
        "intermediate_size": 6 * hidden,
    }


def glm_5(hidden: int, budget: int) -> Settings:
    """Its heads and its latent are a quarter as wide as GLM-5's."""
    return {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), hidden * 3 // 64),
        **{"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64, "kv_lora_rank": 128},
        "q_lora_rank": hidden * 3 // 8,
        "index_n_heads": INDEXER_HEADS,
        "index_head_dim": hidden // 16,
        "index_topk": budget,
        "intermediate_size": 2 * hidden,
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": hidden * 3 // 8,
    }


ARCHITECTURES = {make.__name__: make for make in (nemotron_h, kimi_linear, qwen4, glm_5)}


def run(settings: SimpleNamespace, report: Report) -> None:
    batch = llama.make_batch(VOCABULARY, settings.tokens)
    for name in settings.architectures:
        torch.manual_seed(0)
        model = make_model(ARCHITECTURES[name](settings.hidden, settings.index_topk), settings.hidden)
        contenders = contenders_of(model.to(ranks.DEVICE, ranks.DTYPE))
        sizes = {"saved": Contender.saved_bytes}
        row = compare_steps(report, name, contenders, batch, V4_LIMITS, settings.rounds, sizes)
        report.target(f"{name}: stock's time over seqshard's", row["stock's time / this"], "at least", 1.8)
        report.target(f"{name}: saved activations over stock's", row["saved / stock's"], "at most", 0.55)
        for part, ratio in imbalance(contenders[OURS].model, settings.tokens).items():
            report.target(f"{name}: the busiest rank's {part} work over the mean", ratio, "at most", 1.15)


def make_model(settings: Settings, hidden: int) -> nn.Module:
    tokens = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model(**settings, **tokens, hidden_size=hidden, vocab_size=VOCABULARY)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32).train()
    for name, weight in model.named_parameters():
        # As they are initialised, most heads forget so fast that a CPU meets denormal numbers.
        if name.endswith("A_log"):
            weight.data = torch.linspace(-7, -1, weight.numel()).view_as(weight)
    for module in filter(registered_family(model).takes_no_gradient, model.modules()):
        module.requires_grad_(False)
    return model


def imbalance(model: nn.Module, tokens: int) -> dict[str, float]:
    """Of a sparse layer's indexer and its attention, counted in pairs of a query and a key."""
    patch = patch_of(model)
    if not isinstance(family := patch.family, IndexedFamily):
        return {}
    mixer, budget = family.sparsity(next(filter(family.is_indexed, model.modules())))
    layout = Layout.cut(find_documents((1, tokens)), patch.mesh, torch.device("cpu"), None, patch.freedom)
    work = mixer.pattern(layout).work(budget)
    return {part: max(pairs) * len(pairs) / sum(pairs) for part, pairs in work._asdict().items() if any(pairs)}
