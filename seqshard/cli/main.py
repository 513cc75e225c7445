"""The `seqshard` command. Each subcommand imports torch only once its arguments are known to be valid."""

import typer

from seqshard.cli.inspect import inspect
from seqshard.cli.plan import plan
from seqshard.cli.train import train
from seqshard.cli.verify import verify

app = typer.Typer(
    help="Exact sequence-parallel fine-tuning of Hugging Face models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (train, inspect, verify, plan):
    app.command()(command)
