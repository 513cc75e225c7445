"""Which media a recipe's run reads and trains on. `train`, `plan` and `inspect` all ask here.

Data without media gives a run on text: it needs only the tokenizer, and the encoders are frozen. So the records are
searched before the model is loaded, with no tokenizing and no decoding, and the token cache keeps the answer.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from seqshard.data.dataset import cached
from seqshard.data.digests import digest_of
from seqshard.data.document import Document
from seqshard.data.files.locations import Files, Location, Opened, pointing_to_entry
from seqshard.data.files.records import Record
from seqshard.data.formats.columns import renamed
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.parts import names_sound
from seqshard.data.formats.sft import Schema
from seqshard.data.prepare import Tally
from seqshard.errors import DataError, RecipeError, SampleError, TextOnlyError
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.families.base import FAMILIES
from seqshard.recipe.architecture import encoders_of
from seqshard.recipe.data import cache_folder, located
from seqshard.recipe.data_sources import Wanted, wanted_sources
from seqshard.recipe.schema import Recipe

_MEDIA = "the media of the run"
"""Its name in a run's identity."""
# Their runs on text have the processor's documents too. Their streams may bring media at any time.
_ALWAYS_WITH_PROCESSOR = (
    *("glm4v", "glm4v_moe", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("qwen4", "qwen4_exp", "qwen4_moe"),
)
_STREAM_START, _FILE_START = 1000, 8
"""So many records of a stream are searched. Its files share them, but each gives at least the second number."""
_MALFORMED = "malformed"


@dataclass(frozen=True)
class RunMedia:
    has_processor: bool = False
    """Whether the data is read with the model's processor, and not with its tokenizer alone."""
    kinds: tuple[str, ...] = ()
    """Of "image", "video" and "audio": those whose encoders train, unless the recipe freezes them."""
    late: tuple[str, ...] = ()
    """The model's other kinds, if it is an error that a stream brings one after all."""

    def identity(self, recipe: Recipe, model_type: str) -> dict[str, Any]:
        """Nothing, where `run_media` takes a checkpoint that says nothing for this."""
        is_implied = _is_users_own(model_type) or not (self.has_processor or (self.late and recipe.data.skip_invalid))
        values = {key: list(one) if isinstance(one, tuple) else one for key, one in asdict(self).items()}
        return {} if is_implied else {_MEDIA: values}

    def notes(self, recipe: Recipe) -> Iterator[str]:
        if not self.has_processor and (keys := recipe.vision.model_dump(exclude_defaults=True)):
            yield f"No media were found in the data, so this is a run on text, without vision.{next(iter(keys))}."


def run_media(
    recipe: Recipe,
    config: PreTrainedConfig | None,
    opened: Opened | None = None,
    saved_run: dict[str, Any] | None = None,
    use_cache: bool = True,
) -> RunMedia:
    """`saved_run` is the identity in the checkpoint to resume. It talks to no other rank, and all find the same."""
    if config is None or not (encoders := _kinds_by_weights(config)):
        return RunMedia()
    began_with_all = saved_run is not None and _MEDIA not in saved_run
    has_all = config.model_type in _ALWAYS_WITH_PROCESSOR and (recipe.data.streaming or began_with_all)
    if has_all or _is_users_own(config.model_type):
        return RunMedia(True, tuple(chain(*encoders)))
    if saved_run is not None:
        return _resumed(recipe, saved_run, tuple(chain(*encoders)))
    return searched_media(recipe, config, opened, use_cache)


def searched_media(
    recipe: Recipe, config: PreTrainedConfig, opened: Opened | None = None, use_cache: bool = True
) -> RunMedia:
    """By the data and `vision.media` alone, also for a run that trains its encoders whatever the data."""
    if not (encoders := _kinds_by_weights(config)):
        return RunMedia()
    possible, data, asked = tuple(chain(*encoders)), recipe.data, set(recipe.vision.media or ())
    has_processor = config.model_type in _ALWAYS_WITH_PROCESSOR
    source_kinds = partial(_source_kinds, recipe, opened, use_cache, has_processor)

    def search(held_out: bool, wanted: list[tuple[str, ...]], found: set[str]) -> set[str]:
        for source in (one for one in wanted_sources(data) if one.choice.held_out == held_out):
            if missing := [kinds for kinds in wanted if found.isdisjoint(kinds)]:
                found = found | source_kinds(source, missing)
        return found

    found = search(False, encoders, _with_sound(asked, recipe))
    kinds = tuple(kind for own in encoders if not found.isdisjoint(own) for kind in own)
    found = search(True, [possible], found)
    # Of media that the model cannot take, or that are malformed, only the processor's reading gives the true cause.
    has_processor |= not found.isdisjoint(possible) or bool(found and not data.skip_invalid)
    may_come_late = data.streaming and not (has_processor and recipe.vision.freeze_tower)
    return RunMedia(has_processor, kinds, tuple(kind for kind in possible if may_come_late and kind not in kinds))


def check_same_media(media: RunMedia) -> None:
    """Every rank must make this call. Ranks that train different weights would wait for each other."""
    everyone = from_all_ranks(media)
    if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
        raise DataError(
            f"Ranks 0 and {others[0]} found different kinds of media in data.train or data.eval. Give every machine "
            "the same files."
        )


def _kinds_by_weights(config: PreTrainedConfig) -> list[tuple[str, ...]]:
    """Kinds that train the same modules are together."""
    groups: dict[tuple[str, ...], tuple[str, ...]] = {}
    for kinds, encoder in encoders_of(config).items():
        groups[encoder.parts] = groups.get(encoder.parts, ()) + kinds
    return list(groups.values())


def _is_users_own(model_type: str) -> bool:
    return model_type in FAMILIES and not FAMILIES[model_type].__module__.startswith("seqshard.")


def _resumed(recipe: Recipe, saved_run: dict[str, Any], possible: tuple[str, ...]) -> RunMedia:
    if (saved := saved_run.get(_MEDIA)) is not None:
        media = RunMedia(saved["has_processor"], tuple(saved["kinds"]), tuple(saved["late"]))
    else:  # it may have been skipping its media as invalid
        media = RunMedia(late=possible if recipe.data.streaming and not recipe.data.skip_invalid else ())
    if new := [kind for kind in recipe.vision.media or () if kind not in media.kinds]:
        raise RecipeError(
            f"vision.media has {new[0]}, but the run to resume began without that. Take it out to go on as the run "
            "began, or start anew with resume=false overwrite=true or in another output_dir."
        )
    return media


def _with_sound(kinds: set[str], recipe: Recipe) -> set[str]:
    return kinds | {"audio"} if recipe.vision.video_sound and "video" in kinds else kinds


def _source_kinds(
    recipe: Recipe,
    opened: Opened | None,
    use_cache: bool,
    has_processor: bool,
    source: Wanted,
    wanted: list[tuple[str, ...]],
) -> set[str]:
    """The search ends once it has found one kind of each tuple in `wanted`."""
    schema, locations = located(recipe, source, opened)

    def search(records: Iterable[Record]) -> set[str]:
        found: set[str] = set()
        hears = any("audio" in kinds for kinds in wanted)
        with pointing_to_entry(source.own_keys):
            for kinds in filter(None, map(partial(_record_kinds, schema, hears, has_processor), records)):
                found |= _with_sound(kinds, recipe)
                if not any(map(found.isdisjoint, wanted)):
                    break
        return found

    if recipe.data.streaming and not source.choice.held_out:
        return search(chain.from_iterable(map(_start, locations)))
    records = (record for location in locations for record in location.records(None))
    if not use_cache:
        return search(records)

    def prepare(tally: Tally, seen: dict[Path, str]) -> Collection[Document]:
        tally.remarks.update(dict.fromkeys(search(records), 1))
        return ()

    settings = type(schema).__name__, asdict(schema), wanted, recipe.vision.video_sound, has_processor
    key = digest_of("media", settings, list(map(_stamp, locations)))
    return set(cached(cache_folder(recipe), key, prepare).tally.remarks)


def _record_kinds(schema: Schema, hears: bool, has_processor: bool, record: Record) -> set[str]:
    """Read as text first if the run may be one on text: there a column called "image" may name a container."""
    try:
        if has_processor:
            return _shown_kinds(schema, record)
        schema.example(record, False)
        is_unheard = hears and isinstance(record.fields, dict) and names_sound(renamed(record.fields, schema.columns))
    except TextOnlyError:
        with suppress(SampleError):
            return _shown_kinds(schema, record)
        return {_MALFORMED}
    except SampleError:
        return set()  # tokenizing names it
    if is_unheard:  # for other models, such a file is only where a text came from
        raise DataError(
            f"{record.origin}: it has a sound, but goes through no chat template, which would give that its place. "
            "Write it as messages. To train on the text alone, give the column another name with data.columns."
        )
    return set()


def _shown_kinds(schema: Schema, record: Record) -> set[str]:
    chats = [one for one in schema.example(record, True).samples if isinstance(one, Conversation)]
    return {part.kind for chat in chats for part in chat.media}


def _start(location: Location) -> Iterator[Record]:
    parts: list[Location] = [Files((file,)) for file in location.files] if isinstance(location, Files) else [location]
    for part in parts:
        yield from islice(part.records(None), max(_STREAM_START // len(parts), _FILE_START))


def _stamp(location: Location) -> list[Any]:
    """Changes with the content, without another pass over it."""
    paths = [file.path for file in location.files] if isinstance(location, Files) else location.files
    return [location.identity(full=False), [(str(path.resolve()), path.stat().st_ctime_ns) for path in paths]]
