"""What a recipe trains on: the model's tokenizer or processor, the rows, and their collator."""

import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, PreTrainedConfig, ProcessorMixin

from seqshard.data.dataset import Entry, Reading, StoredRows, default_folder
from seqshard.data.digests import array_digest, digest_of
from seqshard.data.document import Document
from seqshard.data.files.hub import Choice
from seqshard.data.files.locations import NameLists, Opened, locate_all, open_hub_datasets
from seqshard.data.formats.pairs import PairSchema, ScoredPairSchema
from seqshard.data.formats.prompts import PromptSchema
from seqshard.data.formats.sft import Schema
from seqshard.data.packing import Row, RowSampler, Steps, collate_rows, pack
from seqshard.data.prepare import CHANGES, Rules, Tally
from seqshard.data.regrouping import Regrouping
from seqshard.data.stream import RowStream, Window
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError, RecipeError
from seqshard.notices import say_once
from seqshard.parallel.sync import from_all_ranks, on_first_rank, raise_on_all_ranks
from seqshard.recipe.architecture import load_pretrained
from seqshard.recipe.data_checks import ModelLimits, check_can_stop, data_notes
from seqshard.recipe.schema import Recipe

MEDIA = ".seqshard-media"
_VISION_PACKAGES = {"PIL": "pillow", "torchvision": "torchvision", "av": "av"}
_SCHEMAS = {"sft": Schema, "dpo": PairSchema, "reward": ScoredPairSchema, "ppo": PromptSchema, "grpo": PromptSchema}


class Inputs:
    """Construction talks to no other rank. `processor` is the tokenizer of a model without `vision`.

    A row is packed documents, `[chosen, rejected]` or `[prompt]`, as the recipe's method needs.
    """

    reading_version = 2
    """Checkpoints hold it. Raise it when a record gives other documents than before, and add to migration/."""
    _schemas: Mapping[str, type[Schema]] = _SCHEMAS
    _reading = Reading

    def __init__(self, recipe: Recipe, vision: bool, say: Callable[[str], None], opened: Opened | None = None) -> None:
        self._recipe, self._say = recipe, say
        self._train, *held_out = readings(recipe, vision, opened, self._schemas, self._reading)
        self.processor = self._train.processor
        self.collator: Callable[[Sequence[Row]], dict[str, Tensor]] = collate_rows
        if self._train.media is not None:
            from seqshard.data.vision.collate import VisionCollator

            self.collator = VisionCollator(self._train.media)
        size = self._train.rules.schema.row_size
        self._packs, self._row_size = recipe.data.packing and size is None, size or 1
        self._limits = ModelLimits(response=recipe.data.max_length - recipe.sample_length)
        self._entries: list[Entry] = []
        self.has_separate_paths = False
        self.train_rows = self._stream(self._train) if recipe.data.streaming else self._stored(self._train)
        # Held-out data is read many times, and each sample must count once, so it is never streamed.
        self.eval_rows = self._stored(held_out[0]) if held_out else None
        if self._train.media is not None:
            from seqshard.data.vision.media import sized_processor

            # The saved one scales as the run did. The reader keeps the original, so caches and fingerprints stay.
            has_videos = recipe.data.streaming or self._entries[0].tally.videos > 0
            self.processor = sized_processor(self.processor, self._train.media.budget, has_videos)

    def _stored(self, reading: Reading) -> StoredRows:
        data = self._recipe.data
        entry = reading.cached(cache_folder(self._recipe))
        packing = pack(entry.documents.lengths, data.max_length if self._packs else None, self._row_size)
        rows = StoredRows(entry.documents, replace(packing, document_costs=entry.documents.attention_costs()))
        self._entries.append(entry)
        fill = f", {entry.tally.tokens / (len(rows) * data.max_length):.1%} full" if self._packs else ""
        unit = reading.rules.schema.kind if reading.rules.schema.row_size else "rows"
        self._say(f"{reading.name}: {entry.tally.summary()}; {len(rows):,} {unit}{fill}")
        for note in data_notes(reading, entry.tally):
            self._say(note)
        return rows

    def _stream(self, reading: Reading) -> RowStream:
        data, train = self._recipe.data, self._recipe.train
        first = next(reading.documents(Tally()))  # data that is wrong throughout fails before the model is loaded
        # So that a run does not resume in a working folder that has other files of these names.
        files = (file for placed in first.media for file in placed.medium.files)
        self._first_media = [file.digest.hex() for file in files if file.depends_on_working_folder]
        self._say(f"{reading.name}: streamed from {reading.describe()}")
        replicas = max(dist.get_world_size() // (self._recipe.sp * self._recipe.pp), 1) if dist.is_initialized() else 1
        steps = Steps(replicas * train.batch_size * train.accumulation_steps, replicas, train.batch_size)
        window = Window(data.buffer_tokens, data.max_length, self._packs, self._row_size)
        # A worker that was spawned does not know its rank.
        say = None if dist.is_initialized() and dist.get_rank() else say_once
        return RowStream(_CheckedPass(reading, self._limits), window, steps, train.seed, say)

    @property
    def has_forks(self) -> bool:
        """Of the training data, or of as much as has been streamed."""
        rows = self.train_rows
        return rows.has_forks if isinstance(rows, RowStream) else self._entries[0].tally.forks > 0

    def separate_paths(self, cause: str, held_out_too: bool) -> None:
        """For forwards that share no prefix, in which a row of trees would have many times `data.max_length` tokens."""
        note = f"As {cause}, each path of a sample is a document of its own, and computes the common prefix again."
        self.has_separate_paths, counts = True, []
        if isinstance(self.train_rows, RowStream):
            self.train_rows.separate_paths = note
        elif self.has_forks:
            self.train_rows = self.train_rows.with_separate_paths()
            counts.append(_size(self.train_rows, "training"))
        if held_out_too and self.eval_rows is not None and self._entries[-1].tally.forks:
            self.eval_rows = self.eval_rows.with_separate_paths()
            counts.append(_size(self.eval_rows, "held-out"))
        if counts:
            self._say(f"{note} That makes {' and '.join(counts)}.")

    def documents(self) -> Iterator[Document]:
        return (document for rows in (self.train_rows, self.eval_rows or ()) for row in rows for document in row)

    def check_tokens(self, vocabulary: int, position_limit: int | None) -> None:
        """A stream's documents are checked as they come."""
        self._limits.set_embeddings(vocabulary, position_limit)
        self._check_stored()

    def check_context(self, config: PreTrainedConfig) -> None:
        self._limits.set_context(config, self._recipe.data.max_length)
        self._check_stored()

    def check_can_stop(self) -> None:
        check_can_stop(self._train, self._recipe.method)

    def _check_stored(self) -> None:
        for entry in self._entries:
            if fault := self._limits.fault(entry.largest_id, int(entry.documents.path_lengths.max())):
                raise RecipeError(fault)

    def train_order(self, step_rows: int, regrouping: Regrouping | None = None) -> RowSampler | None:
        """A sampler over `train_rows` for steps of so many rows, or None for a stream, which orders itself."""
        if isinstance(self.train_rows, RowStream):
            self.train_rows.regrouping = regrouping
            return None
        train = self._recipe.train
        replicas = max(step_rows // (train.batch_size * train.accumulation_steps), 1)
        return self.train_rows.order(Steps(step_rows, replicas, train.batch_size), train.seed, regrouping)

    def sample_logs(self) -> dict[str, int]:
        """What has been done to training samples that were invalid or too long, under each rule that is on."""
        data, rows = self._recipe.data, self.train_rows
        counts = rows.changes() if isinstance(rows, RowStream) else vars(self._entries[0].tally)
        possible = {
            "truncated": data.overlong == "truncate",
            "split": data.overlong == "split",
            "dropped": data.overlong in ("truncate", "drop"),
            "skipped": data.skip_invalid,
        }
        return {f"samples_{key}": counts[key] for key in CHANGES if possible[key]}

    def fingerprint(self) -> str:
        """Equal for equal training rows, on any rank, machine and mesh. Of a stream, only file ends are read."""
        data = self._recipe.data
        if isinstance(self.train_rows, RowStream):
            return digest_of(self._train.identity(), self._packs, data.buffer_tokens, *self._first_media)
        packing = self.train_rows.packing
        return digest_of(self._entries[0].digest, array_digest(packing.members), array_digest(packing.edges))

    def check_same_on_all_ranks(self) -> None:
        """A rank that alone skipped a sample would take another number of steps, and the others would wait."""
        checksums = from_all_ranks(digest_of(self.fingerprint(), [entry.digest for entry in self._entries]))
        if others := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
            raise DataError(
                f"Ranks 0 and {others[0]} loaded different samples from {self._train.name} or data.eval. Give "
                "every machine the same files, and set data.skip_invalid: false to see any that one cannot read."
            )

    def remove_stored_media(self) -> None:
        """Downloads are kept after a failure, for the next try, but are no part of a checkpoint."""
        shutil.rmtree(self._recipe.output_dir / MEDIA, ignore_errors=True)


def hub_datasets_of_first_rank(recipe: Recipe) -> Opened:
    """Every rank must make this call. Opening one takes several requests, and the Hub limits those of an account."""
    answer = on_first_rank(lambda: pickle.dumps(open_hub_datasets(_name_lists(recipe))), DataError)
    with raise_on_all_ranks(DataError):
        opened: Opened = pickle.loads(answer)
    return opened


def readings(
    recipe: Recipe,
    vision: bool,
    opened: Opened | None = None,
    schemas: Mapping[str, type[Schema]] = _SCHEMAS,
    reading: type[Reading] = Reading,
) -> list[Reading]:
    """Of the training data, and of the held-out data if there is any. Nothing is tokenized yet."""
    data, keys = recipe.data, recipe.vision
    processor = _load_processor(recipe) if vision else load_pretrained(AutoTokenizer, recipe)
    if data.chat_template is not None:
        try:
            processor.chat_template = data.chat_template.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise RecipeError(f"data.chat_template cannot be read: {error}.") from None
    media = None
    if vision:
        # These need the vision extra.
        from seqshard.data.vision.media import Budget, MediaReader

        budget = Budget(keys.image_pixels, keys.frame_pixels, keys.video_fps, keys.max_frames)
        media = MediaReader(processor, budget, keys.max_source_pixels)

    schema = schemas[recipe.method](data.format, data.columns or {})
    rules = Rules(recipe.sample_length, data.overlong, data.skip_invalid, schema)
    sources, lists = Sources(Path(), recipe.output_dir / MEDIA, keys.allow_urls), _name_lists(recipe)
    return [
        reading(_shown(names), locations, processor, rules, sources, media, data.workers, data.reasoning)
        for (names, _), locations in zip(lists, locate_all(lists, schema, opened), strict=True)
    ]


def cache_folder(recipe: Recipe) -> Path:
    return recipe.data.cache_dir.expanduser() if recipe.data.cache_dir else default_folder()


@dataclass(frozen=True)
class _CheckedPass:
    reading: Reading
    limits: ModelLimits

    def __call__(self, seed: int, tally: Tally) -> Iterator[Document]:
        for document in self.reading.documents(tally, seed):
            if fault := self.limits.fault(int(document.ids.max()), document.longest):
                raise DataError(fault)
            yield document


def _name_lists(recipe: Recipe) -> NameLists:
    data = recipe.data
    choice = Choice(data.subset, data.revision, data.train_split, streaming=data.streaming)
    wanted = [(data.train, choice), (data.eval, replace(choice, split=data.eval_split, held_out=True))]
    return [(names if isinstance(names, tuple) else (names,), choice) for names, choice in wanted if names]


def _size(rows: StoredRows, kind: str) -> str:
    return f"{rows.packing.lengths.sum():,} tokens in {len(rows):,} {kind} rows"


def _shown(names: Sequence[Path]) -> str:
    return str(names[0]) + (f" and {len(names) - 1:,} more" if names[1:] else "")


def _load_processor(recipe: Recipe) -> Any:
    if missing := [package for module, package in _VISION_PACKAGES.items() if find_spec(module) is None]:
        raise RecipeError(
            f"{recipe.model.name} is a vision-language model, which needs {' and '.join(missing)}. Install "
            "seqshard's vision extra (in a checkout: pip install '.[vision]')."
        )
    processor = load_pretrained(AutoProcessor, recipe)
    if not isinstance(processor, ProcessorMixin):
        raise RecipeError(f"{recipe.model.name} has no image processor. Save the model's processor in that folder.")
    return processor
