"""A base model of an adapter's own: the run's configs and tokenizer, and links to the source's weights.

`from_pretrained` and `pipeline` read every config from the base that adapter_config.json names, and none from the
adapter's folder.
"""

import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME

from seqshard.data.digests import digest_of
from seqshard.data.stop_tokens import token_list
from seqshard.trainer.export.source import read_json, write_json
from seqshard.trainer.output.model_files import BASE_QUANTIZATION, weight_files

PREFIX = "_base-"  # Trainer pushes nothing to the Hub that starts with an underscore
_SMALL_FILES = (".jinja", ".json", ".model", ".py", ".tiktoken", ".txt")
_ADAPTERS_OWN = (ADAPTER_CONFIG_NAME, BASE_QUANTIZATION)


def adapters_in(folder: Path) -> list[Path]:
    """PEFT saves each but the default one in a subfolder."""
    return [path.parent for pattern in ("", "*/") for path in folder.glob(pattern + ADAPTER_CONFIG_NAME)]


def can_link(adapter: Path, source: Path) -> bool:
    """Not to the snapshot of another revision than the one that was trained on."""
    revision = read_json(adapter / ADAPTER_CONFIG_NAME).get("revision")
    return revision in (None, source.name) and bool(model_weights(source))


def model_weights(source: Path) -> set[Path]:
    """Those that `from_pretrained` reads, with their index."""
    files = [*weight_files(source), *source.glob("*.index.json")]
    return {path for path in files if path.name.startswith(("model", "pytorch_model"))}


def config_in(folder: Path, trained: PreTrainedConfig) -> PreTrainedConfig:
    """A vision-language model may have been trained through its text-only class, and keeps its full config."""
    if read_json(folder / CONFIG_NAME).get("model_type") == trained.model_type:
        return type(trained).from_pretrained(folder)
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _generation_config(source: Path) -> dict[str, Any]:
    """As `from_pretrained` finds it."""
    if (path := source / GENERATION_CONFIG_NAME).exists():
        return read_json(path)
    return GenerationConfig.from_model_config(read_json(source / CONFIG_NAME)).to_diff_dict()


def stop_tokens(source: Path) -> set[int]:
    return set(token_list(_generation_config(source).get("eos_token_id")))


def with_positions_of(trained: PreTrainedConfig, source: Path) -> PreTrainedConfig | None:
    """The source's config with the RoPE settings that a script has loaded it with, or None if it has them."""
    if not getattr(ours := trained.get_text_config(), "rope_parameters", None):
        return None
    config = config_in(source, trained)
    text = config.get_text_config()
    names = ("rope_parameters", "max_position_embeddings")
    changes = {name: getattr(ours, name) for name in names if getattr(ours, name, None) != getattr(text, name, None)}
    text.update(changes)
    return config if changes else None


def note_quantization(adapter: Path, trained: PreTrainedConfig, source: Path) -> None:
    """So that a recipe which trains the adapter on can load its base as this run did."""
    settings = getattr(trained, "quantization_config", None)
    shipped = read_json(source / CONFIG_NAME).get("quantization_config") or {}
    if settings is not None and not (shipped.get("load_in_4bit") or shipped.get("load_in_8bit")):
        write_json(adapter / BASE_QUANTIZATION, settings if isinstance(settings, dict) else settings.to_dict())


def write(adapter: Path, destination: Path, source: Path, config: PreTrainedConfig | None) -> Path:
    """Gives the new folder. `destination` is where `adapter` will be moved to.

    Another base has another name, or an adapter that was copied or renamed would load the next run's without a word.
    """
    weights = {path: path.resolve() for path in model_weights(source)}
    settings = read_json(source / CONFIG_NAME) if config is None else config.to_json_string()
    (base := adapter / (PREFIX + digest_of(sorted(weights.values()), settings)[:8])).mkdir()
    home = destination.resolve() / base.name
    for path, target in weights.items():
        (base / path.name).symlink_to(target)
    # `pipeline` takes the tokenizer from the base too.
    has_tokenizer = (adapter / "tokenizer_config.json").exists()
    for path in [*source.glob("*.py"), *(adapter if has_tokenizer else source).iterdir(), source / CONFIG_NAME]:
        if path.suffix in _SMALL_FILES and path not in weights and path.name not in _ADAPTERS_OWN:
            shutil.copyfile(path, base / path.name)
    write_json(base / GENERATION_CONFIG_NAME, _generation_config(source))
    if config is not None:
        config.save_pretrained(base)
    path = adapter / ADAPTER_CONFIG_NAME
    write_json(path, read_json(path) | {"base_model_name_or_path": str(home), "revision": None})
    return base


def remove_unused(folder: Path) -> None:
    """Those of adapters which have been replaced. A folder with weights of its own is the user's."""
    named = Path(read_json(folder / ADAPTER_CONFIG_NAME).get("base_model_name_or_path") or "").name
    for base in folder.glob(f"{PREFIX}*"):
        if base.name != named and (weights := model_weights(base)) and all(map(Path.is_symlink, weights)):
            shutil.rmtree(base)
