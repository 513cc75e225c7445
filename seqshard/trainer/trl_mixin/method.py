"""What `Trainer` does around TRL's own loss, and all that its DPO, KTO and Reward trainers need."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import datasets
import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import operations
from torch import nn
from transformers import TrainingArguments, set_seed

from seqshard.errors import BatchError, CheckpointError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.state import shadowed
from seqshard.patches.structure import is_classifier, transformers_model
from seqshard.trainer.checkpoints.data_identity import DataIdentity
from seqshard.trainer.dataloader import empty_batch, trainer_loader
from seqshard.trainer.methods.frozen import FrozenModel
from seqshard.trainer.metrics import Mean
from seqshard.trainer.sharding.select import prepare_deepspeed
from seqshard.trainer.trl_mixin.calls import ModelCalls

_REFERENCE_COLUMNS = {
    "DPOTrainer": ("ref_chosen_logps", "ref_rejected_logps"),
    "KTOTrainer": ("ref_logps", "ref_KL_logps"),
}
# They change no step, so a resumed run may have others.
_FREE_SETTINGS = (
    *("activation_offloading", "chat_template_path", "dataset_num_proc", "ds3_", "log_", "model_init_kwargs"),
    *("num_completions_to_print", "num_generations_eval", "pad_to_multiple_of", "padding_free"),
    *("precompute_ref_batch_size", "trust_remote_code", "vllm_"),
)


class TRLMethod:
    """`base` is TRL's class. Its module's helpers are replaced only while this trainer's code runs."""

    def __init__(self, trainer: Any, base: type, mesh: Mesh) -> None:
        self._trainer, self._mesh, self.name = trainer, mesh, base.__name__
        self._module = sys.modules[base.__module__]
        self._frozen: list[FrozenModel] = []
        self._while_built = ExitStack()
        self._postponed: dict[int, tuple[str, int]] = {}
        if mesh.pp_size > 1:
            raise ValueError(
                f"TRL's {self.name} needs each model's output on every rank, which at pp > 1 only the last stage has. "
                "Use pp=1 with FSDP2 or ZeRO-3, or seqshard's own trainers (docs/rl.md)."
            )

    # Set-up.

    @contextmanager
    def building(self, arguments: Iterable[Any]) -> Iterator[None]:
        """Around TRL's `__init__`, which would patch, wrap and run the models before they are parallelized."""
        trainer = self._trainer
        for args in arguments:
            if isinstance(args, TrainingArguments):  # TRL may load the model
                prepare_deepspeed(args)
        if self.name == "KTOTrainer":
            trainer._prepare_dataset = partial(self._prepare_for_all_replicas, trainer._prepare_dataset)
        helpers = () if self.name == "RewardTrainer" else ("add_fused_lm_head", "prepare_deepspeed", "prepare_fsdp")
        unchanged = dict.fromkeys(helpers, _as_it_is)
        with self._while_built, self._replacing(unchanged), shadowed(trainer, "_precompute_ref_logps", self._postpone):
            yield
        set_seed(trainer.args.seed)  # TRL may have given each process its own

    def configure(self) -> None:
        """Within TRL's `__init__`, as soon as there is an `Accelerator`."""
        self._while_built.enter_context(shadowed(self._trainer.accelerator, "prepare_model", _as_it_is))

    def attach(self, record: Callable[..., None]) -> None:
        """Once the trained model is parallelized, and has its sharding strategy."""
        trainer, args = self._trainer, self._trainer.args
        self._calls = ModelCalls(
            self._mesh,
            trainer.accelerator,
            record,
            has_pairs=self.name in ("DPOTrainer", "RewardTrainer"),
            temperature=getattr(args, "temperature", 1.0),
            wants_summaries=self.name in _REFERENCE_COLUMNS,
            wants_squares=getattr(args, "use_weighting", False),
        )
        if self.name != "RewardTrainer" and trainer.ref_model is not None:
            self._frozen.append(FrozenModel(trainer.ref_model, trainer))
        if self._postponed:
            self._precompute_all()

    def _prepare_for_all_replicas(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """KTO's KL term pairs each prompt with its neighbour's completion within a micro-batch."""
        with self._full_batch_sizes(
            next(one for one in (*args, *kwargs.values()) if isinstance(one, TrainingArguments))
        ):
            return prepare(*args, **kwargs)

    # Precomputed reference log-probs. TRL's own pass would give the ranks of an SP group different batches.

    def _postpone(self, dataset: Any, name: str, batch_size: int) -> Any:
        self._postponed[id(dataset)] = name, batch_size
        return dataset

    def _precompute_all(self) -> None:
        trainer, data = self._trainer, self._trainer.train_dataset
        trainer._precompute_ref_logps = self._precompute
        # On another mesh the log-probs round otherwise, so a resumed run compares the weights that gave them.
        trainer.checkpointer.identity.data = lambda: DataIdentity.of(data)

        def computed(dataset: Any) -> Any:
            if isinstance(dataset, dict):
                return {name: computed(part) for name, part in dataset.items()}
            return None if dataset is None else self._precompute(dataset, *self._postponed[id(dataset)])

        trainer.train_dataset, trainer.eval_dataset = computed(data), computed(trainer.eval_dataset)

    def _precompute(self, dataset: Any, name: str, batch_size: int) -> datasets.Dataset:
        if not isinstance(dataset, datasets.Dataset):
            raise ValueError(
                f"The {name} data is a stream, which cannot store log-probs. Unset precompute_ref_log_probs."
            )
        trainer, results = self._trainer, []
        with shadowed(trainer.args, "dataloader_drop_last", False):
            batches = iter(self.loader(dataset, trainer.data_collator, None, batch_size))
        model = trainer.model if trainer.ref_model is None else trainer.ref_model
        with trainer.sharding.evaluating(), self.running(), shadowed(self._calls, "is_reference", True):
            while drawn := self.draw(batches, 1):
                results.append(trainer.compute_ref_log_probs(model, trainer._prepare_inputs(drawn[0])))
        for column, parts in zip(_REFERENCE_COLUMNS[self.name], zip(*results, strict=True), strict=False):
            if parts[0] is not None:
                dataset = dataset.add_column(column, torch.cat(parts).float().cpu().numpy())
        return dataset

    # A run.

    def settings(self) -> dict[str, Any]:
        """Those that a resumed run must share."""
        trainer, stock = self._trainer, {field.name for field in dataclasses.fields(TrainingArguments)}
        names = (field.name for field in dataclasses.fields(trainer.args) if field.name not in stock)
        settings = {name: getattr(trainer.args, name) for name in names if not name.startswith(_FREE_SETTINGS)}
        if self._postponed:
            settings["the fingerprint of the precomputed log-probs' model"] = trainer._precompute_model_hash
        return json.loads(json.dumps(settings | {"TRL's trainer": self.name}, default=lambda _: None))

    def check_can_resume(self) -> None:
        if getattr(self._trainer.args, "sync_ref_model", False):
            raise CheckpointError(
                "With sync_ref_model the reference changes, and a checkpoint does not hold it. Load the checkpoint as "
                "a model, and start a new run."
            )

    def can_save(self) -> bool:
        return True

    def loader(self, dataset: Any, collator: Any, sampler: Any, batch_size: int) -> Any:
        """Each rank gets the batches of all replicas."""
        one_replica = dataclasses.replace(self._mesh, dp_rank=0, dp_size=1)
        size = batch_size * self._mesh.dp_size
        return trainer_loader(dataset, collator, sampler, size, one_replica, self._trainer.args)

    @staticmethod
    def draw(source: Iterator[Any], count: int) -> list[Any]:
        with raise_on_all_ranks(BatchError):
            return list(islice(source, count))

    def warm_up(self, model: nn.Module) -> None:
        """A forward and a backward of no token."""
        batch = self._trainer._prepare_input(empty_batch())
        if is_classifier(transformers_model(self._trainer.model)):
            model(input_ids=batch["input_ids"]).logits.sum().backward()
        else:
            model(**batch).loss.backward()

    def training(self) -> Any:
        return self.running()

    def mean_loss(self, dataloader: Any, after_batch: Callable[[], None]) -> Mean:
        """As in transformers, a batch counts by its samples."""
        trainer, source, total, samples = self._trainer, iter(dataloader), 0.0, 0
        while drawn := self.draw(source, 1):
            (batch,) = drawn
            size = len(batch if isinstance(batch, list) else batch["input_ids"])
            with self.running():
                loss, _, _ = trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)
            total, samples = total + size * loss.item(), samples + size
            after_batch()
        if not samples:
            raise ValueError("The evaluation data gives no batch, so it has no loss. Check max_length.")
        return Mean(total, samples)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this, TRL's code sees one process, and its calls of the models are distributed."""
        trainer = self._trainer
        with ExitStack() as stack:
            for context in (
                # accelerate's gathers go by this. The shared state must stay true, as others copy from it.
                shadowed(operations, "PartialState", partial(_OneProcessState, PartialState())),
                shadowed(trainer, "accelerator", _OneProcess(trainer.accelerator)),
                self._full_batch_sizes(trainer.args),
                self._replacing(self._replacements()),
                self._calls.serving(trainer.model),
                *(self._calls.serving(frozen.model, frozen) for frozen in self._frozen),
            ):
                stack.enter_context(context)
            yield

    def _replacements(self) -> dict[str, Any]:
        if self.name == "RewardTrainer":
            return {}
        return {
            # It only silences a warning, and would turn checkpointing on again without seqshard's settings.
            "disable_gradient_checkpointing": lambda *_: nullcontext(),
            "use_adapter": partial(self._using_adapter, self._module.use_adapter),
        }

    @contextmanager
    def _using_adapter(
        self, use_adapter: Callable[..., Any], model: nn.Module, adapter_name: str | None
    ) -> Iterator[None]:
        """PEFT also changes which weights are trained meanwhile, and FSDP2 would remember that."""
        trained = {weight: weight.requires_grad for weight in model.parameters()}

        def restore() -> None:
            for weight, flag in trained.items():
                weight.requires_grad_(flag)

        try:
            with use_adapter(model, adapter_name), shadowed(self._calls, "is_reference", True):
                restore()
                yield
        finally:
            restore()

    @contextmanager
    def _full_batch_sizes(self, args: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
                stack.enter_context(shadowed(args, name, getattr(args, name) * self._mesh.dp_size))
            yield

    @contextmanager
    def _replacing(self, functions: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, function in functions.items():
                if not hasattr(self._module, name):
                    raise ValueError(
                        f"This TRL's {self.name} has no {name}, which seqshard replaces. Install TRL 1.21."
                    )
                stack.enter_context(shadowed(self._module, name, function))
            yield


class _OneProcess:
    """An `Accelerator`, or its state, that counts no other process."""

    num_processes, process_index = 1, 0

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _OneProcessState(_OneProcess):
    distributed_type = DistributedType.NO


def _as_it_is(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    return model
