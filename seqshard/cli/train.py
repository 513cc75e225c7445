"""`seqshard train`: start ranks on this machine with torch's elastic launcher, or be one of them."""

import logging
import os
import signal
import socket
import sys
import traceback
import uuid
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from seqshard.cli.common import quick_imports, report
from seqshard.errors import BAD_INPUT, RecipeError
from seqshard.plan.choices import KEYS
from seqshard.recipe.schema import Recipe, load_recipe

_SECONDS_TO_EXIT = 20
# From SIGTERM to SIGKILL. torch's 30 seconds would not cover a long step and a save.
_SECONDS_TO_SAVE = 3600
_STATUSES = (BAD_INPUT, 128 + signal.SIGTERM, 128 + signal.SIGINT)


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
            with quick_imports():
                _check(load_recipe(recipe, overrides), ranks or 1)
        except RecipeError as error:
            raise typer.Exit(report(str(error))) from None
        if ranks is not None and ranks > 1:
            raise typer.Exit(_launch(["train", "--", str(recipe), *overrides], ranks))
    raise typer.Exit(_train_on_this_rank(recipe, overrides, ranks))


def _check(recipe: Recipe, ranks: int) -> None:
    recipe.check_world_size(ranks)
    if recipe.train.arguments or recipe.lora.arguments or recipe.train.report_to:
        from seqshard.recipe.training_args import check_arguments

        check_arguments(recipe, ranks)


def _launch(arguments: list[str], ranks: int) -> int:
    """Run `python -m seqshard *arguments` on each rank, and give the exit status."""
    with quick_imports():
        import torch
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

        from seqshard.parallel.mesh import training_accelerator

    if training_accelerator() is not None and ranks > (devices := torch.accelerator.device_count()):
        return report(
            f"--ranks is {ranks}, but this machine has {devices} devices, and each rank needs its own. "
            "Lower it, or set ACCELERATE_USE_CPU=1 to train on the CPU."
        )
    # torch's default is the cores that this process may use, which the ranks must share.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
    if "lo" in (name for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    # The ranks have said what went wrong, and the launcher's account would bury it.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)

    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=str(uuid.uuid4()),
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    try:
        elastic_launch(config, sys.executable)("-u", "-m", "seqshard", *arguments)
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        # SIGTERM is how the launcher itself stops the others, and no rank can tell what killed another.
        for rank, status in statuses.items():
            if status < 0 and status != -signal.SIGTERM:
                report(f"Rank {rank} was killed by {error.failures[rank].signal_name()}.")
        return next((status for status in _STATUSES if status in statuses.values()), 1)
    except SignalException as error:
        report(f"All ranks have stopped, on {error.sigval.name}.")
        return 128 + error.sigval
    return 0


def _train_on_this_rank(path: Path, overrides: list[str], ranks: int | None) -> int:
    with quick_imports():
        import torch.distributed as dist

        from seqshard.parallel.mesh import init_mesh
        from seqshard.parallel.sync import raise_on_all_ranks
        from seqshard.recipe.run import FineTuning
        from seqshard.trainer.faults.reporting import needs_traceback, plan_command, status_of
        from seqshard.trainer.faults.watch import watched

    # The ranks join before anything is read, so that a mistake is printed once and stops them all.
    try:
        world = init_mesh()
    except ValueError as error:
        return report(str(error))
    if world.device.type == "cpu":  # accelerate imports DeepSpeed if it is installed, which would warn of that
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    status = 0
    try:
        with watched(partial(plan_command, world.device)) as watch:
            with raise_on_all_ranks(RecipeError):
                if ranks not in (None, size := world.world_size):
                    raise RecipeError(f"--ranks is {ranks}, but the launcher started {size}. Leave --ranks out.")
                recipe = load_recipe(path, overrides)
                recipe.check_world_size(size)
            # The plan would keep any of its own choices that it is given.
            its_own = *KEYS.values(), "layer_ranges", "data.max_length"
            keys = [key for key in overrides if key.partition("=")[0].lower() not in its_own]
            watch.plan = partial(plan_command, world.device, str(path), recipe.data.max_length, *keys)
            FineTuning(recipe, init_mesh(sp=recipe.sp, pp=recipe.pp, ep=recipe.ep)).run()
            dist.barrier(device_ids=None if world.device.type == "cpu" else [world.device.index])
    except BaseException as error:  # `watched` has told its cause
        if needs_traceback(error):
            traceback.print_exc()
        status = status_of(error)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # a reward function may have left its handler
        signal.alarm(_SECONDS_TO_EXIT)  # closing a group with a collective under way may never end
    dist.destroy_process_group()
    return status
