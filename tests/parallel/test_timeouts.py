"""Every process group of a run, and its store, has the run's timeout."""

import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import seqshard
from tests.support.launchers import ZERO2, ZERO3, launcher
from tests.support.models import tiny
from tests.support.processes import Run
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow

HOURS = 3600


def assert_all_wait(seconds, at_least):
    groups = list(dist.distributed_c10d._world.pg_map)
    found = [group._get_backend(group._device_types[0]).options._timeout for group in groups]
    found += [group.get_group_store().timeout for group in groups]
    assert len(groups) >= at_least and set(found) == {timedelta(seconds=seconds)}, (len(groups), found)
    # What torch would give an NCCL group that names none, as DeepSpeed's do.
    assert dist.distributed_c10d._get_default_timeout("nccl") == timedelta(seconds=seconds)
    # The store ends with rank 0, and another may still be connecting.
    dist.all_gather_object([None] * dist.get_world_size(), None)


def run_well(folder, function, *args, **options):
    with Run.forked(folder, function, *args, **options) as run:
        assert not any(run.end()), run.stderr


def trained(seconds, groups, sp=2, pp=1, **arguments):
    make_trainer(seqshard.init_mesh(sp=sp, pp=pp), tiny(num_hidden_layers=3), "out", max_steps=1, **arguments).train()
    assert_all_wait(seconds, groups)


@pytest.mark.parametrize("name", ["fsdp2", pytest.param("zero2", marks=[*ZERO2.marks, pytest.mark.exhaustive]), ZERO3])
def test_the_default_covers_a_long_step_also_in_deepspeeds_groups(tmp_path, name):
    run_well(tmp_path, trained, 2 * HOURS, 3 + name.startswith("zero"), environment=launcher(name))


def test_the_default_grows_with_the_stages(tmp_path):
    run_well(tmp_path, trained, 3 * HOURS, 4, sp=1, pp=3, ranks=3)


def test_ddp_timeout_counts_although_the_mesh_started_the_default_group(tmp_path):
    run_well(tmp_path, trained, 444, 3, ddp_timeout=444)


def started_by_the_script(own, seconds):
    dist.init_process_group("gloo", timeout=own and timedelta(seconds=own))
    dist.new_group()
    seqshard.init_mesh(sp=2)
    init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))  # as for HSDP
    assert_all_wait(seconds, at_least=5)
    side = dist.new_group(timeout=timedelta(seconds=55))
    mesh = seqshard.init_mesh(pp=2)
    assert side._get_backend(mesh.device).options._timeout == timedelta(seconds=55)
    dist.barrier()


@pytest.mark.parametrize(
    ("own", "variable", "seconds"), [(None, "", 2 * HOURS), (600, "", 2 * HOURS), (333, "", 333), (333, "77", 77)]
)
def test_a_chosen_timeout_stands_and_a_librarys_default_does_not(tmp_path, own, variable, seconds):
    run_well(tmp_path, started_by_the_script, own, seconds, environment={"SEQSHARD_TIMEOUT_SECONDS": variable})


def waits_longer_than_torchs_default():
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=3)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    seqshard.init_mesh()
    later = dist.new_group()
    time.sleep(3.5 * dist.get_rank())
    dist.barrier(later)


def test_a_group_that_is_made_later_really_waits(tmp_path):
    run_well(tmp_path, waits_longer_than_torchs_default)
