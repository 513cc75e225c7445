"""Bring the trained weights to an outside engine, from any sharding. Rank 0 holds a few of them at a time."""

import re
from collections.abc import Iterator
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from seqshard.errors import EngineError
from seqshard.parallel.sync import from_first_rank, on_first_rank, raise_on_all_ranks
from seqshard.patches.batch import vision_of
from seqshard.patches.structure import is_packed, output_vocabulary, transformers_model
from seqshard.rollout import Engine, VLLMEngine
from seqshard.rollout.engine import Adapter, PolicyWeights
from seqshard.trainer.export.merged_weights import merged_weights
from seqshard.trainer.export.weight_files import StoredWeights, converted_together, renamed
from seqshard.trainer.methods.adapter_copy import is_copy
from seqshard.trainer.methods.frozen import TrainedModel
from seqshard.trainer.methods.value_head import is_value_head
from seqshard.trainer.sharding.collect import Weights
from seqshard.trainer.trainer import Trainer

_PROBE, _PROBE_TOKENS = "Once upon a time", 32
_MISMATCH, _QUANTISED_MISMATCH = 0.5, 1.5
"""In nats for each token. Rounding to bf16 gives hundredths, and a 4-bit base tenths."""
# LoraConfig's settings that vLLM refuses or ignores. Other starts change the base weights.
_NOT_IN_ADAPTER = (
    *("modules_to_save", "trainable_token_indices", "use_dora", "lora_bias", "use_qalora", "use_bdlora"),
    *("alora_invocation_tokens", "layer_replication"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica")
_PEFT_PREFIX, _AFTER_LAYER = "base_model.model.", r"\.(?:base_layer|lora_\w+)\b"
_LAYER = re.compile(rf"^.*?(?={_AFTER_LAYER})")


def push_weights(trainer: Trainer, engine: Engine, version: int, is_first: bool = False) -> None:
    """Every rank must make this call. The first of a `train` or `evaluate` takes the server over, and checks it."""
    if not isinstance(engine, VLLMEngine):
        _update(trainer, engine, version)
        return
    if is_first:
        engine.close()
    try:
        engine.expect(from_first_rank(_update(trainer, engine, version)))
        if is_first:
            _check_same_model(trainer, engine)
    except BaseException:
        engine.close()  # a rollout in the background may be waiting for a server that stays paused
        raise


def _update(trainer: Trainer, engine: Engine, version: int) -> Any:
    """Gives rank 0 what the engine does."""
    model, outcome = trainer.sharding.model, dict[str, Any]()
    is_adapted = hasattr(model, "peft_config")

    def send(weights: Weights) -> None:
        weights = weights.only(lambda name: not (is_value_head(name) or is_copy(name)))
        adapter = _adapter(trainer, weights) if is_adapted else None
        read = partial(_checkpoint_weights, model, weights)
        policy = PolicyWeights(read, adapter, trainer.mesh.device, Path(str(trainer.args.output_dir)))
        try:
            outcome["result"] = engine.update_weights(policy, version)
        except EngineError as error:  # which `collect` would hand to the other ranks as a failed save
            outcome["error"] = error

    trainer.sharding.collect(send, with_base=is_adapted and not _is_quantised(model))
    with raise_on_all_ranks(EngineError):
        if "error" in outcome:
            raise outcome["error"]
    return outcome.get("result")


def _is_quantised(model: Any) -> bool:
    return any(map(is_packed, model.modules())) or getattr(transformers_model(model), "hf_quantizer", None) is not None


def _checkpoint_weights(model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """What cannot be sent is refused here, before the engine touches its weights."""
    inner = transformers_model(model)
    if _is_quantised(model):
        raise EngineError(
            "The model is quantised, so only its adapter can go to the engine. Train a plain LoRA adapter and set "
            "weights to adapter, or train without quantization."
        )
    if hasattr(model, "peft_config"):
        weights = _tied_again(merged_weights(model, weights), inner.all_tied_weights_keys)
    stored = StoredWeights(weights, inner)
    return ((_in_full_model(inner, name), one) for group in stored.sizes for name, one in stored.read(group).items())


def _in_full_model(inner: Any, name: str) -> str:
    """An engine serves all of Qwen-Omni, of which only the thinker trains."""
    return "thinker." + name.removeprefix("thinker.") if inner.config.model_type.endswith("_thinker") else name


def _tied_again(weights: Weights, tied: dict[str, str]) -> Weights:
    """An engine ties what the config does, and would ignore the head's own values."""
    layout = dict(weights.layout)
    for name, source in tied.items():
        if name in layout and source in layout and layout[name] is not layout[source]:
            if not torch.equal(weights.read(name).float(), weights.read(source).float()):
                raise EngineError(
                    f"The adapter changes {name} and {source} apart, but the engine holds them as one weight. Leave "
                    "both out of the adapter, or set ensure_weight_tying in its config."
                )
            layout[name] = layout[source]
    return Weights(layout, weights.read)


def _adapter(trainer: Trainer, weights: Weights) -> Adapter:
    from peft import get_peft_model_state_dict

    model: Any = trainer.sharding.model
    name, *others = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    config, own = model.peft_config[name], weights.only(lambda weight: name in weight.split("."))

    inner = transformers_model(model)

    def save(folder: Path) -> None:
        state = get_peft_model_state_dict(model, own.state(), name, save_embedding_layers=False)
        # vLLM finds a layer by its name in the checkpoint, and says nothing if there is none.
        stored = renamed(inner, set(map(_base_weight, state)))
        layers = {key: _in_full_model(inner, stored[_base_weight(key)]).removesuffix(".weight") for key in state}
        # Copies, because tied matrices would share their memory.
        state = {_LAYER.sub(_PEFT_PREFIX + layers[key], key): one.clone() for key, one in state.items()}
        save_file(state, folder / ADAPTER_SAFE_WEIGHTS_NAME)
        _with_exact_patterns(model, name, layers).save_pretrained(folder)

    fused = [(path, one.parameter_name) for path, one in model.named_modules() if hasattr(one, "parameter_name")]
    trained = [one for one, weight in weights.layout.items() if weight.requires_grad and one not in own.layout]
    if others or config.peft_type != "LORA":
        return Adapter(save, obstacle="is not a single LoRA adapter")
    if setting := next((one for one in _NOT_IN_ADAPTER if getattr(config, one, None)), None):
        return Adapter(save, obstacle=f"has {setting}")
    if config.init_lora_weights not in _PLAIN_STARTS or trained or trainer._bias_update is not None:
        return Adapter(save, obstacle="leaves the base weights changed too")
    if any(".lora_embedding_" in one or ".lm_head." in one for one in own.layout):
        return Adapter(save, obstacle="changes the embeddings or the head")
    if converted_together(inner, map(_base_weight, own.layout)):
        return Adapter(save, obstacle="is on a weight that the checkpoint holds in another layout")
    # vLLM tells the two matrices of a layer's experts by how PEFT has nested their wrappers.
    places = {path: "gate_up_proj" if path.endswith(".base_layer") else "down_proj" for path, _ in fused}
    experts = {path.removesuffix(".base_layer") for path in places}
    if dict(fused) != places or len(places) != 2 * len(experts) or not all(one.endswith(".experts") for one in experts):
        return Adapter(save, obstacle="has other target_parameters than the experts' gate_up_proj and down_proj")
    return Adapter(save, max([config.r, *config.rank_pattern.values()]), bool(fused))


def _with_exact_patterns(model: Any, adapter: str, layers: dict[str, str]) -> Any:
    """The adapter's config. `layers` has the stored name of each weight's layer.

    vLLM would try the patterns on those names, and in the file's sorted order, and so scale some layers otherwise.
    """
    config = copy(model.peft_config[adapter])
    if config.peft_type == "LORA" and (config.rank_pattern or config.alpha_pattern):
        config.rank_pattern, config.alpha_pattern = {}, {}
        for key in filter(re.compile(r"\.lora_(embedding_)?A\b").search, layers):
            layer = model.get_submodule(key.rpartition(".lora_")[0])
            exact = re.escape(".".join(filter(None, [layers[key], getattr(layer, "parameter_name", None)])))
            config.rank_pattern[exact], config.alpha_pattern[exact] = layer.r[adapter], layer.lora_alpha[adapter]
    return config


def _base_weight(name: str) -> str:
    """For one of an adapter's weights."""
    return re.split(_AFTER_LAYER, name)[0].removeprefix(_PEFT_PREFIX) + ".weight"


def _check_same_model(trainer: Trainer, engine: VLLMEngine) -> None:
    """Weights of the right shapes load into a server with another config, and an adapter onto any base."""
    inner, processor = transformers_model(trainer.model), trainer.processing_class
    prompt = getattr(processor, "tokenizer", processor)(_PROBE).input_ids  # type: ignore[misc]
    placeholders = vision.placeholders if (vision := vision_of(inner)) else ()
    suppressed = [one for one in placeholders if one < output_vocabulary(inner.config)]
    sampling = partial(engine.generate, max_new_tokens=_PROBE_TOKENS, stop_tokens=(), suppress_tokens=suppressed)
    ((sample,),) = on_first_rank(lambda: sampling([prompt]), EngineError)
    mismatch = torch.inf
    if max(sample.tokens) < output_vocabulary(inner.config):
        inputs = trainer._inference_inputs({"input_ids": torch.tensor([prompt + sample.tokens])})
        ours = TrainedModel(trainer.model)(inputs | {"output_log_probs": True}).log_probs[0, len(prompt) - 1 : -1]
        mismatch = from_first_rank((ours.cpu() - torch.tensor(sample.log_probs)).abs().mean().item())
    limit = engine.max_mismatch or (_QUANTISED_MISMATCH if _is_quantised(inner) else _MISMATCH)
    if not mismatch <= limit:
        raise EngineError(
            f"The vLLM server at {engine.url} serves another model: with the trainer's weights its log-probs are off "
            f"by {mismatch:.2f} on average. Start it with {inner.config.name_or_path or 'the trained model'}, and give "
            "it any change of the config in --hf-overrides. If only quantization differs, raise max_mismatch."
        )
