import copy
import pickle

import pytest
import torch
import torch.distributed as dist

import seqshard
from tests.support.commands import run_python
from tests.support.steps import raised_by


def describe(mesh):
    assert copy.deepcopy(mesh) is mesh
    assert pickle.loads(pickle.dumps(mesh)) is mesh
    assert isinstance(mesh.device_mesh, torch.distributed.device_mesh.DeviceMesh)
    return mesh.dp_rank, mesh.sp_rank, mesh.dp_size, mesh.sp_size, dist.get_process_group_ranks(mesh.sp_group)


def test_sp_ranks_are_neighbours(ranks):
    assert ranks(sp=2, dp=2).run(describe) == [
        (0, 0, 2, 2, [0, 1]),
        (0, 1, 2, 2, [0, 1]),
        (1, 0, 2, 2, [2, 3]),
        (1, 1, 2, 2, [2, 3]),
    ]


def refusal(mesh, **sizes):
    return raised_by(seqshard.init_mesh, **sizes)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"sp": 3}, "world size is 2, which sp=3 does not divide"),
        ({"sp": 2, "pp": 2}, "sp=2 times pp=2"),
        ({"sp": 0}, "at least 1"),
        ({"sp": 2.0}, "whole number"),
    ],
)
def test_an_impossible_mesh_is_refused(ranks, sizes, message):
    assert all(message in error for error in ranks(sp=2).run(refusal, **sizes))


@pytest.mark.slow
def test_a_plain_process_trains_and_loads_no_extra():
    run_python("""
        import sys, seqshard
        assert "torch" not in sys.modules
        from tests.support.models import tiny
        import torch
        mesh = seqshard.init_mesh()
        assert (mesh.sp_size, mesh.dp_size, mesh.pp_size, mesh.pp_rank) == (1, 1, 1, 0)
        ids = torch.ones(1, 4, dtype=torch.long, device=mesh.device)
        seqshard.parallelize(tiny().to(mesh.device), mesh)(input_ids=ids, labels=ids).loss.backward()
        loaded = {"deepspeed", "flash_attn", "liger_kernel", "datasets", "trl", "peft"} & set(sys.modules)
        assert not loaded, loaded
    """)
