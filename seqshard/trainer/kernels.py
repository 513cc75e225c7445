"""What `use_liger_kernel` and `torch_compile` do in `Trainer`. Stock, both would take over the whole model."""

from typing import Any

from accelerate.utils import TorchDynamoPlugin
from transformers import PreTrainedModel, TrainerCallback

from seqshard.patches.compiling import compile_layers
from seqshard.patches.liger import Repairs, apply_liger_layers


def apply_kernels(trainer: Any, model: PreTrainedModel) -> None:
    args, state = trainer.args, trainer.accelerator.state
    compiles = args.torch_compile or state.dynamo_plugin.backend != "NO"
    if args.use_liger_kernel and compiles:
        raise ValueError("use_liger_kernel and torch_compile fuse the same layers. Turn one of them off.")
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


class _RepairAgain(TrainerCallback):
    def __init__(self, model: PreTrainedModel) -> None:
        self._repair = Repairs(model)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._repair()
