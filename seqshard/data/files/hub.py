"""A dataset that the `datasets` library opens: one on the hub, or a folder in its layout."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from seqshard.data.digests import digest_of, files_digest
from seqshard.data.files.records import Record, in_order
from seqshard.errors import DataError, reason, shortened


@dataclass(frozen=True)
class Choice:
    subset: str | None = None
    revision: str | None = None
    split: str | None = None
    held_out: bool = False
    """Whether the split that is meant, when none is named, is the one for evaluation."""
    streaming: bool = False


def _is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def is_dataset_folder(folder: Path) -> bool:
    """`save_to_disk` wrote it, or it has a dataset card that lists its files."""
    card = folder / "README.md"
    text = card.read_bytes() if card.is_file() else b""
    return _is_saved(folder) or (text.startswith(b"---") and b"\nconfigs:" in text)


class _Download:
    """A builder that prepares its files in the cache of whichever machine it has been sent to."""

    def __init__(self, builder: Any) -> None:
        from datasets import config

        self._builder = builder
        self._place_in_cache = os.path.relpath(builder.cache_dir, os.path.expanduser(config.HF_DATASETS_CACHE))

    def split(self, name: str) -> Any:
        from datasets import DownloadConfig, config

        options = DownloadConfig(cache_dir=os.path.expanduser(config.DOWNLOADED_DATASETS_PATH), use_etag=False)
        folder = os.path.join(os.path.expanduser(config.HF_DATASETS_CACHE), self._place_in_cache)
        self._builder.download_and_prepare(folder, download_config=options)
        return self._builder.as_dataset(name)


class HubDataset:
    """Only construction asks the hub's API. A pickled copy reads the same commit without that, also on another machine.

    Nothing is downloaded until records are wanted, which a rank that finds them in the token cache never does.
    """

    def __init__(self, name: str, choice: Choice) -> None:
        self.name, self._choice, self._is_local = name, choice, os.path.isdir(name)
        self.files: list[Path] = []
        """Those of the split, if the dataset is a folder."""
        self.has_plain_files = False
        """Whether seqshard's own readers take `files`. They name the line of a fault, and keep each cell as it is."""
        self._version = ""
        self._download: _Download | None = None
        self._file_system: Any = None
        """The shared instance through which `datasets` reads the hub. It remembers the API's answers."""
        with self._reading():
            self._dataset = self._open_saved() if _is_saved(Path(name)) else self._open_built()

    def _open_saved(self) -> Any:
        import datasets

        saved = datasets.load_from_disk(self.name)
        is_split = isinstance(saved, datasets.DatasetDict)
        self._split = self._choose(list(saved)) if is_split else self._choice.split or "train"
        dataset = saved[self._split] if is_split else saved
        self.files = [Path(file["filename"]) for file in dataset.cache_files]
        return dataset

    def _open_built(self) -> Any:
        import datasets
        from huggingface_hub import HfFileSystem

        choice = self._choice
        open_builder = partial(datasets.load_dataset_builder, self.name, choice.subset, revision=choice.revision)
        builder = open_builder()
        self._split = self._choose(list(map(str, builder.config.data_files or builder.info.splits)))
        if self._is_local:
            self.files = list(map(Path, builder.config.data_files[self._split]))
            self.has_plain_files = builder.name in ("json", "csv") and not getattr(builder.config, "field", None)
            return None if self.has_plain_files else builder.as_streaming_dataset(self._split)
        if builder.name == "cache" and not datasets.config.HF_HUB_OFFLINE:
            self._say_why_cached()
        self._file_system = HfFileSystem(endpoint=datasets.config.HF_ENDPOINT, token=builder.token)
        self._version = f"{builder.hash} {builder.config.name}"  # the hash is the commit's
        if builder.name == "csv":
            # pandas would read "NA" as a null and "007" as a number.
            names: Any = next(iter(builder.as_streaming_dataset(self._split.partition("[")[0])), {})
            cells = datasets.Features({name: datasets.Value("string") for name in names})
            builder = open_builder(features=cells, keep_default_na=False, na_values=[""])
        if choice.streaming:
            return builder.as_streaming_dataset(self._split)
        self._download = _Download(builder)
        return None

    def _say_why_cached(self) -> None:
        """`datasets` warns that it could not be found, whatever happened."""
        from seqshard.hub_errors import ask_hub
        from seqshard.notices import say_once

        if failure := ask_hub(self.name, "dataset", self._choice.revision):
            say_once(f"{self.name} is taken from the cache, which may hold another commit, because {failure}")

    def _choose(self, splits: list[str]) -> str:
        choice = self._choice
        usual = ("validation", "test") if choice.held_out else ("train",)
        split = choice.split or next((name for name in usual if name in splits), None)
        if split is None and len(splits) == 1 and not choice.held_out:
            return splits[0]
        can_slice = not (self._is_local or choice.streaming)
        if split is None or (split.partition("[")[0] if can_slice else split) not in splits:
            raise DataError(
                f"{self.name} has no split called {split or ' or '.join(usual)}. Set "
                f"data.{'eval' if choice.held_out else 'train'}_split to one of {', '.join(splits)}."
            )
        return split

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except Exception as error:  # the network, the hub and every reader have their own kinds
            if not self._is_local and (failure := self._hub_failure(error)):
                raise DataError(f"{self.name} cannot be loaded: {failure}") from None
            cause = reason(error.__cause__ if isinstance(error.__cause__, ValueError) else error)
            what = "a dataset" if self._is_local else "a dataset on the hub"
            raise DataError(
                f"{self.name} cannot be read as {what} ({shortened(cause, 300)}). Check its files and data.subset."
            ) from None

    def _hub_failure(self, error: Exception) -> str | None:
        import datasets

        from seqshard.hub_errors import OFFLINE, hub_failure

        if datasets.config.HF_HUB_OFFLINE:  # which HF_DATASETS_OFFLINE sets too
            return OFFLINE if isinstance(error, ConnectionError) else None
        return hub_failure(error, self.name, "dataset", self._choice.revision)

    def records(self, seed: int | None) -> Iterator[Record]:
        from seqshard.data.files.arrow_files import BATCH_ROWS, batch_records

        with self._reading():
            # A fork, such as a DataLoader's worker, gets a new shared instance. Copying ours gives it the answers.
            copy(self._file_system)
            dataset = self._download.split(self._split) if self._download else self._dataset
            count = getattr(dataset, "num_shards", 1)
            for index in in_order(range(count), seed):
                shard = dataset.shard(count, index) if count > 1 else dataset
                name = f"{self.name}, split {self._split}" + (f", shard {index + 1}" if count > 1 else "")
                folder = Path(self.name) if self._is_local else Path()
                yield from batch_records(shard.with_format("arrow").iter(BATCH_ROWS), name, folder)

    def identity(self, full: bool) -> str:
        return digest_of(self._version, self._split, files_digest(self.files, full))

    def describe(self) -> str:
        return f"split {self._split} of a dataset" + ("" if self._is_local else " on the hub")
