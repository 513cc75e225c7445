"""`train.arguments.push_to_hub`: upload a finished run's model, and nothing else that its folder holds.

Trainer would upload all of the folder, with any data, cache and log in it.
"""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, ModelCard, ModelCardData
from transformers.utils import ADAPTER_CONFIG_NAME

from seqshard.errors import CheckpointError, RecipeError, first_line
from seqshard.notices import say_once
from seqshard.recipe.output_folder import MERGED
from seqshard.recipe.schema import Recipe, train_arguments
from seqshard.trainer.export import adapter_base
from seqshard.trainer.export.source import read_json, write_json
from seqshard.trainer.output.model_files import SAVED_FILE

# `SAVED_FILE` takes any *_config.json, which may be the user's.
_CONFIGS = (
    *("adapter", "base_quantization", "generation", "tokenizer"),
    *("audio_tokenizer", "preprocessor", "processor", "video_preprocessor"),
)
_LOCAL = ("README.md", "training_args.bin")


def create_repository(recipe: Recipe) -> str | None:
    """Gives its full name, if the run is to push. Call it early, so that a missing token costs no time."""
    if not (given := train_arguments(recipe)).get("push_to_hub"):
        return None
    name = given.get("hub_model_id", recipe.output_dir.absolute().name)
    remedy = "Set HF_TOKEN to a token that may write there, or change train.arguments.hub_model_id."
    with _explained(RecipeError, f"train.arguments.push_to_hub cannot use the repository {name!r}", remedy):
        repository = HfApi().create_repo(name, private=given.get("hub_private_repo"), exist_ok=True).repo_id
        if branch := given.get("hub_revision"):
            HfApi().create_branch(repository, branch=branch, exist_ok=True)
    return repository


def push(recipe: Recipe, repository: str, source: Path | None, step: int, results: Sequence[str]) -> str:
    """Gives the commit's address. `source` is the folder that the model was loaded from."""
    failure = f"The model is saved in {recipe.output_dir}, but was not pushed to {repository}"
    with (
        _explained(CheckpointError, failure, "Upload its files with `hf upload`."),
        tempfile.TemporaryDirectory() as to,
    ):
        for path in recipe.output_dir.resolve().iterdir():
            if _is_part_of_model(path, source):
                _link(path, Path(to, path.name))
        _name_base(Path(to, ADAPTER_CONFIG_NAME), recipe, source)
        _card(recipe, repository, step, results).save(Path(to, "README.md"))
        commit = HfApi().upload_folder(
            repo_id=repository,
            folder_path=to,
            revision=train_arguments(recipe).get("hub_revision"),
            commit_message=f"Train for {step:,} steps",
        )
    return str(commit.commit_url)


def _is_part_of_model(path: Path, source: Path | None) -> bool:
    name = path.name
    if name.startswith("_") or name in _LOCAL:
        return False
    if name.endswith("_config.json"):
        return name.removesuffix("_config.json") in _CONFIGS
    if SAVED_FILE.fullmatch(name) or name == MERGED:
        return True
    # A licence, or the model's own code.
    if source is None or path.suffix not in ("", ".md", ".py", ".tiktoken", ".txt"):
        return False
    return (source / name).is_file() and filecmp.cmp(source / name, path, shallow=False)


def _link(path: Path, link: Path) -> None:
    if path.is_dir():
        shutil.copytree(path, link, copy_function=os.symlink)
    else:
        link.symlink_to(path)


def _name_base(config: Path, recipe: Recipe, source: Path | None) -> None:
    """In the place of an adapter's own base, whose links mean nothing elsewhere."""
    settings = read_json(config)
    if not Path(settings.get("base_model_name_or_path") or "").name.startswith(adapter_base.PREFIX):
        return
    revision = source.name if source and _hub_base(recipe) else None
    config.unlink()
    write_json(config, settings | {"base_model_name_or_path": recipe.model.name, "revision": revision})
    remedy = f"Use {MERGED}/ from there." if recipe.lora.merge else "Set lora.merge to push a full model too."
    say_once(f"The pushed adapter gets the config and stop tokens of its base, which this run has changed. {remedy}")


def _hub_base(recipe: Recipe) -> str | None:
    """The Hub refuses a card whose base model is a path."""
    return None if os.path.isdir(recipe.model.name) else recipe.model.name


def _card(recipe: Recipe, repository: str, step: int, results: Sequence[str]) -> ModelCard:
    base, is_adapter = _hub_base(recipe), recipe.lora.rank is not None
    data = ModelCardData(
        base_model=base, library_name="peft" if is_adapter else "transformers", tags=["seqshard", recipe.method]
    )
    kind = ("A LoRA adapter" if is_adapter else "A fine-tuned model") + (f", from {base}" if base else "")
    training = f"seqshard trained it by {recipe.method} for {step:,} steps, with {recipe.train.optimizer_name}."
    lines = "".join(f"- {line}\n" for line in results)
    return ModelCard(f"---\n{data.to_yaml()}\n---\n\n# {repository}\n\n{kind}. {training}\n\n{lines}")


@contextmanager
def _explained(kind: type[Exception], failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client's errors have no base class in common with the Hub's
        raise kind(f"{failure} ({first_line(error)}). {remedy}") from None
