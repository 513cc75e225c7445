"""What `use_liger_kernel` and `torch_compile` do in `Trainer`. Stock, both would take over the whole model.

A kernel that this machine cannot launch is found out here, before any step.
"""

from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import TorchDynamoPlugin
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback

from seqshard.loss.rows import select_backend
from seqshard.parallel.fla_kernels import has_fla_device
from seqshard.parallel.triton_check import check_triton
from seqshard.patches.apply import options_of
from seqshard.patches.compiling import compile_layers
from seqshard.patches.delta_net import DeltaNetFamily
from seqshard.patches.family import FAMILIES
from seqshard.patches.inspection import is_classifier
from seqshard.patches.liger import Repairs, apply_liger_layers


def apply_kernels(trainer: Any, model: PreTrainedModel) -> None:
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
