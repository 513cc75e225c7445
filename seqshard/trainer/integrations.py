"""What `Trainer` does in the place of other libraries' code that would take over the whole model.

That is the loss and logs of TRL's `SFTTrainer`, when a class inherits from both (TRL is not imported), and
`use_liger_kernel` and `torch_compile`, which act on the layers only.
"""

import inspect
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback

from seqshard.loss.backends.select import select_backend
from seqshard.loss.fused import TokenScores
from seqshard.mixers.recurrent.fla import has_fla_device
from seqshard.parallel.triton_check import check_triton
from seqshard.patches.families.base import FAMILIES
from seqshard.patches.families.qwen3_5 import DeltaNetFamily
from seqshard.patches.liger import Repairs, apply_liger_layers
from seqshard.patches.parallelize import compile_layers, options_of
from seqshard.patches.routers import ROUTER_FLAG, add_aux_loss
from seqshard.patches.state import patch_of
from seqshard.patches.structure import is_classifier


def is_sft_trainer(cls: type) -> bool:
    return cls.__name__ == "SFTTrainer" and cls.__module__.partition(".")[0] == "trl"


def remove_fused_head(model: nn.Module) -> None:
    """TRL's calls the decoder directly, so every rank would gather the hidden states and run the whole head."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    if not inspect.isfunction(function) or "fused_lm_head" not in function.__code__.co_varnames:
        return
    model.forward = inspect.getclosurevars(function).nonlocals["original_forward"]
    if getattr(model.forward, "__func__", None) is type(model).forward:
        del model.forward


class SFTSettings:
    """SFTConfig's loss and logs, from seqshard's head."""

    def __init__(self, trainer: Any, model: nn.Module) -> None:
        self._is_dft = trainer.args.loss_type == "dft"
        self._model, self._patch = model, patch_of(model)
        self.scores = TokenScores(trainer.mesh.device, with_entropy=True)
        self.arguments: dict[str, Any] = {"output_log_probs": True} if self._is_dft else {}
        if self._patch.has_routers:
            # TRL adds the load-balancing loss whenever it has a coefficient, whatever the config's flag says.
            self.arguments[ROUTER_FLAG] = trainer.aux_loss_enabled
            model.router_aux_loss_coef = trainer.router_aux_loss_coef

    def loss(self, outputs: Any, num_items_in_batch: Tensor | int | None, accumulation_steps: int) -> Tensor:
        if not self._is_dft:
            return outputs.loss
        # Each token's loss is weighed by its probability.
        weighed = -(outputs.log_probs * outputs.log_probs.detach().exp()).sum()
        loss = weighed * self._patch.mesh.dp_size / max(int(num_items_in_batch or 0), 1)
        return add_aux_loss(loss, outputs.aux_loss, self._model, 1 / accumulation_steps)

    @staticmethod
    def logs(means: dict[str, float]) -> dict[str, float]:
        """`mean_scores`, by TRL's names."""
        return {"entropy": means["entropy"], "mean_token_accuracy": means["accuracy"]} if means else {}


def apply_kernels(trainer: Any, model: PreTrainedModel) -> None:
    """A kernel that this machine cannot launch is found out here, before any step."""
    args, state = trainer.args, trainer.accelerator.state
    compiles = args.torch_compile or state.dynamo_plugin.backend != "NO"
    if args.use_liger_kernel and compiles:
        raise ValueError("use_liger_kernel and torch_compile fuse the same layers. Turn one of them off.")
    if args.device.type == "cuda" and not is_classifier(model):
        select_backend(options_of(model).get("loss_backend", "auto"), args.device)
    backend = args.torch_compile_backend if args.torch_compile else state.dynamo_plugin.backend.value.lower()
    check_layer_kernels(model.config, args.device, runs_inductor=backend == "inductor")
    if args.use_liger_kernel:
        # `train` applies Liger again, by default with its forward for the whole model.
        args.liger_kernel_config = apply_liger_layers(model, args.device, args.liger_kernel_config)
        trainer.add_callback(_RepairAgain(model))
    if args.torch_compile:
        compile_layers(model, backend=args.torch_compile_backend, mode=args.torch_compile_mode)
    elif compiles:  # by the accelerate config
        compile_layers(model, **state.dynamo_plugin.to_kwargs())
    if compiles:
        state.dynamo_plugin = TorchDynamoPlugin(backend="no")


def check_layer_kernels(config: PreTrainedConfig, device: torch.device, *, runs_inductor: bool) -> None:
    """They need Triton also where the loss does without."""
    if runs_inductor:
        check_triton(device, otherwise="train without compiling the layers")
    family = FAMILIES.get(config.model_type)
    if family and issubclass(family, DeltaNetFamily) and has_fla_device(device) and find_spec("fla"):
        check_triton(device, otherwise="uninstall flash-linear-attention, without which Gated DeltaNet is slower")


class _RepairAgain(TrainerCallback):
    def __init__(self, model: PreTrainedModel) -> None:
        self._repair = Repairs(model)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._repair()
