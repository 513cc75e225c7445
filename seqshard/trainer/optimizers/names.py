"""Optimizers by name: which of them a run can use, and a recipe's set-up."""

from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.training_args import OptimizerNames

from seqshard.errors import first_line
from seqshard.parallel.optimizers import OUT_OF_STEP
from seqshard.pretrained import import_bitsandbytes
from seqshard.trainer.optimizers.muon import muon, muon_settings

MUON = "muon"
# These treat each element of a weight alone, so it does not matter where a shard ends.
_ELEMENTWISE = ("adagrad", "adamw_torch", "adamw_torch_fused", "rmsprop", "sgd")
_OWN_NAMES = ("adamw", MUON)
_IN_BACKWARD = ("layerwise", "lomo")
_WITH_OBJECTS_AS_STATE = ("adamw_torch_4bit", "adamw_torch_8bit", "apollo", "galore", "grokadamw", "stable_adamw")
_NOT_FOR_CPU_OR_CUDA = ("adamw_anyprecision", "adamw_torch_npu_fused", "adamw_torch_xla")
_PACKAGES = {
    "bitsandbytes": ("bitsandbytes", ("8bit", "32bit", "ademamix", "bnb")),
    "schedulefree": ("schedulefree", ("schedule_free",)),
}
"""By its module: what to install, and the parts of the names that need it."""
_OPTIM_ARGS = {
    "adagrad": ("lr_decay", "eps"),
    "ademamix": ("beta1", "beta2", "beta3", "alpha", "eps", "t_alpha", "t_beta3"),
    "rmsprop_bnb": (),  # transformers passes them on as text
    "rmsprop": ("momentum", "alpha", "eps", "centered"),
    "schedule_free": ("weight_lr_power", "r"),
    "sgd": ("momentum", "dampening", "nesterov"),
}
"""Those that transformers reads, by the first part of a name that matches. It drops any other without a word."""


def _has(name: str, parts: tuple[str, ...]) -> bool:
    return any(part in name for part in parts)


def optimizer_refusal(
    name: str, *, ranks: int, pp: int = 1, is_fsdp: bool = False, is_zero: bool = False
) -> str | None:
    """Why this `optim` would not take one process's steps. What passes is also tried, once it is made."""
    if _has(name, _IN_BACKWARD) and ranks > 1:
        return (
            f"{name} changes the weights during backward, before the ranks have summed their gradients. "
            "Choose another optimizer, such as adafactor."
        )
    if pp > 1:
        return OUT_OF_STEP if "schedule_free" in name else None
    if name in (*_ELEMENTWISE, "adamw"):
        return None
    if is_zero:
        return (
            f"ZeRO flattens the weights and cuts them anywhere, and {name} may take other steps on a shard than on the "
            f"full weight. Use FSDP2 or DDP, or choose one of {', '.join(_ELEMENTWISE)}."
        )
    if is_fsdp and _has(name, (*_WITH_OBJECTS_AS_STATE, "schedule_free")):
        return (
            f"Under FSDP2, {name} may take other steps than in one process. Use DDP, or choose another optimizer, "
            "such as adamw_8bit or adafactor."
        )
    return None


def check_optimizer(name: str, args: TrainingArguments, **layout: Any) -> None:
    """A recipe's, before the model loads. `layout` is for `optimizer_refusal`."""
    known = [*_OWN_NAMES, "adamw_8bit", *(one.value for one in OptimizerNames)]
    if name not in known:
        guess = "".join(f" Did you mean {one}?" for one in get_close_matches(name, known, n=1))
        raise ValueError(f"There is no optimizer {name}.{guess} Name adamw, muon or an `optim` of transformers.")
    if name in _NOT_FOR_CPU_OR_CUDA:
        raise ValueError(f"{name} needs a build of torch that seqshard does not run on. Choose adamw.")
    if refusal := optimizer_refusal(name, **layout):
        raise ValueError(refusal)
    if _has(name, _IN_BACKWARD + _WITH_OBJECTS_AS_STATE):
        raise ValueError(
            f"{name} keeps its state in a form that a checkpoint cannot hold. To save memory, choose adamw_8bit or "
            "adafactor."
        )
    for module, (package, parts) in _PACKAGES.items():
        if _has(name, parts) and find_spec(module) is None:
            raise ValueError(f"The optimizer {name} needs {package}. Run `pip install {package}`.")
    if _has(name, _PACKAGES["bitsandbytes"][1]):
        import_bitsandbytes()
    _check_adam_settings(name, args)
    if name == MUON:
        muon_settings(args.optim_args)
    elif args.optim_args:
        _check_optim_args(name, args.optim_args)
        try:
            kind, settings = Trainer.get_optimizer_cls_and_kwargs(args)
            kind([torch.zeros(1, requires_grad=True)], **settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} refuses optim_args ({first_line(error)}). Change them.") from None


def _check_adam_settings(name: str, args: TrainingArguments) -> None:
    for key in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        value, is_beta = getattr(args, key), key != "adam_epsilon"
        is_read = _has(name, ("adam", "ademamix", MUON)) or (is_beta and "lion" in name)
        if value != getattr(TrainingArguments, key) and not is_read:
            raise ValueError(f"transformers does not give {key} to {name}. Remove it, or choose another optimizer.")
        if not 0 <= value < 1:
            raise ValueError(f"{key} is {value}. Set it to at least 0 and less than 1.")


def _check_optim_args(name: str, optim_args: str) -> None:
    read = next((keys for part, keys in _OPTIM_ARGS.items() if part in name), ())
    for pair in optim_args.replace(" ", "").split(","):
        if pair.count("=") != 1:
            raise ValueError(f"optim_args has {pair!r}. Write name=value pairs with commas between them.")
        if (key := pair.partition("=")[0]) not in read:
            remedy = f"It reads {', '.join(read)}." if read else "Remove optim_args."
            raise ValueError(f"optim_args has {key}, which transformers does not give to {name}. {remedy}")


def use_optimizer(trainer: Any, name: str, offload: bool) -> None:
    """A recipe's: 16-bit weights are stepped in fp32. FSDP2 and ZeRO keep such master weights of their own."""
    if name == MUON:
        trainer.optimizer_cls_and_kwargs = muon(trainer.model, trainer.args)
    trainer.sharding.steps_in_fp32 = True
    if offload:
        trainer.sharding.offload_optimizer()
    if "schedule_free" in name:
        trainer.add_callback(_EndWithAveragedWeights())


class _EndWithAveragedWeights(TrainerCallback):
    """A schedule-free optimizer takes its gradients at other weights than the ones to keep."""

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["optimizer"].eval()
