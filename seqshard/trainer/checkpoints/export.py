"""The part of `Trainer` that writes the trained model as a stock one."""

from collections.abc import Iterable
from pathlib import Path

import torch
import transformers

from seqshard.errors import CheckpointError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.roll_call import together
from seqshard.patches.stage import whole_structure
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.sharding.weights import Weights


class ExportingTrainer(transformers.Trainer):
    mesh: Mesh
    _weights: Weights

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A stock model or PEFT adapter, with the processor. Every rank must make this call."""
        current = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self._weights.is_spread and current is not self._weights.model:
            raise CheckpointError(
                f"trainer.model was replaced, as by merge_and_unload, but the weights are held as {self._weights}, and "
                "only the trained model's can be collected. Save that, then load it in one process and merge it there."
            )
        self._export(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _export(self, folder: Path, name: str | None = None) -> None:
        """Gather the full model on rank 0, which writes it. `name` is what an error calls it."""
        state, trained = self._weights.gathered(), self._weights.shapes()
        with together(CheckpointError):
            if self.args.should_save:
                weights = self._weights.trained() if state is None else state
                self._check_finite(entry for entry in weights.items() if entry[0] in trained)
                with folders.new_model(folder, name) as staging:
                    self._write_model(staging, state)

    def _check_finite(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """A step may overflow a weight although its gradient was finite. A bias may be -inf on purpose."""
        for name, weight in weights:
            if weight.numel() and not weight.detach().max() < torch.inf:
                raise CheckpointError(
                    f"{name} is not finite after step {self.state.global_step}, so the model was not saved. "
                    "Lower the learning rate."
                )

    def _write_model(self, folder: Path, state: dict[str, torch.Tensor] | None) -> None:
        dtype = state and next(tensor.dtype for tensor in state.values() if tensor.is_floating_point())
        with whole_structure(self.model):
            self._save(str(folder), state_dict=state)
        if dtype and (folder / "config.json").exists():
            # save_pretrained has noted the dtype of the shards.
            self.model.config.dtype = dtype
            self.model.config.save_pretrained(folder)
