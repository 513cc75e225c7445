"""Recipes that read a hub's dataset, set up on ranks that have never heard of it. HF_ENDPOINT is read at import."""

import json
import multiprocessing
import os
import time
from pathlib import Path

import datasets
import torch.distributed as dist
from huggingface_hub import constants, get_session
from torch.utils.data import DataLoader

import seqshard
from seqshard.errors import DataError
from seqshard.recipe.run import FineTuning
from tests.support.commands import free_port
from tests.support.processes import ON_CPU
from tests.support.recipes import recipe_in


def start_each(folder, runs):
    """A run is a number of ranks and a recipe's overrides. Prints its ranks' results, and marks it for the server."""
    datasets.config.USE_PARQUET_EXPORT = False  # that is another host's
    context = multiprocessing.get_context("fork")
    for number, (size, overrides) in enumerate(runs):
        get_session().get(f"{constants.ENDPOINT}/next-run")
        port = free_port()
        arguments = [(Path(folder), number, rank, size, port, overrides) for rank in range(size)]
        ranks = [context.Process(target=_rank, args=own) for own in arguments]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        assert not any(rank.exitcode for rank in ranks)


def _rank(folder, number, rank, size, port, overrides):
    """Rank 0 is on one machine, and the others on another. The two share no cache."""
    cache = folder / f"run-{number}-machine-{min(rank, 1)}"
    constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE = str(cache / "hub"), cache / "datasets"
    datasets.config.DOWNLOADED_DATASETS_PATH = cache / "downloads"
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update(ON_CPU, MASTER_ADDR="127.0.0.1", **{name: str(value) for name, value in place.items()})
    if "data.train=someone/limited" in overrides:
        time.sleep = lambda seconds: None  # between the tries of a request
    mesh = seqshard.init_mesh(sp=size)
    try:
        inputs = FineTuning(recipe_in(folder, "smollm2-135m", f"sp={size}", "data.eval=null", *overrides), mesh).inputs
        rows = DataLoader(inputs.train_rows, batch_size=None, num_workers=2, collate_fn=len)
        result = {"fingerprint": inputs.fingerprint(), "documents": sum(rows)}
    except DataError as error:
        result = str(error)
    results = [None] * size
    dist.all_gather_object(results, result)
    if rank == 0:
        print("result", json.dumps(results), flush=True)
