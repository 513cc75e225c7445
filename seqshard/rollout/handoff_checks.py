"""Whose state a handoff holds, and whether a decoder may take it. The ranks of an SP group decide that alike."""

import json
import re
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from seqshard.errors import BatchError
from seqshard.mixers.base import LayerState, State
from seqshard.mixers.step import tokens_kept
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.vision.encoder import TEXT
from seqshard.rollout.handoff import Handoff, Rejection, canonical, describe, pack, unpack
from seqshard.rollout.inputs import Prompt, one_for_each
from seqshard.rollout.runner import Runner

# Config entries that change no state, and that differ between a trainer's copy of a model and a server's.
_IRRELEVANT = re.compile(
    r"_.*|output_.*|.*_token_id|.*drop.*|architectures|dtype|id2label|initializer_range|label2id|problem_type"
    r"|return_dict|router_aux_loss_coef|tie_word_embeddings|transformers_version|use_cache"
)
_ALWAYS_EXTENDED = 512


class HandoffWarning(UserWarning):
    """A handoff was damaged or did not fit, so its prompt was computed again."""


class _Verdict(NamedTuple):
    """One rank's. Without a reason, the handoff is good for `length` tokens."""

    reason: str = ""
    message: str = ""
    length: int = 0


def read_handoffs(given: Any, count: int) -> list[Handoff | None]:
    handoffs = list(one_for_each("handoffs", given, count))
    for index, handoff in enumerate(handoffs):
        if not isinstance(handoff, Handoff | None):
            raise BatchError(
                f"handoffs[{index}] is a {type(handoff).__name__}. Pass None, Handoff(data) or Handoff.load(path)."
            )
    return handoffs


def admit(
    runner: Runner, origin: "Origin | None", offers: list[tuple[Prompt, Handoff | None]], reuse_prefix: bool
) -> dict[Prompt, tuple[State, int]]:
    """Each prompt's state, on the host, with the tokens that it covers. The others are left to be prefilled."""
    is_offered = any(handoff is not None for _, handoff in offers)
    if not runner.anyone(is_offered):
        return {}
    template = runner.template()

    opened: dict[int, tuple[State, int]] = {}
    verdicts = {}
    with runner.sync():
        for index, (prompt, handoff) in enumerate(offers):
            if origin is not None and handoff is not None:
                try:
                    opened[index] = origin.open(handoff, prompt, template, reuse_prefix)
                    verdicts[index] = _Verdict(length=opened[index][1])
                except Rejection as rejection:
                    verdicts[index] = _Verdict(rejection.reason, str(rejection))

    handed: dict[Prompt, tuple[State, int]] = {}
    by_rank = from_all_ranks(verdicts, runner.mesh.sp_group)
    with runner.sync():  # a filter may turn the warning into an error
        for index in verdicts:
            verdict = _common({own[index] for own in by_rank})
            if not verdict.reason:
                handed.setdefault(offers[index][0], opened[index])
                continue
            runner.counters.rejections[verdict.reason] += 1
            message = f"The handoff of prompt {index} is not used, because {verdict.message}."
            warnings.warn(f"{message} The prompt is computed here instead.", HandoffWarning, stacklevel=3)
    for prompt, (_, length) in handed.items():
        runner.counters.reused_tokens += length
        runner.counters.prefilled_tokens += len(prompt.tokens) - 1 - length
    return handed


def _common(verdicts: set[_Verdict]) -> _Verdict:
    """One rank's copy may be damaged, and a prefill needs them all."""
    worst = max(verdicts)
    if worst.reason or len(verdicts) == 1:
        return worst
    return _Verdict("prompt", "the ranks of the SP group were given different ones")


class Origin:
    """A model with one version of its weights."""

    def __init__(self, runner: Runner, model_name: Any, weights_version: Any) -> None:
        if isinstance(weights_version, bool) or not isinstance(weights_version, str | int):
            raise BatchError(
                f"weights_version is {weights_version!r}, but a state is right only for the weights that made it. "
                "Pass a string or a whole number that changes whenever they do, such as the optimizer's step."
            )
        if not isinstance(model_name, str | None):
            raise BatchError(f"model_name must be a string or None, not {model_name!r}.")
        # The text decoder's, so that a vision-language model and the same one without its encoder agree.
        config = json.loads(runner.model.config.get_text_config().to_json_string(use_diff=False))
        self._settings = {name: value for name, value in config.items() if not _IRRELEVANT.fullmatch(name)}
        self._name = runner.model.config.name_or_path if model_name is None else model_name
        self._weights_version = str(weights_version)
        self._variant = {"adapters": _active_adapters(runner.model), "quantization": _quantization(runner.model.config)}

    def seal(self, prompt: Prompt, state: State) -> Handoff:
        fields = {
            "model": {"name": self._name, "settings": self._settings, **self._variant},
            "weights_version": self._weights_version,
            "prompt": {
                "tokens": prompt.tokens,
                "media_digest": prompt.media_digest,
                "position_offset": _position_offset(prompt),
                "long_frequencies": list(prompt.long_frequencies),
            },
        }
        return pack(fields, state)

    def open(self, handoff: Handoff, prompt: Prompt, template: State, reuse_prefix: bool) -> tuple[State, int]:
        """The state, and how many of the prompt's tokens it covers. `template` is this model's state of any prompt."""
        header = handoff.header
        try:
            self._check_model(header)
            covered = len(header["prompt"]["tokens"]) - 1
            length = _usable_length(header["prompt"], prompt, reuse_prefix)
            template = template if covered else []
            _check_layers(header["layers"], template, covered)
            state = unpack(handoff, header, template)
        except (KeyError, TypeError, AttributeError) as error:
            raise Rejection("damaged", f"its header is malformed ({error!r})") from None
        return _cut_back(state, covered, length), length

    def _check_model(self, header: dict[str, Any]) -> None:
        name, settings, version = header["model"]["name"], header["model"]["settings"], header["weights_version"]
        if name != self._name:
            raise Rejection(
                "model", f"it is from {name!r}, not {self._name!r} (if they are one model, pass one model_name to both)"
            )
        # Another release of transformers may know more settings, or fewer.
        for key in sorted(settings.keys() & self._settings.keys()):
            if settings[key] != self._settings[key]:
                raise Rejection("model", f"its model has {key}={settings[key]!r}, not {self._settings[key]!r}")
        for key, ours in self._variant.items():
            if (theirs := header["model"][key]) != ours:
                raise Rejection("model", f"its model has {key}={theirs!r}, not {ours!r}")
        if version != self._weights_version:
            raise Rejection("weights", f"it is from weights {version!r}, not {self._weights_version!r}")


def _active_adapters(model: Any) -> list[str]:
    """PEFT's layers have `disable_adapters` as a flag, and transformers' models as a method."""
    layers = (module for module in model.modules() if getattr(module, "disable_adapters", None) is False)
    return sorted({name for layer in layers for name in layer.active_adapters})


def _quantization(config: Any) -> Any:
    """A vision-language model has it in its outer config."""
    return json.loads(config.to_json_string(use_diff=False)).get("quantization_config")


def _position_offset(prompt: Prompt) -> float:
    """What images add to the position of the text that follows them."""
    return prompt.last_position - (len(prompt.tokens) - 1)


def _usable_length(theirs: dict[str, Any], prompt: Prompt, reuse_prefix: bool) -> int:
    # In fp32, a fractional offset is rounded by the prompt's length. The digest covers the fraction.
    is_aligned = abs(theirs["position_offset"] - _position_offset(prompt)) < 0.5
    if theirs["media_digest"] != prompt.media_digest or not is_aligned:
        raise Rejection("prompt", "it was made with other images or videos")
    if theirs["tokens"] == prompt.tokens:
        return len(prompt.tokens) - 1
    if not reuse_prefix:
        raise Rejection("prompt", "it was made for another prompt")
    pairs = list(zip(theirs["tokens"][:-1], prompt.tokens[:-1], strict=False))
    length = next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs))
    if not length:
        raise Rejection("prompt", "its state covers no part of the prompt")
    if len(prompt.tokens) - 1 - length > max(length, _ALWAYS_EXTENDED):
        raise Rejection("prompt", "its state covers so little of the prompt that a sharded prefill is faster")
    if prompt.media is not None and (prompt.media.kinds[length:] != TEXT).any():
        raise Rejection("prompt", "its prompt differs before the last image or video")
    if theirs["long_frequencies"] != list(prompt.long_frequencies):
        raise Rejection("prompt", "its prompt's length gave it other rotary frequencies")
    return length


def _check_layers(theirs: list[Any], template: State, tokens: int) -> None:
    if len(theirs) != len(template):
        raise Rejection("layers", f"it has {len(theirs)} layers, not {len(template)}")
    for number, (layer, own, ours) in enumerate(zip(theirs, template, describe(template), strict=True)):
        for entry in ours["tensors"].values():
            entry["shape"] = list(map(own.mixer.lengths(tokens).get, entry["axes"], entry["shape"]))
        # As text, because to Python a window of 5.0 is one of 5, until it is used as an index.
        if canonical(layer) != canonical(ours):
            raise Rejection("layers", f"its layer {number} is {layer}, but this model needs {ours}")


def _cut_back(state: State, covered: int, length: int) -> State:
    """Recurrent layers never come here with fewer tokens than they cover."""
    if length == covered:
        return state
    axes = ((layer.mixer, axis) for layer in state for name in layer.tensors for axis in layer.mixer.axes[name])
    extents = (mixer.extents[axis] for mixer, axis in axes if axis in mixer.extents)
    if any(tokens_kept(covered // rate, window) < covered // rate for window, rate in extents):
        raise Rejection("prompt", "its sliding windows have moved past the point where the prompts differ")

    def cut(layer: LayerState, name: str) -> Tensor:
        lengths = layer.mixer.lengths(length)
        return layer.tensors[name][tuple(slice(lengths.get(axis)) for axis in layer.mixer.axes[name])]

    return [replace(layer, tensors={name: cut(layer, name) for name in layer.tensors}) for layer in state]
