"""One rank of `seqshard train`. Like the rest of the command line, it imports torch only once it must."""

import signal
import sys
import traceback
from functools import partial
from pathlib import Path

from seqshard.cli.imports import quick_imports
from seqshard.errors import BAD_INPUT, RecipeError
from seqshard.plan.choices import KEYS
from seqshard.recipe.schema import load_recipe

_SECONDS_TO_EXIT = 20


def report(message: str) -> int:
    """Print a user's mistake as one line, and give the exit status for it."""
    print("seqshard:", *message.splitlines(), file=sys.stderr, flush=True)
    return BAD_INPUT


def train_on_this_rank(path: Path, overrides: list[str], ranks: int | None) -> int:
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
            FineTuning(recipe, init_mesh(sp=recipe.sp, pp=recipe.pp)).run()
            dist.barrier(device_ids=None if world.device.type == "cpu" else [world.device.index])
    except BaseException as error:  # `watched` has told its cause
        if needs_traceback(error):
            traceback.print_exc()
        status = status_of(error)
        signal.alarm(_SECONDS_TO_EXIT)  # closing a group with a collective under way may never end
    dist.destroy_process_group()
    return status
