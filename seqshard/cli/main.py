"""The command line's arguments."""

import os
from pathlib import Path
from typing import Annotated

import typer

from seqshard.cli.inspect import inspect_data
from seqshard.cli.launch import launch
from seqshard.cli.plan import plan
from seqshard.cli.train import report, train_on_this_rank
from seqshard.cli.verify import verify
from seqshard.errors import RecipeError
from seqshard.recipe.schema import load_recipe

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Exact sequence-parallel fine-tuning of Hugging Face models."""


@app.command()
def train(
    recipe: Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys to change, as in train.learning_rate=1e-5."),
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Start this many ranks here. Leave it out under a launcher.")
    ] = None,
) -> None:
    """Fine-tune a model on chats, text, preferences or rewards."""
    overrides = overrides or []
    if "WORLD_SIZE" not in os.environ:
        # Each rank reads the recipe too, but only after the seconds that importing torch takes.
        try:
            load_recipe(recipe, overrides).check_world_size(ranks or 1)
        except RecipeError as error:
            raise typer.Exit(report(str(error))) from None
        if ranks is not None and ranks > 1:
            raise typer.Exit(launch(["train", "--", str(recipe), *overrides], ranks))
    raise typer.Exit(train_on_this_rank(recipe, overrides, ranks))


@app.command()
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
    raise typer.Exit(inspect_data(file, model, overrides or [], samples, width))


app.command()(verify)
app.command()(plan)
