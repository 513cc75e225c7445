"""Read only what PEFT saves. Whether that includes the frozen embeddings and head is for PEFT to decide."""

import warnings
from contextlib import suppress
from typing import Any

from torch import Tensor

from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.structure import head_of, transformers_model
from seqshard.trainer.sharding.collect import Weights


def adapter_state(model: Any, weights: Weights) -> dict[str, Tensor]:
    """What is not saved stays on the meta device, because PEFT may still look it up."""
    with full_structure(model):
        inner = transformers_model(model)
        ends = inner.get_input_embeddings(), head_of(inner)
        prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in ends)
        frozen = weights.only(lambda name: name.startswith(prefixes) and not weights.layout[name].requires_grad)
        state = weights.layout | weights.only(lambda name: name not in frozen.layout).state()
        return state | frozen.state() if _saves_unread(model, state) else state


def _saves_unread(model: Any, state: dict[str, Tensor]) -> bool:
    from peft import get_peft_model_state_dict

    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # the save itself reports both
        saved = (get_peft_model_state_dict(model, dict(state), name) for name in model.peft_config)
        return any(weight.is_meta for one in saved for weight in one.values())
    return True
