"""PPO's value head, which reads the policy's last hidden states, and the file that keeps it beside a stock model."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from seqshard.patches.structure import head_features, is_classifier, transformers_model
from seqshard.trainer.sharding.collect import Weights

NAME = "value_head"
FILE = f"{NAME}.safetensors"
FORMAT_VERSION = 1


class ValueHead(nn.Linear):
    """A class of its own, so that other trainers can tell it from a user's module."""


def is_value_head(weight_name: str) -> bool:
    return weight_name.split(".")[-2:-1] == [NAME]


def attach_value_head(model: nn.Module, saved: Path | None) -> None:
    """A new head gives 0 everywhere. As a child of the model, it is sharded and checkpointed with the rest."""
    inner = transformers_model(model)
    if is_classifier(inner) or (hasattr(inner, NAME) and saved is None):  # Trainer refuses the first
        return
    # Beside fp32 adapters on a bf16 model, a bf16 head would round its steps away.
    like = max(inner.parameters(), key=lambda weight: (weight.requires_grad, weight.element_size()))
    width = head_features(inner)[0]
    state = {"weight": torch.zeros(1, width), "bias": torch.zeros(1)} if saved is None else _read(saved, width)
    head = ValueHead(width, 1, device="meta")
    head.load_state_dict({name: values.to(like.device, like.dtype) for name, values in state.items()}, assign=True)
    setattr(inner, NAME, head)


def _read(path: Path, width: int) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            version, state = int((file.metadata() or {})["version"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, ValueError):
        raise ValueError(f"value_head {path} is not a saved value head. Name the {FILE} of a PPO run.") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} is in value head format {version}, and this is {FORMAT_VERSION}. Upgrade seqshard.")
    if {name: list(values.shape) for name, values in state.items()} != {"weight": [1, width], "bias": [1]}:
        raise ValueError(f"value_head {path} does not fit hidden states of width {width}. Name this model's own.")
    return state


def save_apart(weights: Weights, folder: Path) -> Weights:
    """Writes the value head's weights, and gives the others."""
    own = {name.rpartition(".")[2]: weights.read(name) for name in weights.layout if is_value_head(name)}
    save_file(own, folder / FILE, {"version": str(FORMAT_VERSION)})
    return weights.only(lambda name: not is_value_head(name))
