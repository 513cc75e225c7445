"""What a checkpoint does not hold, and a resumed run must therefore have alike: data, settings and frozen weights."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset
from transformers import PreTrainedConfig
from transformers.trainer_utils import has_length

from seqshard.data.digests import files_digest
from seqshard.errors import CheckpointError
from seqshard.notices import say_once
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.structure import is_classifier, transformers_model
from seqshard.trainer.checkpoints.data_identity import DataIdentity
from seqshard.trainer.checkpoints.folders import MANIFEST, Checkpoint, complete_checkpoints
from seqshard.trainer.dataloader import data_seed
from seqshard.trainer.output.model_files import model_folder, weight_files

ROLE = "_seqshard_role"
"""A frozen model's attribute for what it is called, if not the reference model."""
MODEL = "the model"
# How much a forward holds, what is logged, and where a value head starts, whose trained weights a checkpoint has.
_FREE_SETTINGS = ("samples_per_forward", "tokens_per_forward", "log_prompts", "log_characters", "value_head")
# They do not change what the model computes, or loading, Trainer and saving rewrite them. The weights' shapes are
# compared apart, and cover those that say which weights there are.
_IGNORED = {
    *("architectures", "auto_map", "name_or_path", "transformers_version", "transformers.js_config"),
    *("dtype", "torch_dtype", "use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("attn_implementation", "gradient_checkpointing", "distributed_config", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type", "tie_word_embeddings"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("task_type", "init_lora_weights", "target_modules", "exclude_modules", "target_parameters", "modules_to_save"),
    *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "llm_int8_skip_modules"),
}
_QUANTIZATION = "quantization_config.quant_method"
"""Every release writes it of a quantised model, so its absence counts."""
_SAMPLED_VALUES = 16


class RunIdentity:
    """A script's run. A recipe knows its own keys and data, and so overrides the methods after `record`.

    The keys of these dicts are stored, and are the names that an error gives.
    """

    def __init__(self, trainer: transformers.Trainer, mesh: Mesh) -> None:
        self._trainer, self._mesh = trainer, mesh

    def record(
        self,
        models: "ModelIdentity",
        method_settings: dict[str, Any],
        order_settings: dict[str, Any],
        resumed: Checkpoint | None,
    ) -> dict[str, Any]:
        """What the run's manifests say of it. Raises if `resumed` is another run's. Only rank 0 makes this call."""
        keeps_order = not self._trainer.args.ignore_data_skip
        data = self.data() if keeps_order else None
        method = {name: value for name, value in method_settings.items() if name not in _FREE_SETTINGS}
        record = {
            "run": self.order() | order_settings if keeps_order else {},
            "models": models.record(),
            "settings": self.settings() | method,
            "data": data and data.record(),
        }
        if resumed is not None:
            self._check_same(resumed, record, models, data)
        return record

    def order(self) -> dict[str, Any]:
        """What decides which samples a step gets."""
        args, dataset = self._trainer.args, self._trainer.train_dataset
        return {
            "the global batch (dp × batch size × accumulation steps)": self._trainer.get_total_train_batch_size(args),
            "the data's seed": data_seed(args),
            "the length of the training data": len(dataset) if has_length(dataset) else None,
            **(self.stream_order() if isinstance(dataset, IterableDataset) else {}),
        }

    def moot_order(self) -> set[str]:
        """The names in `order` that have had no effect so far. A checkpoint leaves them out, so they may change."""
        return set()

    def stream_order(self) -> dict[str, Any]:
        """Workers each read a part of a stream, and take turns to fill a forward."""
        args = self._trainer.args
        workers = max(args.dataloader_num_workers, 1)
        forward = {"a stream's dp × batch size": self._mesh.dp_size * args.train_batch_size} if workers > 1 else {}
        return {"the number of a stream's workers": workers, **forward}

    def data(self) -> DataIdentity | None:
        return DataIdentity.of(self._trainer.train_dataset)

    def settings(self) -> dict[str, Any]:
        args = self._trainer.args
        # The checkpoint's values of these would silently take the place of new ones.
        return {"learning_rate": float(args.learning_rate), "weight_decay": float(args.weight_decay)} | self._source()

    def is_same(self, name: str, saved: Any, now: Any) -> bool:
        return bool(saved == now)

    def remedy(self, checkpoint: Checkpoint, is_data: bool) -> str:
        if is_data:
            return "Restore it, or set ignore_data_skip=True to go on in another data order."
        return "Restore it, or load the checkpoint as a model and start a new run in another output_dir."

    def _source(self) -> dict[str, str]:
        """A script may also load what the run has saved, or a local copy of a Hub model, so only like meets like."""
        name = str(transformers_model(self._trainer.model).config.name_or_path)
        if not (source := Path(name)).is_dir():
            return {"the model's name on the Hub": name} if model_folder(name) else {}
        output = Path(self._trainer.args.output_dir).resolve()
        is_own = (source / MANIFEST).exists() or source.resolve().is_relative_to(output)
        weights = [] if is_own or not name else weight_files(source)
        return {"the fingerprint of the model's files": files_digest(weights)} if weights else {}

    def _check_same(
        self, checkpoint: Checkpoint, record: dict[str, Any], models: "ModelIdentity", data: DataIdentity | None
    ) -> None:
        path, manifest = checkpoint.path, checkpoint.manifest
        if not checkpoint.is_resumable:
            raise CheckpointError(
                f"{path} was saved with save_only_model, so it has no optimizer state. Load it with from_pretrained, "
                "and start a new run."
            )
        order = self._difference(manifest["run"], record["run"])
        if order is None and data is not None and manifest.get("data") and data.differs(manifest["data"]):
            order = "the training data has the length that it had, but other samples or another order"
        cause = order or self._difference(manifest.get("settings", {}), record["settings"])
        if cause := cause or models.difference(checkpoint):
            others = [one for one in complete_checkpoints(path.parent) if one.run_id != checkpoint.run_id]
            hint = f" The folder also has another run's {others[-1].path}, which you can name." if others else ""
            remedy = self.remedy(checkpoint, is_data=order is not None)
            raise CheckpointError(f"{path} cannot be resumed: {cause}. {remedy}{hint}")
        if data is not None and not (data.first or data.stored):
            say_once("The training data cannot be read ahead, so its samples are not compared with the checkpoint's.")

    def _difference(self, saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
        """What a checkpoint does not name is not compared."""
        changed = (name for name in ours if name in saved and not self.is_same(name, saved[name], ours[name]))
        return next((f"{name} was {saved[name]}, and is now {ours[name]}" for name in changed), None)


@dataclass(frozen=True)
class ModelIdentity:
    """Its keys are the names that an error gives."""

    settings: dict[str, Any]
    defaults: dict[str, Any]
    frozen: dict[str, str]
    """The first values of each frozen weight."""

    @classmethod
    def of(cls, trained: nn.Module, frozen_models: Sequence[nn.Module], mesh: Mesh) -> "ModelIdentity":
        """Every rank must make this call."""
        models, numbers = {MODEL: trained}, count(1)
        for model in frozen_models:
            is_reward_model = is_classifier(transformers_model(model))
            role = vars(model).get(ROLE) or "the reference model"
            models[f"reward model {next(numbers)}" if is_reward_model else role] = model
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
        keys = {key for key in keys if key.rpartition(".")[2] not in _IGNORED}
        if record["libraries"] is not None:
            keys |= {key for key in (*saved, *self.settings) if key.endswith(_QUANTIZATION)}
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
