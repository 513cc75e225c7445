"""Write the trained model as a stock one, however its weights are sharded. Only the disk may cost a run its weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from seqshard.errors import CheckpointError, first_line
from seqshard.notices import say_once
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.structure import transformers_model
from seqshard.trainer.export.adapter_base import adapters_in
from seqshard.trainer.export.configs import SavedConfigs
from seqshard.trainer.export.dtypes import cast_as_source, write_dtype
from seqshard.trainer.export.extra_weights import add_extra_weights, was_loaded
from seqshard.trainer.export.source import add_source_files, fetch_source, write_json
from seqshard.trainer.output.disk import UNFINISHED, is_disk_error
from seqshard.trainer.output.model_files import new_model
from seqshard.trainer.output.ownership import Ownership
from seqshard.trainer.sharding.base import ShardingStrategy

State = dict[str, Tensor]


class Exporter:
    """Rank 0 writes. A state of None stands for the model's own."""

    def __init__(
        self,
        trainer: transformers.Trainer,
        sharding: ShardingStrategy,
        ownership: Ownership,
        stock_save: Callable[..., None],
        use_cache: bool,
    ) -> None:
        """`stock_save` is transformers' way to write a model. `use_cache` is the config's from before training."""
        self._trainer, self._sharding, self._ownership = trainer, sharding, ownership
        self._stock_save, self._use_cache = stock_save, use_cache
        self.configs = SavedConfigs(trainer)
        self.save_apart: Callable[[State, Path], State] | None = None
        """Writes the weights that a stock model has no place for into a folder, and gives the others."""
        self.keeps_source_dtypes = False
        """Whether a full model's final weights are cast to their source's dtypes. A checkpoint's never are."""
        self.has_written = False
        """Turns true once this rank has the weights, and begins to write them."""
        self._errors: list[Exception] = []
        """Of the save at hand, in the parts that the weights do not depend on."""

    @cached_property
    def source(self) -> Path | None:
        """The folder that the model was loaded from."""
        model = transformers_model(self._trainer.model)
        if (source := fetch_source(model.config)) is None and was_loaded(model):
            say_once(
                f"{model.name_or_path} is neither a folder nor in the Hub's default cache, so the saved model will "
                "lack any files and unused weights that only its source has. Set HF_HUB_CACHE, not cache_dir."
            )
        return source

    def save(self, folder: Path, is_only_copy: bool) -> None:
        """Every rank must make this call. The only copy of some steps goes to a spare folder if `folder` fails."""
        self._check_not_replaced()
        state, trained = self._sharding.gathered(), self._sharding.shapes()
        with raise_on_all_ranks(CheckpointError):
            if self._trainer.args.should_save:
                self._save_final(folder, state, trained, is_only_copy)

    def save_alone(self, folder: Path, gathered: State | None, is_only_copy: bool) -> None:
        """`save` on rank 0, with no collective: from what was `gathered` earlier, or else from its own weights."""
        self._check_not_replaced()
        state = self._sharding.own_state() if gathered is None else gathered
        self._save_final(folder, state, self._sharding.trained(), is_only_copy)

    def save_in_checkpoint(self, folder: Path, name: str) -> None:
        """Every rank must make this call. `name` is what an error calls this model."""
        state, trained = self._sharding.gathered(), self._sharding.shapes()
        with raise_on_all_ranks(CheckpointError):
            if self._trainer.args.should_save:
                self._begin(state, trained)
                with new_model(folder, name) as staging:
                    self._write(staging, state)
                if self._errors:  # no reason to stop training
                    say_once(self._missing_parts("each checkpoint"))

    def _check_not_replaced(self) -> None:
        if self._sharding.is_spread and self._unwrapped() is not self._sharding.model:
            raise CheckpointError(
                f"trainer.model was replaced, as by merge_and_unload, but the weights are held as {self._sharding}, "
                "and only the trained model's can be collected. Save that, then load it in one process and merge it "
                "there."
            )

    def _unwrapped(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    def _begin(self, state: State | None, trained: dict[str, Any]) -> None:
        weights = self._sharding.trained() if state is None else state
        check_finite((entry for entry in weights.items() if entry[0] in trained), self._trainer.state.global_step)
        self._errors, self.has_written = [], True

    def _save_final(self, folder: Path, state: State | None, trained: dict[str, Any], is_only_copy: bool) -> None:
        self._begin(state, trained)
        try:
            with self._ownership.final_model(folder) as staging:
                self._write(staging, state, self.keeps_source_dtypes)
        except (OSError, CheckpointError) as error:
            is_other_disk = error.__cause__ is not None and not folder.is_relative_to(self._ownership.folder)
            if not is_only_copy or not (isinstance(error, OSError) or is_other_disk):
                raise
            with self._ownership.final_model(spare := self._ownership.spare_folder()) as staging:
                self._write(staging, state, self.keeps_source_dtypes)
            raise CheckpointError(
                f"The model cannot be saved in {folder} ({first_line(error)}), so it is saved in {spare}."
            ) from error
        if self._errors:
            raise CheckpointError(self._missing_parts(str(folder))) from self._errors[0]

    def _missing_parts(self, place: str) -> str:
        error = self._errors[0]
        return (
            f"The weights are saved in {place}, but not all that belongs with them ({type(error).__name__}: "
            f"{first_line(error)}). Fix that, and check the folder's config and tokenizer before you use it."
        )

    def _write(self, staging: Path, state: State | None, casts: bool = False) -> None:
        """The weights and the processor, then what only the source had, then what training has changed."""
        model = transformers_model(self._unwrapped())
        if self.save_apart is not None:
            state = self.save_apart(self._trainer.model.state_dict() if state is None else state, staging)
        if (source := self.source) is not None and not source.is_dir():
            say_once(f"{source} is gone, so the saved model lacks any files and unused weights that only it had.")
            source = None
        dtype = None
        if casts and source is not None and not hasattr(model, "peft_config"):
            state = self._trainer.model.state_dict() if state is None else state
            try:
                dtype = cast_as_source(state, model, source, self._sharding.compute_dtype)
            except Exception as error:  # the source's files may have been damaged since
                self._errors.append(error)
        with _cache_restored(model, self._use_cache):
            self._write_weights(staging, model, state)
            self._attempt(partial(write_dtype, staging, dtype))
            if source is not None and was_loaded(model):
                self._attempt(partial(add_extra_weights, source, staging, model))
            if source is not None:
                self._attempt(partial(add_source_files, source, staging, self._trainer.processing_class))
            if (staging / CONFIG_NAME).exists():
                self._attempt(partial(self.configs.complete, staging))
            if source is not None:
                home = Path(str(staging.parent).removesuffix(UNFINISHED))
                for adapter in adapters_in(staging):
                    self._attempt(partial(self.configs.give_base, adapter, home / adapter.relative_to(staging), source))

    def _write_weights(self, staging: Path, model: PreTrainedModel, state: State | None) -> None:
        def save() -> None:
            with generation_config_as_is(model, staging):
                self._stock_save(str(staging), state_dict=state and dict(state))

        with full_structure(self._trainer.model):
            if not self._attempt(save):
                self._salvage(staging, model, self._trainer.model.state_dict() if state is None else state)
        if state and (staging / CONFIG_NAME).exists():
            # save_pretrained has noted the dtype of the shards.
            model.config.dtype = next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
            _write_config(model, staging)

    def _salvage(self, staging: Path, model: PreTrainedModel, state: State) -> None:
        """transformers stops at the first part that it cannot write, and the configs come before the weights."""
        names = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, ADAPTER_SAFE_WEIGHTS_NAME
        if not any((staging / name).exists() for name in names):
            save_torch_state_dict(dict(state), staging, shared_tensors_to_discard=list(model.all_tied_weights_keys))
            _write_config(model, staging)
            if model.can_generate():
                write_json(staging / "generation_config.json", model.generation_config.to_diff_dict())
        if (processor := self._trainer.processing_class) is not None:
            self._attempt(lambda: processor.save_pretrained(staging))

    def _attempt(self, write: Callable[[], Any]) -> bool:
        """An error that is not the disk's is kept until the weights are in place."""
        try:
            write()
        except Exception as error:
            if is_disk_error(error):
                raise
            self._errors.append(error)
            return False
        return True


def check_finite(weights: Iterable[tuple[str, Tensor]], step: int) -> None:
    """A step may overflow a weight although its gradient was finite. A bias may be -inf on purpose."""
    for name, weight in weights:
        if weight.numel() and not weight.detach().max() < torch.inf:
            raise CheckpointError(
                f"{name} is not finite after step {step}, so the model was not saved. Lower the learning rate."
            )


@contextmanager
def _cache_restored(model: PreTrainedModel, use_cache: bool) -> Iterator[None]:
    """Trainer turns use_cache off for training, and the saved model would generate without a KV cache."""
    in_training = getattr(model.config, "use_cache", False)
    model.config.use_cache = in_training or use_cache
    try:
        yield
    finally:
        model.config.use_cache = in_training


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


def _write_config(model: PreTrainedModel, folder: Path) -> None:
    try:
        model.config.to_json_file(folder / "config.json")
    except TypeError:  # transformers has met the same value that JSON cannot hold, and that is reported
        write_json(folder / "config.json", model.config.to_diff_dict())
