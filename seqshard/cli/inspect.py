"""`seqshard inspect`: read data as training would, and say what the model would learn from it."""

import io
import sys
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from seqshard.cli.common import report
from seqshard.errors import DataError, RecipeError, one_line
from seqshard.recipe.schema import Recipe, is_recipe, load_recipe, make_recipe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from seqshard.data.dataset import Reading
    from seqshard.data.prepare import Tally

_NO_LIMIT = 2**31
_NO_EFFECT = ("eval", "eval_split", "packing", "cache_dir", "buffer_tokens")
_MODEL_KEYS = ("revision", "trust_remote_code", "rope_scaling", "special_tokens")
_OTHER_KEYS = ("method", "distill.on_policy", "rl.max_new_tokens", *(f"model.{key}" for key in _MODEL_KEYS))


def inspect(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A data file, a folder, a quoted pattern, a hub name or a recipe.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="A recipe's method, data and vision keys, as in method=dpo."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The model whose tokenizer and chat template to use. A recipe names its own."
        ),
    ] = None,
    samples: Annotated[int, typer.Option(min=0, help="Show this many documents of each source.")] = 3,
    width: Annotated[
        int, typer.Option(min=0, help="Show this many characters of each prompt and answer. 0 shows all.")
    ] = 600,
    paths: Annotated[int, typer.Option(min=0, help="Show this many paths of each document. 0 shows all.")] = 8,
) -> None:
    """Count the documents, tokens and targets in data, and show what would be learned."""
    with tempfile.TemporaryDirectory(prefix="seqshard-") as scratch:
        try:
            _inspect(_recipe(file, model, overrides or [], Path(scratch)), samples, width, paths)
        except (RecipeError, DataError) as error:
            raise typer.Exit(report(one_line(str(error)))) from None


def _recipe(name: str, model: str | None, overrides: list[str], scratch: Path) -> Recipe:
    if is_recipe(name) and not any(override.lower().startswith("data.format=") for override in overrides):
        return load_recipe(
            Path(name), [*overrides, *([f"model.name={model}"] if model else []), f"output_dir={scratch}"]
        )
    if model is None:
        raise RecipeError(f"{name} is no recipe, so its model is unknown. Add --model NAME.")
    given = {key.lower(): value for key, _, value in (override.partition("=") for override in overrides)}
    for override in overrides:
        section, _, key = (full_key := override.partition("=")[0].lower()).partition(".")
        has_effect = full_key in _OTHER_KEYS or (section in ("data", "vision") and key not in _NO_EFFECT)
        has_effect |= full_key.startswith("model.config.")
        if "=" not in override or not has_effect:
            raise RecipeError(
                f"{override!r} does not change how data is read. Give one file, folder or quoted pattern, and then "
                "keys such as method=dpo or data.max_length=4096."
            )
    data = {"train": name, "max_length": _NO_LIMIT}
    settings = {"output_dir": scratch, "model": {"name": model}, "data": data, "train": {"max_steps": 1}}
    if given.get("method", "").strip().lower() in ("ppo", "grpo"):
        settings["rl"] = {"reward_functions": ["never:called"]}  # a recipe must name one
    if given.get("method", "").strip().lower() == "distill":
        settings["distill"] = {"teacher": "never/loaded"}
    return make_recipe(settings, overrides, "inspect")


class _Read(NamedTuple):
    tally: "Tally"
    samples: int
    longest: int
    largest_id: int


def _inspect(recipe: Recipe, samples: int, width: int, paths: int) -> None:
    """What the model cannot take is refused last, as the samples often show why."""
    from transformers import AutoConfig

    from seqshard.cli.inspect_text import printable
    from seqshard.recipe.architecture import check_vision_keys, load_pretrained
    from seqshard.recipe.data import open_hub_sources, readings
    from seqshard.recipe.data_checks import check_can_stop, check_has_turns
    from seqshard.recipe.data_sources import wanted_sources
    from seqshard.recipe.media import run_media
    from seqshard.recipe.saved_adapter import resolve_adapter

    recipe = resolve_adapter(recipe)
    folder = Path(recipe.model.name)
    is_only_a_tokenizer = folder.is_dir() and not (folder / "config.json").exists()
    config = None if is_only_a_tokenizer else load_pretrained(AutoConfig, recipe)
    check_vision_keys(recipe, config)
    media = run_media(recipe, config, opened := open_hub_sources(recipe), use_cache=False)
    for note in media.notes(recipe):
        _note(note)
    found, sources = readings(recipe, media.has_processor, opened), wanted_sources(recipe.data)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the same bytes in every locale
    results = list[_Read]()
    for source, reading in zip(sources, found, strict=True):
        if len(sources) > 1:
            title = f"== data.{'eval' if source.choice.held_out else 'train'}: {source.name}"
            print("\n" * bool(results) + printable(title), flush=True)
        results.append(_show(reading, () if source.choice.held_out else media.late, samples, width, paths))

    count = sum(not source.choice.held_out for source in sources)
    if count > 1 or recipe.data.eval_fraction:
        _show_mix(recipe, [source.name for source in sources[:count]], results[:count])
    if recipe.data.last_turn_only:
        check_has_turns([result.tally for result in results[:count]])
    for reading in found[:count]:
        check_can_stop(reading, recipe.data_method)
    if config is not None:
        _check_limits(
            recipe,
            config,
            len(found[0].tokenizer),
            max(one.largest_id for one in results),
            max(one.longest for one in results),
        )


def _show(reading: "Reading", late_media: Sequence[str], samples: int, width: int, paths: int) -> _Read:
    from seqshard.cli.inspect_text import counts, histogram, shown_row
    from seqshard.data.dataset import with_progress
    from seqshard.data.prepare import Tally
    from seqshard.recipe.data_checks import checked_for_media, data_notes

    tally, lengths, sample_count, largest_id, shown = Tally(), array("q"), 0, 0, []
    schema, documents = reading.rules.schema, iter(with_progress(checked_for_media(reading, late_media, tally)))
    for number, row in enumerate(zip(*[documents] * (schema.row_size or 1), strict=True), 1):
        lengths.extend([max(one.longest for one in row)] if schema.row_size else row[0].path_lengths)
        largest_id = max(largest_id, *(int(one.ids.max()) for one in row))
        sample_count += not row[0].continues
        if number <= samples:
            shown.append(shown_row(schema.kind, number, row, reading.tokenizer, width, paths))

    for note in data_notes(reading, tally):
        _note(note)
    of_paths = tally.forks > 0 and not schema.row_size
    print("\n\n".join([counts(schema.kind, tally), histogram(lengths, of_paths), *shown]), flush=True)
    return _Read(tally, sample_count, max(lengths), largest_id)


def _show_mix(recipe: Recipe, names: Sequence[str], results: Sequence[_Read]) -> None:
    from seqshard.cli.inspect_text import printable
    from seqshard.data.selection import held_out_count
    from seqshard.recipe.data_sources import Size, check_can_hold_out, check_repeats, mix_lines

    data, sizes = recipe.data, []
    for name, (tally, samples, _, _) in zip(names, results, strict=True):
        if data.eval_fraction:
            check_can_hold_out(name, samples, data.eval_fraction)
        kept = samples - (held_out_count(samples, data.eval_fraction) if data.eval_fraction else 0)
        sizes.append(Size(name, kept, round(tally.tokens * kept / samples), samples - kept))
    title = "== The mix" + " (its tokens are estimated, as the seed chooses what is held out)" * bool(
        data.eval_fraction
    )
    print("\n".join(["", title, *map(printable, mix_lines(sizes, data.shares))]), flush=True)
    if not data.streaming:
        check_repeats(sizes, data.shares)


def _check_limits(recipe: Recipe, config: "PreTrainedConfig", tokens: int, largest_id: int, longest: int) -> None:
    from seqshard.recipe.data_checks import ModelLimits

    limits, has_limit = ModelLimits(response=recipe.data.max_length - recipe.sample_length), _has_limit(recipe)
    limits.set_context(config, recipe.data.max_length if has_limit else longest + limits.response)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    if vocabulary is not None and (recipe.model.special_tokens or recipe.adapter is not None):
        vocabulary = max(vocabulary, tokens)  # the embeddings grow as the model is loaded
    limits.set_embeddings(vocabulary, _learned_positions(config))
    # Without data.max_length, one is here to choose it.
    if fault := limits.fault(largest_id, longest if has_limit else 0):
        raise RecipeError(fault)
    if fault := limits.fault(largest_id, longest):
        _note(fault)


def _has_limit(recipe: Recipe) -> bool:
    return recipe.data.max_length != _NO_LIMIT


def _learned_positions(config: "PreTrainedConfig") -> int | None:
    from seqshard.patches.families.base import FAMILIES, registered_family
    from seqshard.patches.rope import position_limit
    from seqshard.patches.structure import auto_class_of
    from seqshard.recipe.architecture import on_meta_device
    from seqshard.trainer.context_length import has_rope

    if has_rope(config) or config.model_type not in FAMILIES:
        return None
    model = on_meta_device(auto_class_of(config), config)
    return position_limit(registered_family(model).decoder(model))


def _note(message: str) -> None:
    from seqshard.cli.inspect_text import printable

    print(printable(message), file=sys.stderr, flush=True)
