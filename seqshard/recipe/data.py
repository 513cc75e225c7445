"""What a recipe trains on: the model's tokenizer or processor, the rows, and their collator."""

import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, PreTrainedConfig, ProcessorMixin

from seqshard.data.dataset import Documents, Entry, Reading, StoredRows, default_folder
from seqshard.data.digests import array_digest, digest_of
from seqshard.data.document import Document
from seqshard.data.files.locations import Location, Opened, locate, open_hub_datasets, pointing_to_entry
from seqshard.data.formats.last_turn import LastTurnSchema
from seqshard.data.formats.pairs import PairSchema, ScoredPairSchema
from seqshard.data.formats.prompts import PromptSchema
from seqshard.data.formats.sft import Schema
from seqshard.data.mixing import Mix, MixedRows, MixedStream, StoredMix
from seqshard.data.packing import Row, RowSampler, Steps, collate_rows, pack
from seqshard.data.prepare import CHANGES, Rules, Tally
from seqshard.data.regrouping import Regrouping
from seqshard.data.selection import Part, SelectedDocuments, hold_out
from seqshard.data.stream import Pass, RowStream, Window
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError, RecipeError
from seqshard.notices import say_once
from seqshard.parallel.sync import from_all_ranks, on_first_rank, raise_on_all_ranks
from seqshard.recipe.architecture import load_pretrained
from seqshard.recipe.data_checks import ModelLimits, check_can_stop, check_has_turns, checked_for_media, data_notes
from seqshard.recipe.data_sources import (
    Size,
    Wanted,
    check_can_hold_out,
    check_repeats,
    mix_lines,
    percent,
    wanted_sources,
)
from seqshard.recipe.schema import Recipe
from seqshard.recipe.tools import offered_tools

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
        data, sources = recipe.data, wanted_sources(recipe.data)
        found = list(zip(sources, readings(recipe, vision, opened, self._schemas, self._reading), strict=True))
        self._train = {source.label: reading for source, reading in found if not source.choice.held_out}
        first = found[0][1]
        self.processor, self._schema = first.processor, first.rules.schema
        self.collator: Callable[[Sequence[Row]], dict[str, Tensor]] = collate_rows
        if first.media is not None:
            from seqshard.data.vision.collate import VisionCollator

            self.collator = VisionCollator(first.media)
        self._packs, self._row_size = data.packing and self._schema.row_size is None, self._schema.row_size or 1
        self._row_tokens = data.max_length if self._packs else None
        self._limits = ModelLimits(response=data.max_length - recipe.sample_length)
        self._entries: list[Entry] = []
        """Of all stored sources."""
        self._train_entries: list[Entry] = []
        self.has_separate_paths = False
        self.held_out: dict[str, StoredRows] = {}
        """For each source, by the name that its metrics have."""
        self.train_rows = self._stream() if data.streaming else self._stored_training()
        # Held-out data is read many times, and each sample must count once, so it is never streamed.
        self.held_out |= {source.label: self._stored(reading) for source, reading in found if source.choice.held_out}
        if first.media is not None:
            from seqshard.data.vision.media import sized_processor

            # The saved one scales as the run did. The reader keeps the original, so caches and fingerprints stay.
            has_videos = data.streaming or any(entry.tally.videos for entry in self._train_entries)
            self.processor = sized_processor(self.processor, first.media.budget, has_videos)

    @property
    def eval_dataset(self) -> StoredRows | dict[str, StoredRows] | None:
        """As a trainer takes it."""
        return self.held_out if len(self.held_out) > 1 else next(iter(self.held_out.values()), None)

    def _cached(self, reading: Reading) -> Entry:
        self._entries.append(entry := reading.cached(cache_folder(self._recipe)))
        return entry

    def _packed(self, documents: Documents) -> StoredRows:
        packing = pack(documents.lengths, self._row_tokens, self._row_size)
        return StoredRows(documents, replace(packing, document_costs=documents.attention_costs()))

    def _stored(self, reading: Reading) -> StoredRows:
        rows = self._packed((entry := self._cached(reading)).documents)
        self._say(f"{reading.name}: {entry.tally.summary()}; {self._row_count(rows)}")
        for note in data_notes(reading, entry.tally):
            self._say(note)
        return rows

    def _row_count(self, rows: StoredRows) -> str:
        fill = f", {rows.packing.sizes().mean() / self._recipe.data.max_length:.1%} full" if self._packs else ""
        return f"{len(rows):,} {self._schema.kind if self._schema.row_size else 'rows'}{fill}"

    def _stored_training(self) -> StoredRows:
        rows = self._stored(next(iter(self._train.values()))) if self._is_plain else self._mixed()
        self._train_entries = list(self._entries)
        if self._recipe.data.last_turn_only:
            check_has_turns([entry.tally for entry in self._train_entries])
        return rows

    @property
    def _is_plain(self) -> bool:
        """Whether the training data is all of one source."""
        return len(self._train) == 1 and not self._recipe.data.eval_fraction

    @property
    def _names_sources(self) -> bool:
        """Rewards are logged for each."""
        return len(self._train) > 1 and self._recipe.is_rewarded

    def _mixed(self) -> StoredRows:
        data, seed = self._recipe.data, self._recipe.train.seed
        parts, sizes = list[Part](), list[Size]()
        for label, reading in self._train.items():
            entry = self._cached(reading)
            for note in (f"{reading.name}: {entry.tally.summary()}", *data_notes(reading, entry.tally)):
                self._say(note)
            samples = (part := Part.all_of(entry.documents)).samples
            if data.eval_fraction:
                check_can_hold_out(reading.name, samples, data.eval_fraction)
                part, held_out = hold_out(entry.documents, data.eval_fraction, seed)
                self.held_out[label] = self._packed(SelectedDocuments([held_out]))
            parts.append(part)
            sizes.append(Size(reading.name, part.samples, part.tokens, samples - part.samples))
        check_repeats(sizes, data.shares)
        documents = SelectedDocuments(parts, list(self._train) if self._names_sources else ())
        if data.shares is None:
            rows = self._packed(documents)
        else:
            mix, counts = Mix(data.shares, seed, self._row_tokens, self._row_size), [size.samples for size in sizes]
            rows = MixedRows.of(documents, StoredMix(mix, documents.lengths, np.array(documents.edges), counts))
        for line in (f"An epoch has {self._row_count(rows)}:", *mix_lines(sizes, data.shares)):
            self._say(line)
        return rows

    def _stream(self) -> RowStream:
        data, train = self._recipe.data, self._recipe.train
        self._first_media: list[str] = []
        for at, reading in enumerate(self._train.values()):
            first = next(reading.documents(Tally()))  # data that is wrong throughout fails before the model is loaded
            # So that a run does not resume in a working folder that has other files of these names.
            files = (file for placed in first.media for file in placed.medium.files)
            self._first_media += [file.digest.hex() for file in files if file.depends_on_working_folder]
            share = f"; {percent(data.shares[at])} of the samples drawn, repeated as needed" if data.shares else ""
            self._say(f"{reading.name}: streamed from {reading.describe()}{share}")
        replicas = max(dist.get_world_size() // (self._recipe.sp * self._recipe.pp), 1) if dist.is_initialized() else 1
        steps = Steps(replicas * train.batch_size * train.accumulation_steps, replicas, train.batch_size)
        window = Window(data.buffer_tokens, data.max_length, self._packs, self._row_size)
        # A worker that was spawned does not know its rank.
        say = None if dist.is_initialized() and dist.get_rank() else say_once
        reads: dict[str, Pass] = {
            one.name: _CheckedPass(one, self._limits, label * self._names_sources) for label, one in self._train.items()
        }
        if len(reads) > 1:
            return MixedStream(reads, data.shares, window, steps, train.seed, say)
        return RowStream(next(iter(reads.values())), window, steps, train.seed, say)

    @property
    def has_forks(self) -> bool:
        """Of the training data, or of as much as has been streamed."""
        rows = self.train_rows
        return rows.has_forks if isinstance(rows, RowStream) else _has_forks(rows)

    def separate_paths(self, cause: str, held_out_too: bool) -> None:
        """For forwards that share no prefix, in which a row of trees would have many times `data.max_length` tokens."""
        note = f"As {cause}, each path of a sample is a document of its own, and computes the common prefix again."
        self.has_separate_paths, counts = True, []
        if isinstance(self.train_rows, RowStream):
            self.train_rows.separate_paths = note
        elif self.has_forks:
            self.train_rows = self.train_rows.with_separate_paths()
            counts.append(_size([self.train_rows], "training"))
        if held_out_too and (forked := {label: rows for label, rows in self.held_out.items() if _has_forks(rows)}):
            self.held_out |= {label: rows.with_separate_paths() for label, rows in forked.items()}
            counts.append(_size(list(self.held_out.values()), "held-out"))
        if counts:
            self._say(f"{note} That makes {' and '.join(counts)}.")

    def documents(self) -> Iterator[Document]:
        return (document for rows in (self.train_rows, *self.held_out.values()) for row in rows for document in row)

    def check_tokens(self, vocabulary: int, position_limit: int | None) -> None:
        """A stream's documents are checked as they come."""
        self._limits.set_embeddings(vocabulary, position_limit)
        self._check_stored()

    def check_context(self, config: PreTrainedConfig) -> None:
        self._limits.set_context(config, self._recipe.data.max_length)
        self._check_stored()

    def refuse_late_media(self, kinds: Sequence[str]) -> None:
        """Those that the start of a stream lacks."""
        self._limits.late_media = kinds

    def check_can_stop(self) -> None:
        for reading in self._train.values():
            check_can_stop(reading, self._recipe.data_method)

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
        stored = {key: sum(getattr(entry.tally, key) for entry in self._train_entries) for key in CHANGES}
        counts = rows.changes() if isinstance(rows, RowStream) else stored
        possible = {
            "truncated": data.overlong == "truncate",
            "split": data.overlong == "split",
            "dropped": data.overlong in ("truncate", "drop"),
            "skipped": data.skip_invalid,
        }
        return {f"samples_{key}": counts[key] for key in CHANGES if possible[key]}

    def settings(self) -> dict[str, Any]:
        """Those that `fingerprint` covers too, by the names that a refusal to resume gives."""
        data = self._recipe.data
        settings = {"data.eval_fraction": data.eval_fraction, "data.last_turn_only": data.last_turn_only}
        seed = {"train.seed": self._recipe.train.seed} if data.shares or data.eval_fraction else {}
        return {"each source's share, by the weights in data.train,": data.shares, **settings, **seed}

    def fingerprint(self) -> str:
        """Equal for equal training rows, on any rank, machine and mesh. Of a stream, only file ends are read."""
        data = self._recipe.data
        mix: list[Any] = [] if self._is_plain else [data.shares, data.eval_fraction]
        if isinstance(rows := self.train_rows, RowStream):
            sources = [reading.identity() for reading in self._train.values()]
            return digest_of(*sources, self._packs, data.buffer_tokens, *self._first_media, *mix)
        sources, packing = [entry.digest for entry in self._train_entries], rows.packing
        mix += [rows.documents.digest()] if isinstance(rows.documents, SelectedDocuments) else []
        return digest_of(*sources, array_digest(packing.members), array_digest(packing.edges), *mix)

    def held_out_fingerprint(self) -> str:
        """Of `data.eval`. `fingerprint` covers what `data.eval_fraction` holds out."""
        return digest_of(list(self.held_out), [entry.digest for entry in self._entries[len(self._train_entries) :]])

    def check_same_on_all_ranks(self) -> None:
        """A rank that alone skipped a sample would take another number of steps, and the others would wait."""
        checksums = from_all_ranks(digest_of(self.fingerprint(), [entry.digest for entry in self._entries]))
        if others := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
            raise DataError(
                f"Ranks 0 and {others[0]} loaded different samples from data.train or data.eval. Give "
                "every machine the same files, and set data.skip_invalid: false to see any that one cannot read."
            )

    def remove_stored_media(self) -> None:
        """Downloads are kept after a failure, for the next try, but are no part of a checkpoint."""
        shutil.rmtree(self._recipe.output_dir / MEDIA, ignore_errors=True)


def hub_datasets_of_first_rank(recipe: Recipe) -> Opened:
    """Every rank must make this call. Opening one takes several requests, and the Hub limits those of an account."""
    answer = on_first_rank(lambda: pickle.dumps(open_hub_sources(recipe)), DataError)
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
    """One for each of `wanted_sources`. Nothing is tokenized yet."""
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

        budget = Budget(keys.image_pixels, keys.frame_pixels, keys.video_fps, keys.max_frames, keys.video_sound)
        media = MediaReader(processor, budget, keys.max_source_pixels)

    media_sources, own_tokens = Sources(Path(), recipe.output_dir / MEDIA, keys.allow_urls), recipe.model.special_tokens
    settings = media_sources, media, data.workers, data.reasoning, sorted(own_tokens or ())
    found = []
    for source in wanted_sources(data):
        schema, locations = located(recipe, source, opened, schemas)
        rules = Rules(recipe.sample_length, data.overlong, data.skip_invalid, schema)
        found.append(reading(source.name, locations, processor, rules, *settings, source.own_keys))
    return found


def located(
    recipe: Recipe, source: Wanted, opened: Opened | None, schemas: Mapping[str, type[Schema]] = _SCHEMAS
) -> tuple[Schema, list[Location]]:
    kind, choice = LastTurnSchema if recipe.data.last_turn_only else schemas[recipe.data_method], source.choice
    with pointing_to_entry(source.own_keys):
        tools: dict[str, Any] = {"tools": offered} if (offered := offered_tools(recipe)) else {}
        schema = kind(source.format, source.columns, **tools)
        return schema, [(opened or {}).get((name, choice)) or locate(name, schema, choice) for name in source.paths]


def cache_folder(recipe: Recipe) -> Path:
    return recipe.data.cache_dir.expanduser() if recipe.data.cache_dir else default_folder()


@dataclass(frozen=True)
class _CheckedPass:
    reading: Reading
    limits: ModelLimits
    source: str = ""

    def __call__(self, seed: int, tally: Tally) -> Iterator[Document]:
        for document in checked_for_media(self.reading, self.limits.late_media, tally, seed):
            if fault := self.limits.fault(int(document.ids.max()), document.longest):
                raise DataError(fault)
            yield replace(document, source=self.source) if self.source else document


def open_hub_sources(recipe: Recipe) -> Opened:
    opened: Opened = {}
    for source in wanted_sources(recipe.data):
        with pointing_to_entry(source.own_keys):
            new = [name for name in source.paths if (name, source.choice) not in opened]
            opened = {**opened, **open_hub_datasets(new, source.choice)}
    return opened


def _has_forks(rows: StoredRows) -> bool:
    return len(rows.documents.path_lengths) > len(rows.documents.lengths)


def _size(sources: Sequence[StoredRows], kind: str) -> str:
    tokens = sum(int(rows.packing.sizes().sum()) for rows in sources)
    return f"{tokens:,} tokens in {sum(map(len, sources)):,} {kind} rows"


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
