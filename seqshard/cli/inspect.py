"""`seqshard inspect`: read data as training would, and say what the model would learn from it."""

import io
import sys
import tempfile
import time
from array import array
from pathlib import Path

from seqshard.cli.train import report
from seqshard.errors import DataError, RecipeError, one_line
from seqshard.recipe.schema import Recipe, make_recipe

_NO_LIMIT = 2**31
_NO_EFFECT = ("eval", "eval_split", "packing", "cache_dir", "buffer_tokens")
_OTHER_KEYS = ("method", "rl.max_new_tokens", "model.trust_remote_code")


def inspect_data(name: str, model: str, overrides: list[str], samples: int, width: int) -> int:
    """Gives the exit status."""
    with tempfile.TemporaryDirectory(prefix="seqshard-") as scratch:
        try:
            text = _summary(_recipe(name, model, overrides, Path(scratch)), samples, width)
        except (RecipeError, DataError) as error:
            return report(one_line(str(error)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the same bytes in every locale
    print(text)
    return 0


def _recipe(name: str, model: str, overrides: list[str], scratch: Path) -> Recipe:
    given = {key.lower(): value for key, _, value in (override.partition("=") for override in overrides)}
    for override in overrides:
        section, _, key = (whole_key := override.partition("=")[0].lower()).partition(".")
        has_effect = whole_key in _OTHER_KEYS or (section in ("data", "vision") and key not in _NO_EFFECT)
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
    from seqshard.cli.inspect_text import counts, histogram, printable, shown_row
    from seqshard.data.dataset import with_progress
    from seqshard.data.prepare import Tally
    from seqshard.recipe.data import readings

    (reading,) = readings(recipe, _takes_media(recipe))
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


def _takes_media(recipe: Recipe) -> bool:
    from transformers import AutoConfig

    from seqshard.patches.families.base import FAMILIES, VisionFamily
    from seqshard.recipe.data import load_pretrained

    folder = Path(recipe.model.name)
    is_only_a_tokenizer = folder.is_dir() and not (folder / "config.json").exists()
    family = None if is_only_a_tokenizer else FAMILIES.get(load_pretrained(AutoConfig, recipe).model_type)
    vision = family is not None and issubclass(family, VisionFamily)
    if not vision and (keys := recipe.vision.model_dump(exclude_unset=True, exclude_none=True)):
        raise RecipeError(f"vision.{next(iter(keys))} is set, but seqshard trains this model on text only. Remove it.")
    return vision


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
