"""A base model of an adapter's own: the run's configs and tokenizer, and links to the source's weights.

`from_pretrained` and `pipeline` read every config from the base that adapter_config.json names, and none from the
adapter's folder.
"""

import json
import os
import shutil
from pathlib import Path

from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from seqshard.data.stop_tokens import token_list

NAME = "_base"  # Trainer pushes nothing to the Hub that starts with an underscore
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_SMALL_FILES = (".jinja", ".json", ".model", ".py", ".tiktoken", ".txt")


def adapters_in(folder: Path) -> list[Path]:
    """PEFT saves each but the default one in a subfolder."""
    return [path.parent for pattern in ("", "*/") for path in folder.glob(pattern + ADAPTER_CONFIG_NAME)]


def source_of(adapter: Path) -> Path | None:
    """The folder or hub snapshot of the base. None if that was built from a config, or is gone."""
    settings = json.loads((adapter / ADAPTER_CONFIG_NAME).read_bytes())
    if not (name := settings.get("base_model_name_or_path")):
        return None
    try:
        found = cached_file(name, CONFIG_NAME, revision=settings.get("revision"), local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(found).parent if found else None


def _generation_config(source: Path) -> dict[str, object]:
    """As `from_pretrained` finds it."""
    if (path := source / GENERATION_CONFIG_NAME).exists():
        return json.loads(path.read_bytes())
    return GenerationConfig.from_model_config(json.loads((source / CONFIG_NAME).read_bytes())).to_diff_dict()


def stop_tokens(source: Path) -> set[int]:
    return set(token_list(_generation_config(source).get("eos_token_id")))  # type: ignore[arg-type]


def with_positions_of(trained: PreTrainedConfig, source: Path) -> PreTrainedConfig | None:
    """The source's config with the RoPE settings that a script has loaded it with, or None if it has them."""
    if not getattr(ours := trained.get_text_config(), "rope_parameters", None):
        return None
    config = type(trained).from_pretrained(source)
    text = config.get_text_config()
    names = ("rope_parameters", "max_position_embeddings")
    changes = {name: getattr(ours, name) for name in names if getattr(ours, name, None) != getattr(text, name, None)}
    text.update(changes)
    return config if changes else None


def write(adapter: Path, destination: Path, source: Path, config: PreTrainedConfig | None) -> Path:
    """Gives the new folder. `destination` is where `adapter` will be moved to."""
    (base := adapter / NAME).mkdir()
    home = (destination / NAME).resolve()
    weights = {path for pattern in _WEIGHTS for path in source.glob(pattern)}
    for path in weights:
        target = path.resolve()
        # A symbolic link would lead nowhere once the new files have replaced those of the folder itself.
        (os.link if target.parent == home else os.symlink)(target, base / path.name)
    # `pipeline` takes the tokenizer from the base too.
    has_tokenizer = (adapter / "tokenizer_config.json").exists()
    for path in [*source.glob("*.py"), *(adapter if has_tokenizer else source).iterdir(), source / CONFIG_NAME]:
        if path.suffix in _SMALL_FILES and path not in weights and path.name != ADAPTER_CONFIG_NAME:
            shutil.copyfile(path, base / path.name)
    (base / GENERATION_CONFIG_NAME).write_text(json.dumps(_generation_config(source), indent=2) + "\n")
    if config is not None:
        config.save_pretrained(base)
    settings = json.loads((path := adapter / ADAPTER_CONFIG_NAME).read_bytes())
    settings |= {"base_model_name_or_path": str(home), "revision": None}
    path.write_text(json.dumps(settings, indent=2, sort_keys=True))
    return base
