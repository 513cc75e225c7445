"""The files that a model was loaded from, and those of them that `save_pretrained` does not write again."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import constants, snapshot_download
from transformers import AutoTokenizer, PreTrainedConfig, ProcessorMixin
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import ADAPTER_CONFIG_NAME

from seqshard.errors import first_line
from seqshard.notices import say_once
from seqshard.trainer.output.model_files import holds_model, model_folder, weight_files

_PARTS = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
_PROCESSOR = (*_PARTS.values(), "processor_config.json", "audio_tokenizer_config.json")
_VOCABULARY = ("tokenizer.model*", "spiece.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*tiktoken*")
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_PROCESSOR_TEMPLATE = "chat_template.json"
TOKENIZER_FILES = (*_PROCESSOR, *_VOCABULARY, *_TOKENIZER, _PROCESSOR_TEMPLATE)
"""A tokenizer's or a processor's, as patterns."""
# By name, because a folder may also hold data, logs and scripts, which must not be published with the model.
_LICENCES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_OTHERS = ("*_parser.py", "custom_generate/*", "spk_dict.pt")  # the last has Qwen2.5-Omni's voices


def source_folder(config: PreTrainedConfig) -> Path | None:
    """The folder that a config was read from, or its snapshot in the Hub's cache. This needs no network."""
    name = str(config.name_or_path)
    folder = model_folder(name, getattr(config, "_commit_hash", None))  # newer versions of transformers note none
    if folder is None or not (folder / "config.json").is_file():
        return None
    return folder.resolve() if folder == Path(name) else folder


def fetch_source(config: PreTrainedConfig) -> Path | None:
    """`source_folder`, with the small files that loading has left on the Hub, such as the processor's."""
    folder, name = source_folder(config), str(config.name_or_path)
    if folder is None or Path(name).is_dir():
        return folder
    if getattr(config, "_commit_hash", None) is None and sum(map(any, map(weight_files, folder.parent.iterdir()))) > 1:
        say_once(
            f"The cache has several commits of {name}. The saved model takes its other files and unused weights from "
            f"{folder.name}. If you train another commit, load it from its snapshot's folder."
        )
    if constants.is_offline_mode():
        return folder
    patterns = [*TOKENIZER_FILES, *_LICENCES, *_OTHERS, "*.py"]
    try:
        snapshot_download(name, revision=folder.name, allow_patterns=patterns)
    except Exception as error:  # the HTTP client's errors have no base class in common with the Hub's
        say_once(
            f"The files of {name} cannot be fetched ({first_line(error)}), so the saved model gets only those that "
            "are in the cache. Check that it has its processor, if it needs one."
        )
    return folder


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True, default=str) + "\n")


def add_source_files(source: Path, staging: Path, processor: Any) -> None:
    """`staging` has what the run saves itself, which always wins. Its files then move to its parent."""
    if processor is None and not (staging / "tokenizer_config.json").exists():
        _add_tokenizer(source, staging)
    elif (home := _tokenizer_folder(source, getattr(processor, "tokenizer", processor))) is not None:
        _copy(home, staging, *_VOCABULARY)  # converters, such as llama.cpp's, read these
    if isinstance(processor, ProcessorMixin):
        # Its own save has all parts in one file, which older readers do not know.
        for attribute, name in _PARTS.items():
            if (source / name).exists() and (part := getattr(processor, attribute, None)) is not None:
                part.save_pretrained(staging)
    elif not any(_is_scripts_own(staging.parent / name) for name in _PROCESSOR):
        _add_processor(source, staging)
    licences = [pattern for pattern in _LICENCES if not any(staging.parent.glob(pattern))]  # the user's own stay
    _copy(source, staging, *licences, *_OTHERS, *_code_files(source, staging))


def _add_tokenizer(source: Path, staging: Path) -> None:
    """For a trainer that was given none. A script that has resized the embeddings has changed the tokenizer too."""
    settings = read_json(source / "tokenizer_config.json")
    old, new = (text_config(folder).get("vocab_size") for folder in (source, staging))
    if not settings or new not in (None, old) or _is_scripts_own(staging.parent / "tokenizer_config.json"):
        return
    if "auto_map" in settings:  # its code must not run
        _copy(source, staging, *_TOKENIZER)
    else:  # copies of the legacy files would override a tokenizer that the script saves afterwards
        AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(staging)
    _copy(source, staging, *_VOCABULARY)


def _add_processor(source: Path, staging: Path) -> None:
    """For a run on text. The processor keeps a chat template of its own, unless the run has trained on a new one."""
    _copy(source, staging, *_PROCESSOR)
    if not (staging / "additional_chat_templates").exists():  # transformers refuses the two together
        _copy(source, staging, _PROCESSOR_TEMPLATE)
    if (template := _chat_template(staging)) not in (None, _chat_template(source)):
        for path in (staging / "processor_config.json", staging / _PROCESSOR_TEMPLATE):
            if "chat_template" in (settings := read_json(path)):
                write_json(path, settings | {"chat_template": template})
    # The legacy file would override a processor that the script saves afterwards, so it stays only if it is needed.
    legacy = staging / _PROCESSOR_TEMPLATE
    if (staging / "chat_template.jinja").exists() and read_json(legacy) == {"chat_template": template}:
        legacy.unlink()


def _chat_template(folder: Path) -> Any:
    """The tokenizer's default one."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    return read_json(folder / "tokenizer_config.json").get("chat_template")


def text_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    config = config.get("thinker_config") or config
    return config.get("text_config") or config


def _tokenizer_folder(source: Path, tokenizer: Any) -> Path | None:
    """Where it was loaded from, if that is the source or an adapter."""
    if (folder := model_folder(str(getattr(tokenizer, "name_or_path", "")), source.name)) is None:
        return None
    return folder if source in (folder, folder.resolve()) or (folder / ADAPTER_CONFIG_NAME).is_file() else None


def _is_scripts_own(path: Path) -> bool:
    """Whether it is there, and is not what an earlier process saved with its model."""
    return path.exists() and (not holds_model(path.parent) or path.stat().st_mtime >= psutil.Process().create_time())


def _code_files(source: Path, staging: Path) -> Iterator[str]:
    """What the saved configs name in `auto_map`. transformers saves only the classes that it has loaded."""
    for path in staging.glob("*config.json"):
        entries = read_json(path).get("auto_map", {})
        for classes in entries.values() if isinstance(entries, dict) else [entries]:  # an old tokenizer's is a list
            yield from _module_files(source, classes)


def _module_files(source: Path, classes: str | list[str | None]) -> Iterator[str]:
    for name in filter(None, [classes] if isinstance(classes, str) else classes):
        if (path := source / f"{name.partition('.')[0]}.py").parent == source and path.is_file():
            for needed in (path, *map(Path, get_relative_import_files(path))):
                yield needed.relative_to(source).as_posix()


def _copy(source: Path, staging: Path, *patterns: str) -> None:
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        if not (target := staging / path.relative_to(source)).exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
