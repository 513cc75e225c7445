"""The part of `Trainer` that writes the trained model as a stock one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import save_torch_state_dict
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from seqshard.errors import CheckpointError, first_line
from seqshard.notices import say_once
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.parallelize import transformers_model
from seqshard.patches.pipeline.stage import full_structure
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.export.extra_weights import add_extra_weights, was_loaded
from seqshard.trainer.export.source import add_source_files, fetch_source, write_json
from seqshard.trainer.sharding.base import Weights


@contextmanager
def generation_config_as_is(model: PreTrainedModel, folder: Path) -> Iterator[None]:
    """Around `save_pretrained`, which refuses settings that loading accepts, such as a temperature without sampling."""
    if (own := getattr(model, "generation_config", None)) is None:
        yield
        return
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
        if (path := folder / "generation_config.json").exists():
            own.to_json_file(path, keys_to_pop=["compile_config"])


class ExportingTrainer(transformers.Trainer):
    mesh: Mesh
    _weights: Weights
    _write_errors: list[Exception]
    """Of the save at hand, in the parts that the weights do not depend on."""

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        self._used_cache = getattr(getattr(model, "config", None), "use_cache", True)
        super().__init__(model, *args, **kwargs)

    @cached_property
    def _source(self) -> Path | None:
        model = transformers_model(self.model)
        if (source := fetch_source(model.config)) is None and was_loaded(model):
            say_once(
                f"{model.name_or_path} is neither a folder nor in the Hub's default cache, so the saved model will "
                "lack any files and unused weights that only its source has. Set HF_HUB_CACHE, not cache_dir."
            )
        return source

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.should_save:
            _ = self._source  # hours from now, the name may stand for another commit, or the Hub be out of reach
        return super().train(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A stock model or PEFT adapter, with its processor and whatever else its source had."""
        self._save_final(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_final(self, folder: Path) -> None:
        self._check_not_replaced()
        self._export(folder)

    def _check_not_replaced(self) -> None:
        current = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self._weights.is_spread and current is not self._weights.model:
            raise CheckpointError(
                f"trainer.model was replaced, as by merge_and_unload, but the weights are held as {self._weights}, and "
                "only the trained model's can be collected. Save that, then load it in one process and merge it there."
            )

    def _export(self, folder: Path, name: str | None = None) -> None:
        """Gather the full model on rank 0, which writes it. `name` is what an error calls a checkpoint's model."""
        state, trained = self._weights.gathered(), self._weights.shapes()
        with raise_on_all_ranks(CheckpointError):
            if self.args.should_save:
                self._write_export(folder, state, trained, name)

    def _export_alone(self, folder: Path, gathered: dict[str, torch.Tensor] | None) -> None:
        """On rank 0, with no collective: from what was `gathered` earlier, or else from its own weights."""
        self._check_not_replaced()
        state = self._weights.own_state() if gathered is None else gathered
        self._write_export(folder, state, self._weights.trained(), None)

    def _write_export(
        self, folder: Path, state: dict[str, torch.Tensor] | None, trained: dict[str, Any], name: str | None
    ) -> None:
        weights = self._weights.trained() if state is None else state
        self._check_finite(entry for entry in weights.items() if entry[0] in trained)
        self._write_errors = []
        self._place_model(folder, state, name)
        if self._write_errors:
            error = self._write_errors[0]
            message = (
                f"The weights are saved in {folder}, but not all that belongs with them ({type(error).__name__}: "
                f"{first_line(error)}). Fix that, and check the folder's config and tokenizer before you use it."
            )
            if name is None:
                raise CheckpointError(message) from error
            say_once(message.replace(str(folder), "each checkpoint", 1))  # no reason to stop training

    def _place_model(self, folder: Path, state: dict[str, torch.Tensor] | None, name: str | None) -> None:
        # Trainer turns use_cache off for training, and the saved model would generate without a KV cache.
        config = transformers_model(self.model).config
        in_training = getattr(config, "use_cache", False)
        config.use_cache = in_training or self._used_cache
        try:
            with self._new_model(folder, name) as staging:
                self._write_model(staging, state)
        finally:
            config.use_cache = in_training

    def _new_model(self, folder: Path, name: str | None = None) -> AbstractContextManager[Path]:
        return folders.new_model(folder, name)

    def _check_finite(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """A step may overflow a weight although its gradient was finite. A bias may be -inf on purpose."""
        for name, weight in weights:
            if weight.numel() and not weight.detach().max() < torch.inf:
                raise CheckpointError(
                    f"{name} is not finite after step {self.state.global_step}, so the model was not saved. "
                    "Lower the learning rate."
                )

    def _write_model(self, folder: Path, state: dict[str, torch.Tensor] | None) -> None:
        model = transformers_model(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        dtype = state and next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())

        def save() -> None:
            with generation_config_as_is(model, folder):
                self._save(str(folder), state_dict=state and dict(state))

        with full_structure(self.model):
            if not self._attempt(folder, save):
                self._salvage(folder, model, self.model.state_dict() if state is None else state)
        if dtype and (folder / "config.json").exists():
            # save_pretrained has noted the dtype of the shards.
            model.config.dtype = dtype
            _write_config(model, folder)
        if (source := self._source) is None:
            return
        if not source.is_dir():
            say_once(f"{source} is gone, so the saved model lacks any files and unused weights that only it had.")
            return
        self._attempt(folder, lambda: add_extra_weights(source, folder, model))
        self._attempt(folder, lambda: add_source_files(source, folder, self.processing_class))

    def _attempt(self, folder: Path, write: Callable[[], Any]) -> bool:
        """Only the disk may cost a run its weights."""
        try:
            write()
        except Exception as error:
            if _is_disk_error(error, folder):
                raise
            self._write_errors.append(error)
            return False
        return True

    def _salvage(self, folder: Path, model: PreTrainedModel, state: dict[str, torch.Tensor]) -> None:
        """`_save` stops at the first part that it cannot write, and the configs come before the weights."""
        names = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, ADAPTER_SAFE_WEIGHTS_NAME
        if not any((folder / name).exists() for name in names):
            tied = list(model.all_tied_weights_keys)
            save_torch_state_dict(dict(state), folder, shared_tensors_to_discard=tied)
            _write_config(model, folder)
            if model.can_generate():
                write_json(folder / "generation_config.json", model.generation_config.to_diff_dict())
        if self.processing_class is not None:
            self._attempt(folder, lambda: self.processing_class.save_pretrained(folder))


def _is_disk_error(error: Exception, folder: Path) -> bool:
    try:
        with folders.writing(folder):
            raise error
    except Exception as explained:
        return explained is not error


def _write_config(model: PreTrainedModel, folder: Path) -> None:
    try:
        model.config.to_json_file(folder / "config.json")
    except TypeError:  # `_save` has met the same value that JSON cannot hold, and that is reported
        write_json(folder / "config.json", model.config.to_diff_dict())
