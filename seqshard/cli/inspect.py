"""`seqshard inspect`: read data as training would, and say what the model would learn from it."""

import io
import sys
import tempfile
from array import array
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seqshard.cli.common import report
from seqshard.errors import DataError, RecipeError, one_line
from seqshard.recipe.schema import Recipe, make_recipe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_NO_LIMIT = 2**31
_NO_EFFECT = ("eval", "eval_split", "packing", "cache_dir", "buffer_tokens")
_OTHER_KEYS = ("method", "rl.max_new_tokens", "model.trust_remote_code", "model.rope_scaling")


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A data file, a folder, a quoted pattern or a hub name.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="The model whose tokenizer and chat template to use.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="A recipe's method, data and vision keys, as in method=dpo."),
    ] = None,
    samples: Annotated[int, typer.Option(min=0, help="Show this many documents.")] = 3,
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


def _recipe(name: str, model: str, overrides: list[str], scratch: Path) -> Recipe:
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
    return make_recipe(settings, overrides, "inspect")


def _inspect(recipe: Recipe, samples: int, width: int, paths: int) -> None:
    """What the model cannot take is refused last, as the samples often show why."""
    from transformers import AutoConfig

    from seqshard.cli.inspect_text import counts, histogram, shown_row
    from seqshard.data.dataset import with_progress
    from seqshard.data.prepare import Tally
    from seqshard.recipe.architecture import load_pretrained, trains_on_media
    from seqshard.recipe.data import readings
    from seqshard.recipe.data_checks import ModelLimits, check_can_stop, data_notes

    folder = Path(recipe.model.name)
    is_only_a_tokenizer = folder.is_dir() and not (folder / "config.json").exists()
    config = None if is_only_a_tokenizer else load_pretrained(AutoConfig, recipe)
    (reading,) = readings(recipe, trains_on_media(recipe, config and config.model_type))
    tally, lengths, largest_id, shown = Tally(), array("q"), 0, []
    schema, documents = reading.rules.schema, iter(with_progress(reading.documents(tally)))
    for number, row in enumerate(zip(*[documents] * (schema.row_size or 1), strict=True), 1):
        lengths.extend([max(one.longest for one in row)] if schema.row_size else row[0].path_lengths)
        largest_id = max(largest_id, *(int(one.ids.max()) for one in row))
        if number <= samples:
            shown.append(shown_row(schema.kind, number, row, reading.tokenizer, width, paths))

    for note in data_notes(reading, tally):
        _note(note)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the same bytes in every locale
    of_paths = tally.forks > 0 and not schema.row_size
    print("\n\n".join([counts(schema.kind, tally), histogram(lengths, of_paths), *shown]), flush=True)

    check_can_stop(reading, recipe.method)
    if config is None:
        return
    limits, has_limit = ModelLimits(response=recipe.data.max_length - recipe.sample_length), _has_limit(recipe)
    limits.set_context(config, recipe.data.max_length if has_limit else max(lengths) + limits.response)
    limits.set_embeddings(getattr(config.get_text_config(), "vocab_size", None), _learned_positions(config))
    # Without data.max_length, one is here to choose it.
    if fault := limits.fault(largest_id, max(lengths) if has_limit else 0):
        raise RecipeError(fault)
    if fault := limits.fault(largest_id, max(lengths)):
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
