"""Python objects and errors reach all ranks."""

import pytest
import torch.distributed as dist

from seqshard.parallel.sync import from_all_ranks, from_first_rank, on_first_rank


def exchange(mesh):
    rank = dist.get_rank()
    return from_all_ranks(rank), from_all_ranks(rank, mesh.sp_group), from_first_rank(rank + 5)


@pytest.mark.parametrize(("sp", "dp", "groups"), [(2, 1, [[0, 1], [0, 1]]), (1, 2, [[0], [1]])])
def test_objects_come_from_all_ranks_from_a_group_or_from_the_first(ranks, sp, dp, groups):
    assert ranks(sp=sp, dp=dp).run(exchange) == [([0, 1], group, 5) for group in groups]


def run_jobs(mesh):
    calls = []
    result = on_first_rank(lambda: calls.append("ran") or "result", LookupError)
    with pytest.raises(Exception, match="division by zero") as raised:
        on_first_rank(lambda: 1 / 0, LookupError)
    return result, calls, raised.type


def test_a_job_runs_on_the_first_rank_and_all_get_its_result_or_its_error(ranks):
    assert ranks(sp=2).run(run_jobs) == [("result", ["ran"], ZeroDivisionError), ("result", [], LookupError)]
