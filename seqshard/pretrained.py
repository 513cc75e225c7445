"""The one call of `from_pretrained`: a local model needs no network, and a failure is given its true cause."""

import os
import sys
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightRenaming, rename_source_key

from seqshard.errors import UnsupportedModelError, first_line, is_out_of_memory
from seqshard.hub_errors import hub_failure
from seqshard.notices import say_once

# Other errors name `trust_remote_code=True` too, such as that of a Hub kernel whose publisher cannot be looked up.
_NEEDS_OWN_CODE = "to allow custom code to be run"

ZERO3_KEY_MAPPINGS = {"deepseek_v4": {r"^model\.norm\.weight": r"^norm\.weight"}}
"""By model type: the `key_mapping` with which a model passes `check_zero3_load`."""

WITH_THINKER = ("qwen2_5_omni", "qwen3_omni_moe")
"""Model types of which only the thinker is loaded. Their talker and vocoder turn its answers into speech."""


class LoadError(ValueError):
    """A model, config, tokenizer or processor cannot be loaded. The message starts with its name."""


def from_pretrained(
    auto_class: Any, name: str, *, trust_remote_code: bool, how_to_trust: str, expected: str, **options: Any
) -> Any:
    """`how_to_trust` and `expected` end the remedies: the caller's word for that flag, and what `name` may be."""
    is_model = hasattr(auto_class, "from_config")
    if is_model:
        options["use_kernels"] = False  # on a GPU they are fetched from the Hub, and `parallelize` turns them off
    if is_model or auto_class is AutoConfig:
        # If config.json asks for flash attention and that is not installed, a Hub kernel is fetched in its place.
        options.setdefault("attn_implementation", None)
    try:
        if auto_class is AutoModelForImageTextToText and "config" not in options:
            where = {"revision": options["revision"]} if "revision" in options else {}
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **where)
            options |= {"config": _thinker_of(config)} if config.model_type in WITH_THINKER else {}
        loaded = auto_class.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
        return _thinker_of(loaded) if auto_class is AutoConfig and loaded.model_type in WITH_THINKER else loaded
    except Exception as error:  # the HTTP client's errors have no base class in common with the others
        if is_out_of_memory(error):
            raise
        if _NEEDS_OWN_CODE in str(error):
            raise LoadError(
                f"{name!r} needs its own Python code to load, which was not run. Read that code, and if you "
                f"trust it, {how_to_trust}."
            ) from None
        is_local = os.path.exists(name)
        revision = options.get("revision")
        if not is_local and _is_hub_name(name) and (failure := hub_failure(error, name, "model", revision)):
            raise LoadError(f"{name!r} cannot be loaded: {failure}") from None
        if isinstance(error, SafetensorError):
            raise LoadError(
                f"{name!r} cannot be loaded: a file of its weights is damaged ({first_line(error)}). Copy or "
                "download it again."
            ) from None
        if not isinstance(error, OSError | ValueError):
            raise
        cause = first_line(error) if is_local or _is_hub_name(name) else "there is no such folder"
        raise LoadError(f"{name!r} cannot be loaded ({cause}). Give {expected}.") from None


def _thinker_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """With what only the outer config says of the files."""
    about_files = vars(config).keys() & {"_name_or_path", "_commit_hash", "quantization_config"}
    vars(config.thinker_config).update({name: vars(config)[name] for name in about_files})
    return config.thinker_config


def import_bitsandbytes() -> None:
    """Before PEFT or transformers does. On a CPU with AVX-512 BF16, it would fetch a kernel that we never run."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes") and find_spec("kernels"):
        with patch("kernels.get_kernel", return_value=SimpleNamespace(gemm_4bit_forward=None)):
            import_module("bitsandbytes")


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def check_zero3_load(model: PreTrainedModel) -> None:
    """Under ZeRO-3, transformers renames a saved weight even if its name is right, and then gives it new values.

    So DeepSeek-V4's last norm, which it takes for a compressor's, would start at 1.
    """
    weights = dict(model.named_parameters())
    new = [name for name, one in weights.items() if hasattr(one, "ds_id") and not hasattr(one, "_is_hf_initialized")]
    # A copy, as each notes that it was used, and saving goes by that.
    conversions = deepcopy(getattr(model, "_weight_conversions", None) or []) if new else []
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    for name in new:
        if rename_source_key(name, renamings, [], model.base_model_prefix, weights)[0] not in weights:
            keys = ZERO3_KEY_MAPPINGS.get(model.config.model_type)
            raise UnsupportedModelError(
                f"Under ZeRO-3, transformers has not loaded {name}, but given it new values. "
                + (f"Pass key_mapping={keys!r} to from_pretrained." if keys else "Use FSDP2 or ZeRO-2.")
            )


def restore_hub_kernels(model: PreTrainedModel) -> None:
    """On a GPU this fetches them. A trained model that is about to be saved must not be lost to that."""
    try:
        model.use_kernels = True
    except Exception as error:  # the network's and the `kernels` package's have no base class in common
        model.reset_kernels()
        say_once(
            f"The Hub kernels that this model was loaded with cannot be fetched ({first_line(error)}), so it keeps "
            "its PyTorch layers. Load it with use_kernels=False to do without them."
        )
