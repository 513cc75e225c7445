"""What a checkpoint does not hold, and a resumed run must therefore load alike: configs and frozen weights."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from seqshard.data.digests import files_digest
from seqshard.parallel.mesh import Mesh
from seqshard.patches.apply import transformers_model
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.checkpoints.integrity import from_all_ranks
from seqshard.trainer.checkpoints.own_inputs import model_folder, weight_files

MODEL = "the model"
# They do not change what the model computes, or loading, Trainer and saving rewrite them. The weights' shapes are
# compared apart, and cover those that say which weights there are.
_IGNORED = {
    *("architectures", "auto_map", "name_or_path", "transformers_version", "transformers.js_config"),
    *("dtype", "torch_dtype", "use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("attn_implementation", "gradient_checkpointing", "distributed_config", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type", "tie_word_embeddings"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("task_type", "init_lora_weights", "target_modules", "exclude_modules", "target_parameters", "modules_to_save"),
}
_SAMPLED_VALUES = 16


def source_fingerprints(name: str) -> list[str]:
    """A Hub name and its commit, or a digest of the ends of a folder's weight files, wherever that folder is.

    The first is the one to save. The others may have been saved for the same model.
    """
    folder = model_folder(name)
    if not Path(name).is_dir():
        return [f"{name}@{folder and folder.name}", f"{name}@None"]
    digest = files_digest(weight_files(Path(name)), whole=False)
    match Path(name).resolve().parts:
        case (*_, repository, "snapshots", commit) if repository.startswith("models--"):
            name = repository.removeprefix("models--").replace("--", "/")
            return [f"{name}@{commit}", f"{name}@None", digest]
    return [digest]


@dataclass(frozen=True)
class ModelIdentity:
    """Its keys are the names that an error gives."""

    settings: dict[str, Any]
    defaults: dict[str, Any]
    frozen: dict[str, str]
    """The first values of each frozen weight."""

    @classmethod
    def of(cls, models: Mapping[str, nn.Module], mesh: Mesh) -> "ModelIdentity":
        """Every rank must make this call."""
        settings, defaults, frozen = dict[str, Any](), dict[str, Any](), dict[str, str]()
        for label, model in models.items():
            adapters = getattr(model, "peft_config", {}).values()
            configs = {label: transformers_model(model).config}
            configs |= {f"{label}'s adapter" + f" {n + 1}" * bool(n): config for n, config in enumerate(adapters)}
            for owner, config in configs.items():
                settings |= _flattened(config.to_dict(), f"{owner}'s ")
                defaults |= _flattened(_defaults(config), f"{owner}'s ")
            if dist.get_rank(mesh.stage_group) == 0:  # which holds each weight's start, however it is sharded
                frozen |= {f"{label}'s frozen weight {name}": start for name, start in _frozen_starts(model)}
        return cls(settings, defaults, {name: start for own in from_all_ranks(frozen) for name, start in own.items()})

    def record(self) -> dict[str, Any]:
        return {"libraries": _libraries(), "settings": self.settings, "frozen": self.frozen}

    def difference(self, checkpoint: Checkpoint) -> str | None:
        exported = _exported_settings(checkpoint)
        record = checkpoint.manifest.get("models", {"libraries": None, "settings": exported, "frozen": {}})
        saved, is_same_release = record["settings"], record["libraries"] == _libraries()
        # Another release may add, drop or rename keys, so then only those that both have are compared.
        keys = saved.keys() | self.settings.keys() if is_same_release else saved.keys() & self.settings.keys()
        for key in sorted(keys, key=lambda key: (key not in saved or key not in self.settings, key)):
            before, now = saved.get(key), self.settings.get(key)
            is_new_default = key not in saved and now == self.defaults.get(key)
            # A script may load the model from the checkpoint that it resumes.
            is_exported = key in exported and now == exported[key]
            if before != now and not is_new_default and not is_exported:
                return f"{key} was {before}, and is now {now}"
        for name in sorted(record["frozen"].keys() & self.frozen.keys()):
            before, now = (np.frombuffer(bytes.fromhex(one[name]), "<f4") for one in (record["frozen"], self.frozen))
            # One of the two may have been rounded to bf16 or fp16.
            if not np.allclose(before, now, rtol=2**-7, atol=2**-23, equal_nan=True):
                return f"{name} has other values than it had"
        return None


def _exported_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of its stock model or adapter, unless that export was cut short. Format 1 has no others."""
    settings: dict[str, Any] = {}
    for name, owner in (("config.json", MODEL), ("adapter_config.json", f"{MODEL}'s adapter")):
        try:
            settings |= _flattened(json.loads((checkpoint.path / name).read_bytes()), f"{owner}'s ")
        except (OSError, ValueError):
            continue
    return settings


def _libraries() -> dict[str, str]:
    return {name: version(name) for name in ("transformers", "peft")}


def _flattened(settings: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """As JSON gives them back. None and empty text count as absent, and so does what JSON cannot hold."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _IGNORED or str(key).startswith("_"):
            continue
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif (plain := json.loads(json.dumps(value, default=lambda _: None), parse_constant=str)) not in (None, ""):
            flat[f"{prefix}{key}"] = plain
    return flat


def _defaults(config: Any) -> dict[str, Any]:
    parts = {name: _defaults(part) for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    return {field.name: field.default for field in dataclasses.fields(config)} | parts


def _frozen_starts(model: nn.Module) -> Iterator[tuple[str, str]]:
    for name, weight in model.named_parameters():
        # PEFT keeps the unused original of a module that it trains, and a new head's is random.
        if weight.requires_grad or ".original_module." in name or not weight.is_floating_point():
            continue
        local = getattr(weight, "ds_tensor", weight).detach()
        local = local.to_local() if isinstance(local, DTensor) else local
        if not local.is_meta and local.numel() >= _SAMPLED_VALUES:
            start = local.flatten()[:_SAMPLED_VALUES].to("cpu", torch.float32)
            yield name, start.numpy().astype("<f4").tobytes().hex()
