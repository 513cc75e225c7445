"""Write the trained model as a stock one, however its weights are sharded. Only the disk may cost a run its weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME

from seqshard.errors import CheckpointError, first_line
from seqshard.notices import say_once
from seqshard.parallel.sync import on_first_rank
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.structure import transformers_model
from seqshard.trainer.export.adapter_base import adapters_in
from seqshard.trainer.export.adapter_weights import adapter_state
from seqshard.trainer.export.configs import SavedConfigs
from seqshard.trainer.export.dtypes import SourceDtypes, source_dtypes, write_dtype, write_in_dtypes
from seqshard.trainer.export.extra_weights import add_extra_weights, was_loaded
from seqshard.trainer.export.snapshot import snapshot
from seqshard.trainer.export.source import add_source_files, fetch_source, write_json
from seqshard.trainer.export.weight_files import without_progress_bar, write_weights
from seqshard.trainer.output.disk import UNFINISHED, is_disk_error
from seqshard.trainer.output.model_files import new_model
from seqshard.trainer.output.ownership import Ownership
from seqshard.trainer.sharding.base import ShardingStrategy
from seqshard.trainer.sharding.collect import Weights


class Exporter:
    """Rank 0 writes, and holds the weights of one file at a time."""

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
        self._is_overridden = getattr(stock_save, "__func__", None) is not transformers.Trainer._save
        self.configs = SavedConfigs(trainer)
        self.save_apart: Callable[[Weights, Path], Weights] | None = None
        """Writes the weights that a stock model has no place for into a folder, and gives the others."""
        self.keeps_source_dtypes = False
        """Whether a full model's final weights are cast to their source's dtypes. A checkpoint's never are."""
        self.updates_biases = False
        """Whether training moves the routing biases, which that cast then spares."""
        self.has_written = False
        """Turns true once this rank begins to write the weights."""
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
        self._with_weights(partial(self._save_final, folder, is_only_copy))

    def save_alone(self, folder: Path, kept: Weights | None, is_only_copy: bool) -> None:
        """`save` on rank 0, with no collective: from an earlier `snapshot`, or else from its own weights."""
        self._check_not_replaced()
        self._save_final(folder, is_only_copy, kept or self._sharding.own_weights(self._unwrapped()))

    def save_in_checkpoint(self, folder: Path, name: str) -> None:
        """Every rank must make this call. `name` is what an error calls this model."""

        def save(weights: Weights) -> None:
            self._errors, self.has_written = [], True
            with new_model(folder, name) as staging:
                self._write(staging, weights)
            if self._errors:  # no reason to stop training
                say_once(self._missing_parts("each checkpoint"))

        self._with_weights(save)

    def snapshot(self) -> Weights | None:
        """Every rank must make this call. Rank 0 gets what `save_alone` needs, if the disk has room for that."""
        kept = []

        def keep(weights: Weights) -> None:
            if hasattr(model := self._sharding.model, "peft_config"):
                kept.append(replace(weights, read=adapter_state(model, weights).__getitem__))
                return
            try:
                kept.append(snapshot(weights, self._ownership.folder))
            except OSError as error:
                say_once(
                    f"{self._ownership.folder} cannot hold a copy of the weights ({first_line(error)}), so a fault "
                    "before save_model would lose the steps since the last checkpoint."
                )

        self._sharding.collect(keep)
        return kept[0] if kept else None

    def _with_weights(self, job: Callable[[Weights], None]) -> None:
        """It runs on rank 0. If it fails, all ranks raise."""
        if self._sharding.is_spread:
            self._sharding.collect(job)
        else:
            on_first_rank(lambda: job(self._sharding.own_weights(self._unwrapped())), CheckpointError)

    def _check_not_replaced(self) -> None:
        if self._sharding.is_spread and self._unwrapped() is not self._sharding.model:
            raise CheckpointError(
                f"trainer.model was replaced, as by merge_and_unload, but the weights are held as {self._sharding}, "
                "and only the trained model's can be collected. Save that, then load it in one process and merge it "
                "there."
            )

    def _unwrapped(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    def _save_final(self, folder: Path, is_only_copy: bool, weights: Weights) -> None:
        self._errors, self.has_written = [], True
        try:
            with self._ownership.final_model(folder) as staging:
                self._write(staging, weights, self.keeps_source_dtypes)
        except (OSError, CheckpointError) as error:
            is_other_disk = error.__cause__ is not None and not folder.is_relative_to(self._ownership.folder)
            if not is_only_copy or not (isinstance(error, OSError) or is_other_disk):
                raise
            with self._ownership.final_model(spare := self._ownership.spare_folder()) as staging:
                self._write(staging, weights, self.keeps_source_dtypes)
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

    def _write(self, staging: Path, weights: Weights, casts: bool = False) -> None:
        """The weights and the processor, then what only the source had, then what training has changed."""
        model = transformers_model(self._unwrapped())
        weights = _checked(weights, self._trainer.state.global_step)
        if self.save_apart is not None:
            weights = self.save_apart(weights, staging)
        if (source := self.source) is not None and not source.is_dir():
            say_once(f"{source} is gone, so the saved model lacks any files and unused weights that only it had.")
            source = None
        dtypes = None
        if casts and source is not None and not hasattr(model, "peft_config"):
            try:
                dtypes = source_dtypes(model, source, updated_biases=self.updates_biases)
            except Exception as error:  # the source's files may have been damaged since
                self._errors.append(error)
        with _cache_restored(model, self._use_cache):
            with full_structure(self._trainer.model):
                if hasattr(model, "peft_config"):
                    self._write_adapters(staging, model, weights)
                else:
                    self._write_full_model(staging, model, weights, dtypes)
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

    def _write_adapters(self, staging: Path, model: PreTrainedModel, weights: Weights) -> None:
        state = adapter_state(self._unwrapped(), weights)
        given = self._state_for_subclass(weights) if self._is_overridden else dict(state)
        if not self._save_stock(staging, model, given) and not (staging / ADAPTER_SAFE_WEIGHTS_NAME).exists():
            write_weights(Weights.of(state).only(lambda name: not state[name].is_meta), model, staging, converts=False)
            _salvage_configs(model, staging)

    def _write_full_model(
        self, staging: Path, model: PreTrainedModel, weights: Weights, dtypes: SourceDtypes | None
    ) -> None:
        def write(converts: bool) -> torch.dtype | None:
            writer = partial(write_weights, model=model, folder=staging, converts=converts)
            return write_in_dtypes(writer, weights, dtypes, self._sharding.compute_dtype)

        is_complete = self._save_stock(staging, model, self._state_for_subclass(weights) if self._is_overridden else {})
        if is_complete and getattr(model, "hf_quantizer", None) is not None:
            return  # transformers has written the weights too, as their quantiser gives them
        try:
            dtype = None if self._is_overridden and is_complete else write(converts=True)
        except Exception as error:
            if is_disk_error(error) or isinstance(error, CheckpointError):
                raise
            self._errors.append(error)
            dtype = write(converts=False)
        # save_pretrained has noted the dtype of the shards.
        parameters = (one for one in weights.layout.values() if isinstance(one, nn.Parameter))
        model.config.dtype = next(one.dtype for one in parameters if one.is_floating_point())
        if not is_complete:
            _salvage_configs(model, staging)
        elif (staging / CONFIG_NAME).exists():
            _write_config(model, staging)
        self._attempt(partial(write_dtype, staging, dtype))

    def _state_for_subclass(self, weights: Weights) -> dict[str, Tensor] | None:
        """Its own `_save` may change or replace the weights, and so has to write them. None stands for the model's."""
        say_once(f"{type(self._trainer).__name__} overrides _save, so rank 0 holds all that it saves at once.")
        state = weights.state()  # which also checks them
        return state if self._sharding.is_spread or self.save_apart is not None else None

    def _save_stock(self, staging: Path, model: PreTrainedModel, state: dict[str, Tensor] | None) -> bool:
        """The configs, `state` and the processor. transformers stops at the first part that it cannot write."""

        def save() -> None:
            with generation_config_as_is(model, staging), without_progress_bar():
                self._stock_save(str(staging), state_dict=state)

        if not (is_complete := self._attempt(save)) and (processor := self._trainer.processing_class) is not None:
            self._attempt(lambda: processor.save_pretrained(staging))
        return is_complete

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


def _checked(weights: Weights, step: int) -> Weights:
    def read(name: str) -> Tensor:
        weight = weights.read(name)
        check_finite([(name, weight)] if weights.layout[name].requires_grad else [], step)
        return weight

    return replace(weights, read=read)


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


def _salvage_configs(model: PreTrainedModel, folder: Path) -> None:
    _write_config(model, folder)
    if model.can_generate() and not (path := folder / "generation_config.json").exists():
        write_json(path, model.generation_config.to_diff_dict())


def _write_config(model: PreTrainedModel, folder: Path) -> None:
    try:
        model.config.to_json_file(folder / "config.json")
    except TypeError:  # transformers has met the same value that JSON cannot hold, and that is reported
        write_json(folder / "config.json", model.config.to_diff_dict())
