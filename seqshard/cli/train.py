"""One rank of `seqshard train`. Like the rest of the command line, it imports torch only once it must."""

import os
import re
import sys
from pathlib import Path

from seqshard.cli.imports import quick_imports
from seqshard.errors import BatchError, CheckpointError, RewardError, UnsupportedModelError
from seqshard.trainer.recipe import RecipeError
from seqshard.trainer.recipe_files import load_recipe

BAD_INPUT = 2

# torch puts this before the message of an error that a DataLoader worker raised.
_WORKER_TRACEBACK = re.compile(r"Caught \w+ in DataLoader worker.*\nseqshard[\w.]+Error: ", re.DOTALL)


def report(message: str) -> int:
    """Print a user's mistake as one line, and give the exit status for it."""
    print("seqshard:", *message.splitlines(), file=sys.stderr, flush=True)
    return BAD_INPUT


def train_on_this_rank(path: Path, overrides: list[str], ranks: int | None) -> int:
    with quick_imports():
        import torch.distributed as dist

        from seqshard.data.errors import DataError
        from seqshard.parallel.mesh import init_mesh
        from seqshard.parallel.roll_call import first_failure
        from seqshard.trainer.job import FineTuning

    # The ranks join before anything is read, so that a mistake is printed once and stops them all.
    world_size = init_mesh().world_size
    mistake: Exception | None = None
    try:
        if ranks not in (None, world_size):
            raise RecipeError(f"--ranks is {ranks}, but the launcher started {world_size}. Leave --ranks out.")
        recipe = load_recipe(path, overrides)
        recipe.check_world_size(world_size)
    except RecipeError as error:
        mistake = error
    if not (failure := first_failure(mistake)):
        try:
            job = FineTuning(recipe, init_mesh(sp=recipe.sp, pp=recipe.pp))
        except (RecipeError, DataError, UnsupportedModelError) as error:
            mistake = error
        failure = first_failure(mistake)

    if failure is None:
        try:
            job.run()
        except (DataError, BatchError, CheckpointError, RewardError) as error:  # the trainer raises one on every rank
            failure = dist.get_rank(), _WORKER_TRACEBACK.sub("", str(error))
    if failure and os.environ.get("LOCAL_RANK", "0") == "0":
        report(failure[1])
    # A launcher kills the other ranks when one exits with an error, perhaps before it has printed or saved.
    dist.barrier()
    dist.destroy_process_group()
    return BAD_INPUT if failure else 0
