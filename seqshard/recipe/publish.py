"""`train.arguments.push_to_hub`: upload a finished run's model, and nothing else that its folder holds."""

import filecmp
import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from seqshard.errors import CheckpointError, RecipeError, first_line
from seqshard.recipe.output_folder import MERGED
from seqshard.recipe.schema import Recipe, train_arguments
from seqshard.trainer.output.model_files import SAVED_FILE
from seqshard.trainer.trainer import Trainer

_LOCAL = ("_*", "training_args.bin")


def create_repository(recipe: Recipe) -> None:
    """Before the data and the model are read, so that a missing token costs no time."""
    if not (given := train_arguments(recipe)).get("push_to_hub"):
        return
    name = given.get("hub_model_id", recipe.output_dir.absolute().name)
    remedy = "Set HF_TOKEN to a token that may write there, or change train.arguments.hub_model_id."
    with _explained(RecipeError, f"train.arguments.push_to_hub cannot use the repository {name!r}", remedy):
        repository = HfApi().create_repo(name, private=given.get("hub_private_repo"), exist_ok=True).repo_id
        if branch := given.get("hub_revision"):
            HfApi().create_branch(repository, branch=branch, exist_ok=True)


def push(trainer: Trainer, folder: Path) -> str:
    """Gives the commit's address. Trainer would upload the whole folder, with any data, cache and log in it."""
    names = [glob.escape(path.name) + "/*" * path.is_dir() for path in _model_entries(trainer, folder)]
    repository, remedy = trainer.hub_model_id, "Upload its files with `hf upload`."
    with _explained(CheckpointError, f"The model is saved in {folder}, but was not pushed to {repository}", remedy):
        trainer.create_model_card(model_name=repository.rpartition("/")[2])
        commit = HfApi().upload_folder(
            repo_id=repository,
            folder_path=folder,
            allow_patterns=[*names, "README.md"],
            ignore_patterns=list(_LOCAL),
            revision=trainer.args.hub_revision,
            commit_message=f"Train for {trainer.state.global_step} steps",
        )
    return str(commit.commit_url)


def _model_entries(trainer: Trainer, folder: Path) -> Iterator[Path]:
    source = trainer.checkpointer.exporter.source
    for path in folder.iterdir():
        if SAVED_FILE.fullmatch(path.name) or path.name == MERGED or _is_copied(path, source):
            yield path


def _is_copied(path: Path, source: Path | None) -> bool:
    """A licence, or the model's own code."""
    if source is None or path.suffix not in ("", ".md", ".py", ".tiktoken", ".txt"):
        return False
    return (source / path.name).is_file() and filecmp.cmp(source / path.name, path, shallow=False)


@contextmanager
def _explained(kind: type[Exception], failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client's errors have no base class in common with the Hub's
        raise kind(f"{failure} ({first_line(error)}). {remedy}") from None
