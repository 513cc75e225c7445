"""`seqshard inspect`: read data as training would, and say what the model would learn from it."""

import io
import sys
import tempfile
import time
from array import array
from pathlib import Path
from typing import Annotated

import typer

from seqshard.cli.common import report
from seqshard.errors import DataError, RecipeError, one_line
from seqshard.recipe.schema import Recipe, make_recipe

_NO_LIMIT = 2**31
_NO_EFFECT = ("eval", "eval_split", "packing", "cache_dir", "buffer_tokens")
_OTHER_KEYS = ("method", "rl.max_new_tokens", "model.trust_remote_code")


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
) -> None:
    """Count the documents, tokens and targets in data, and show what would be learned."""
    with tempfile.TemporaryDirectory(prefix="seqshard-") as scratch:
        try:
            text = _summary(_recipe(file, model, overrides or [], Path(scratch)), samples, width)
        except (RecipeError, DataError) as error:
            raise typer.Exit(report(one_line(str(error)))) from None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the same bytes in every locale
    print(text)


def _recipe(name: str, model: str, overrides: list[str], scratch: Path) -> Recipe:
    given = {key.lower(): value for key, _, value in (override.partition("=") for override in overrides)}
    for override in overrides:
        section, _, key = (full_key := override.partition("=")[0].lower()).partition(".")
        has_effect = full_key in _OTHER_KEYS or (section in ("data", "vision") and key not in _NO_EFFECT)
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


def _summary(recipe: Recipe, samples: int, width: int) -> str:
    from transformers import AutoConfig

    from seqshard.cli.inspect_text import counts, histogram, printable, shown_row
    from seqshard.data.dataset import with_progress
    from seqshard.data.prepare import Tally
    from seqshard.recipe.architecture import load_pretrained, trains_on_media
    from seqshard.recipe.data import readings

    folder = Path(recipe.model.name)
    is_only_a_tokenizer = folder.is_dir() and not (folder / "config.json").exists()
    model_type = None if is_only_a_tokenizer else load_pretrained(AutoConfig, recipe).model_type
    (reading,) = readings(recipe, trains_on_media(recipe, model_type))
    _note(printable(f"{reading.name}: {reading.describe()}"))
    started, tally, lengths, shown = time.perf_counter(), Tally(), array("q"), []
    schema, documents = reading.rules.schema, iter(with_progress(reading.documents(tally)))
    for number, row in enumerate(zip(*[documents] * (schema.row_size or 1), strict=True), 1):
        lengths.append(max(map(len, row)))
        if number <= samples:
            shown.append(shown_row(schema.kind, number, row, reading.tokenizer, width))

    formats = ", ".join(f"{count:,} {name}" for name, count in tally.formats.items())
    _note(f"Samples read in {time.perf_counter() - started:.1f} s: {formats}")
    for note in tally.notes():
        _note(printable(note))
    return "\n\n".join([counts(schema.kind, tally), histogram(lengths), *shown])


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
