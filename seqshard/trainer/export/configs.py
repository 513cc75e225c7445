"""Make the saved configs say what was trained: the stop tokens and the context length."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from seqshard.data.stop_tokens import end_of_turn_ids, token_list
from seqshard.notices import say_once
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.state import patch_of
from seqshard.patches.structure import transformers_model
from seqshard.trainer.context_length import context_length, raise_limit, scalings
from seqshard.trainer.export import adapter_base
from seqshard.trainer.export.source import read_json, write_json

_KEY = "trained_on"


@dataclass
class TrainedOn:
    """What the batches of a run have held so far, also before it was resumed."""

    turn_ends: list[int] = field(default_factory=list)
    longest_document: int = 0
    was_checked: bool = True
    """Not if the run began before recipes checked the documents' length and stop tokens."""

    @classmethod
    def of(cls, manifest: dict[str, Any]) -> "TrainedOn":
        return cls(**manifest.get(_KEY, {"was_checked": False}))

    def record(self) -> dict[str, Any]:
        """A manifest's entry."""
        return {_KEY: asdict(self)}


class SavedConfigs:
    """Only the files get the new context length, so that the model in memory can still resume its checkpoints."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer, self._patch = trainer, patch_of(transformers_model(trainer.model))
        self.trained_on = TrainedOn()
        """A second call of `train` goes on with the same weights, and so with this."""
        self.adapter_base_config: PreTrainedConfig | None = None
        """The source's config with a recipe's changes, if it has any."""
        self.is_pushing = False
        self._turn_ends: list[int] = []
        """The tokens at which the chat template ends an assistant's turn."""

    @property
    def _model(self) -> PreTrainedModel:
        return transformers_model(self._trainer.model)

    @property
    def _processor(self) -> Any:
        """The one that Trainer saves."""
        own = self._trainer.processing_class
        return getattr(self._trainer.data_collator, "tokenizer", None) if own is None else own

    def start_run(self, manifest: dict[str, Any] | None) -> None:
        """`manifest` is the resumed checkpoint's. A script may have changed the template since its last run."""
        self._turn_ends = end_of_turn_ids(self._processor)
        if manifest is not None:
            self.trained_on = TrainedOn.of(manifest)

    def note_batch(self, batch: Any, longest_document: int) -> None:
        """For a training batch that is still on the host. A script's data is tokens, so only they show a chat."""
        seen = self.trained_on
        seen.longest_document = max(seen.longest_document, longest_document)
        unseen = [token for token in self._turn_ends if token not in seen.turn_ends]
        if unseen and isinstance(ids := batch.get("input_ids"), Tensor) and not self._has_seen_chats():
            if isinstance(mask := batch.get("attention_mask"), Tensor) and mask.shape == ids.shape:
                ids = ids[mask.bool()]
            seen.turn_ends += [token for token in unseen if (ids == token).any()]

    def gather(self) -> None:
        """Give each rank what all have noted. Every rank must make this call."""
        everyone = from_all_ranks(seen := self.trained_on)
        seen.turn_ends = sorted({token for theirs in everyone for token in theirs.turn_ends})
        seen.longest_document = max(theirs.longest_document for theirs in everyone)

    def update_model(self) -> None:
        """So that the model in memory also stops where it has learned to."""
        if (settings := getattr(self._model, "generation_config", None)) is not None:
            settings.eos_token_id = _with_tokens(settings.eos_token_id, self._learned_stops())

    def complete(self, folder: Path) -> None:
        """For a folder with a full model, such as the merged one."""
        model, longest = self._model, self.trained_on.longest_document
        if (path := folder / GENERATION_CONFIG_NAME).exists():
            # transformers' Trainer has put the tokenizer's EOS into the model's own generation config.
            own, settings = getattr(model, "generation_config", None), read_json(path)
            stops = [*token_list(own and own.eos_token_id), *self._learned_stops()]
            if (ids := _with_tokens(old := settings.get("eos_token_id"), stops)) != old:
                write_json(path, settings | {"eos_token_id": ids})
        limit = context_length(model.config) if self._patch.position_limit is None else None
        if limit is not None and longest > limit and "dynamic" not in scalings(model.config):
            raise_limit(config := adapter_base.config_in(folder, model.config), longest)
            config.save_pretrained(folder)
            say_once(
                f"The model was made for {limit:,} tokens and has been trained on longer documents, so the saved "
                "max_position_embeddings is the longest one's length. Its RoPE is as it was in training."
            )

    def give_base(self, adapter: Path, destination: Path, source: Path) -> None:
        """An adapter is loaded with its base's configs, so it gets a base of its own if the source's would be wrong."""
        adapter_base.note_quantization(adapter, (model := self._model).config, source)
        if "thinker_config" in read_json(source / CONFIG_NAME) and not hasattr(model.config, "thinker_config"):
            say_once(
                f"This adapter is the thinker's: load it on a {type(model).__name__}, or on the full model's "
                ".thinker. The full model's own class would find none of its weights. A merged model loads as either."
            )
        config = self.adapter_base_config or adapter_base.with_positions_of(model.config, source)
        lacks_stops = model.can_generate() and not set(self._learned_stops()) <= adapter_base.stop_tokens(source)
        is_borrowed = source.name.startswith(adapter_base.PREFIX)  # it would go when the adapter that has it does
        if config is None and not lacks_stops and not is_borrowed:
            return
        lacking = "stop tokens" if config is None and lacks_stops else "config"
        if self._trainer.args.push_to_hub or self.is_pushing or not adapter_base.can_link(adapter, source):
            say_once(
                f"This adapter will be loaded with its base model's {lacking}, which this run has changed. Merge it "
                "with merge_and_unload(), and save or push that model."
            )
            return
        self.complete(adapter_base.write(adapter, destination, source, config))
        say_once(
            f"The adapter needs this run's {lacking}, so it names {adapter_base.PREFIX}*/ in its own folder as its "
            "base model, which links to the source's weights. To use it elsewhere, merge it: docs/recipes.md."
        )

    def _has_seen_chats(self) -> bool:
        """Plain text also ends in the tokenizer's EOS."""
        eos = getattr(getattr(self._processor, "tokenizer", self._processor), "eos_token_id", None)
        return any(token != eos for token in self.trained_on.turn_ends)

    def _learned_stops(self) -> list[int]:
        seen = self.trained_on.turn_ends
        return list(dict.fromkeys([*self._turn_ends, *seen])) if self._has_seen_chats() else seen


def _with_tokens(ids: Any, tokens: list[int]) -> Any:
    """A config's `eos_token_id`, which stays as it is if it has them all."""
    more = [token for token in dict.fromkeys(tokens) if token not in token_list(ids)]
    return [*token_list(ids), *more] if more else ids
