"""A long run whose lengths keep changing holds no more at its end than after its first steps."""

import gc
import random
from collections import Counter

import psutil
import pytest
import torch
from transformers import TrainerCallback

from tests.support.batches import make_documents
from tests.support.launchers import launched
from tests.support.models import tiny
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow

LONGEST, WARM_UP = 330, 30
LIMITS = {"tensor bytes": 0, "tensors": 0, "objects": 100, "resident bytes": 8 * 2**20}


class Readings(TrainerCallback):
    def __init__(self, steps):
        self.steps, self.values, self.kinds = steps, [], []

    def on_step_end(self, args, state, control, **_):
        if state.global_step in self.steps:
            gc.collect()
            objects = gc.get_objects()
            tensors = [one for one in objects if issubclass(type(one), torch.Tensor)]
            # Earlier tests on these ranks may have left tensors without memory, as torch.compile does.
            plain = [one for one in tensors if type(one) in (torch.Tensor, torch.nn.Parameter)]
            storages = {one.untyped_storage(): one.untyped_storage().nbytes() for one in plain}
            counts = sum(storages.values()), len(tensors), len(objects), psutil.Process().memory_info().rss
            self.kinds.append(Counter([type(one).__name__ for one in objects]))
            self.values.append(dict(zip(LIMITS, counts, strict=True)))


def growth(mesh, model, folder, steps, leaks=False):
    """Each step has a new length, but the two that are compared hold the same batch, and have fetched the same one."""
    lengths = [LONGEST, *random.Random(0).sample(range(20, LONGEST), steps)]
    lengths[WARM_UP - 1 : WARM_UP + 1] = lengths[-2:]
    documents = [one for length in lengths for one in make_documents([length // 3, length - length // 3])]
    samples = [{"input_ids": one.ids.tolist(), "labels": one.labels.tolist()} for one in documents]
    kept, readings = {}, Readings((1, WARM_UP, steps))  # the first reading fills caches of its own
    if leaks:  # a cache by length
        model.model.norm.register_forward_hook(lambda _, __, out: kept.update({out.shape: out.new_ones(2**17)}))
    options = {"train_dataset": samples, "callbacks": [readings]}
    run = {"optim": "adamw_torch", "learning_rate": 1e-3, "gradient_accumulation_steps": 1, "logging_steps": 10}
    with launched({}):
        make_trainer(mesh, model, folder, options, max_steps=steps, train_sampling_strategy="sequential", **run).train()
    _, before, after = readings.values
    grown = {name: after[name] - before[name] for name in LIMITS}
    print(
        f"Rank {mesh.sp_rank}: {after}, grown by {grown}: {(readings.kinds[2] - readings.kinds[1]).most_common(5)}",
        flush=True,
    )
    return [name for name, limit in LIMITS.items() if grown[name] > limit]


def test_memory_stays_flat_over_300_steps(ranks, tmp_path):
    assert ranks(sp=2).run(growth, tiny(), tmp_path, 300) == [[], []]


def test_a_cache_by_length_would_be_seen(ranks, tmp_path):
    for over in ranks(sp=2).run(growth, tiny(), tmp_path, WARM_UP + 10, leaks=True):
        assert {"tensor bytes", "tensors"} <= set(over)
