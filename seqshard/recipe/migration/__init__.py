"""Resume a recipe's run that began under earlier rules for reading or ordering its data.

A checkpoint's place in the data is a count of steps, and its schedule ends with the last step. Both hold only under
the documents, the packing and the order that the run began with. So it keeps them to its end, and its later
checkpoints say so. order.py has version 1 of the order. reading.py has version 1 of how samples are read, with the
formats in records.py and the search for turns in turns.py.
"""

from collections.abc import Callable
from typing import Any

from seqshard.data.files.locations import Opened
from seqshard.errors import RecipeError
from seqshard.notices import say_once
from seqshard.recipe.data import Inputs
from seqshard.recipe.migration.order import LEARNING_RATE, keep_order
from seqshard.recipe.migration.reading import OldInputs
from seqshard.recipe.schema import Recipe

# Their names in a run's identity. Version 1 wrote neither.
ORDER = "the version of the data's order"
READING = "the version of how samples are read"


def migrate(
    saved_run: dict[str, Any], recipe: Recipe, vision: bool, say: Callable[[str], None], opened: Opened | None = None
) -> tuple[Recipe, Inputs]:
    """`recipe` with the saved run's defaults, and that run's rows in its order."""
    has_old_order, has_old_reading = (saved_run.get(name, 1) == 1 for name in (ORDER, READING))
    newer: dict[str, Any] = {}
    if has_old_reading:
        newer |= {"data.reasoning": recipe.data.reasoning, "data.last_turn_only": recipe.data.last_turn_only}
    if has_old_order or has_old_reading:
        newer |= {"data.eval_fraction": recipe.data.eval_fraction, "a weight in data.train": recipe.data.shares}
    if key := next((key for key, value in newer.items() if value), None):
        raise RecipeError(
            f"The run to resume began before there was {key}. Remove the key to go on as it began, or "
            "start anew with resume=false overwrite=true or in another output_dir."
        )
    if has_old_reading:
        say_once(
            "This run began under earlier rules for reading samples. It keeps them, so that none is repeated or "
            "skipped. A new run gets the corrections, such as those to how reasoning and the ends of turns are learned."
        )
    inputs = (OldInputs if has_old_reading else Inputs)(recipe, vision, say, opened)
    if has_old_order:
        say_once("This run began with steps of samples of like length. It keeps that order, so that none is repeated.")
        recipe = recipe.with_default_rate(LEARNING_RATE)
        keep_order(inputs)
    return recipe, inputs
