"""Resume a recipe's run that began under earlier rules for reading or ordering its data.

A checkpoint's place in the data is a count of steps, and its schedule ends with the last step. Both hold only under
the documents, the packing and the order that the run began with. So it keeps them to its end, and its later
checkpoints say so. order.py has version 1 of the order. reading.py has version 1 of how samples are read, with the
formats in records.py and the search for turns in turns.py.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from seqshard.data.files.locations import Opened
from seqshard.errors import DataError, RecipeError
from seqshard.notices import say_once
from seqshard.recipe.data import Inputs, cache_folder
from seqshard.recipe.migration.order import LEARNING_RATE, keep_order
from seqshard.recipe.migration.reading import OldInputs
from seqshard.recipe.schema import Recipe

# Their names in a run's identity. Version 1 wrote neither of the first two.
ORDER = "the version of the data's order"
READING = "the version of how samples are read"
FINGERPRINT = "the training data's fingerprint"


def migrate(
    saved_run: dict[str, Any], recipe: Recipe, vision: bool, say: Callable[[str], None], opened: Opened | None = None
) -> tuple[Recipe, Inputs]:
    """`recipe` with the saved run's defaults, and that run's rows in its order."""
    has_old_order = saved_run.get(ORDER, 1) == 1
    if has_old_order:
        say_once("This run began with steps of samples of like length. It keeps that order, so that none is repeated.")
        recipe = recipe.with_default_rate(LEARNING_RATE)

    def read(kind: type[Inputs], say: Callable[[str], None]) -> Inputs:
        inputs = kind(recipe, vision, say, opened)
        if has_old_order:
            keep_order(inputs)
        return inputs

    if saved_run.get(READING, 1) != 1:
        return recipe, read(Inputs, say)
    # A stream's fingerprint does not cover its tokens, so it cannot tell whether today's rules give the same.
    if READING not in saved_run and not recipe.data.streaming:
        with suppress(DataError):  # they refuse some samples that version 1 took
            inputs = read(Inputs, (lines := list[str]()).append)
            if inputs.fingerprint() == saved_run.get(FINGERPRINT):
                held_out = OldInputs.readings(recipe, vision, opened)[1:]
                if [one.cached(cache_folder(recipe)).digest for one in held_out] == inputs.digests()[1:]:
                    say("\n".join(lines))
                    return recipe, inputs
    if recipe.data.reasoning is not None:
        raise RecipeError(
            "The run to resume began before there was data.reasoning. Remove the key to go on as it began, or start "
            "anew with resume=false overwrite=true or in another output_dir."
        )
    say_once(
        "This run began under earlier rules for reading samples. It keeps them, so that none is repeated or skipped. "
        "A new run gets the corrections, such as those to how reasoning and the ends of turns are learned."
    )
    return recipe, read(OldInputs, say)
