"""What `Trainer` does in the place of other libraries' code that would take over the whole model.

That is the loss and logs of TRL's `SFTTrainer`, when a class inherits from both (TRL is not imported), its `loss_type`
also without it, and `use_liger_kernel` and `torch_compile`, which act on the layers only.
"""

import inspect
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback

from seqshard.loss.backends.select import select_backend
from seqshard.loss.fused import TokenScores
from seqshard.loss.objectives import Objective, dft_losses
from seqshard.mixers.recurrent.fla import has_fla_device
from seqshard.parallel.triton_check import check_triton
from seqshard.patches.families.base import FAMILIES
from seqshard.patches.liger import Repairs, apply_liger_layers
from seqshard.patches.parallelize import compile_layers, options_of
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.state import patch_of
from seqshard.patches.structure import is_classifier
from seqshard.trainer.metrics import Mean

ONLINE_TRAINERS = ("GRPOTrainer", "RLOOTrainer")
TRL_METHODS = ("DPOTrainer", "KTOTrainer", "RewardTrainer", *ONLINE_TRAINERS)
"""TRL's trainers that keep their own loss under the mixin (`trl_mixin`)."""


def is_from_trl(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "trl"


def is_sft_trainer(cls: type) -> bool:
    return cls.__name__ == "SFTTrainer" and is_from_trl(cls)


def is_trl_method(cls: type) -> bool:
    """Not those of `trl.experimental`, which may have the same names."""
    return cls.__name__ in TRL_METHODS and cls.__module__.startswith("trl.trainer.")


def remove_fused_head(model: nn.Module) -> None:
    """TRL's calls the decoder directly, so every rank would gather the hidden states and run the whole head."""
    function = getattr(vars(model).get("forward"), "__func__", None)
    if not inspect.isfunction(function) or "fused_lm_head" not in function.__code__.co_varnames:
        return
    model.forward = inspect.getclosurevars(function).nonlocals["original_forward"]
    if getattr(model.forward, "__func__", None) is type(model).forward:
        del model.forward


def loss_arguments(loss_type: str) -> dict[str, Any]:
    """What the forward needs for TRL's loss of this name."""
    if loss_type not in ("nll", "dft"):
        raise ValueError(f'loss_type is {loss_type!r}. Pass "nll" for cross-entropy, or "dft".')
    return {"objective": Objective(dft_losses)} if loss_type == "dft" else {}


class SFTSettings:
    """SFTConfig's loss and logs, from seqshard's head."""

    def __init__(self, trainer: Any, model: nn.Module, loss_type: str | None) -> None:
        self.loss_type = "dft" if trainer.args.loss_type == "dft" else "nll"
        if loss_type not in (None, self.loss_type):
            raise ValueError(f"loss_type is {loss_type!r}, but the SFTConfig's is another. Set it only there.")
        self.scores = TokenScores(trainer.mesh.device, with_entropy=True)
        self.arguments: dict[str, Any] = {}
        if patch_of(model).has_routers:
            # TRL adds the load-balancing loss whenever it has a coefficient, whatever the config's flag says.
            self.arguments[ROUTER_FLAG] = trainer.aux_loss_enabled
            model.router_aux_loss_coef = trainer.router_aux_loss_coef

    @staticmethod
    def logs(means: dict[str, Mean]) -> dict[str, Mean]:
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
    if family and any(mixer.is_recurrent for mixer in family.mixers) and has_fla_device(device) and find_spec("fla"):
        check_triton(device, otherwise="uninstall flash-linear-attention, without which recurrent layers are slower")


class _RepairAgain(TrainerCallback):
    def __init__(self, model: PreTrainedModel) -> None:
        self._repair = Repairs(model)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._repair()
