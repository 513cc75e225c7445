"""`seqshard verify`: compare a model on several ranks with the stock one."""

from typing import Annotated

import typer

from seqshard.cli.common import quick_imports, report


def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a model's folder or a YAML recipe.")],
    sp: Annotated[
        int | None, typer.Option(min=1, help="The ranks to a sequence. By default the recipe's, or 2.")
    ] = None,
    ep: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The ranks that share out the routed experts. By default the recipe's, or as many of --sp as can.",
        ),
    ] = None,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Shrink the architecture from its config, and read no weights.")
    ] = False,
    length: Annotated[int | None, typer.Option(min=1, help="The tokens in the packed batch. By default 48.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
) -> None:
    """Compare a model's loss and gradients under sequence and expert parallelism with one process's."""
    with quick_imports():
        import transformers

        from seqshard.verification.verify import verify as run

    transformers.logging.set_verbosity_error()
    try:
        verdict = run(model, sp, ep=ep, tiny=tiny, length=length, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise typer.Exit(report(str(error))) from None
    print(verdict)
    raise typer.Exit(0 if verdict.passed else 1)
