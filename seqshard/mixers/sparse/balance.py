"""Which rank computes each query. A later query sees more keys, so with contiguous shards the last rank has most work.

All sums are of integers, so that every rank reaches the same result.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

MOST_WORK = Fraction(9, 8)
"""Of the mean. A rank with more hands queries on."""
# Neighbours move together, as they see the same keys. A run costs at most a rank's mean over `_RUNS_IN_MEAN`.
_LONGEST_RUN, _RUNS_IN_MEAN = 64, 32


def balanced(costs: np.ndarray, edges: Sequence[int]) -> tuple[list[np.ndarray], bool]:
    """Each rank's queries, ascending, and whether any has left its shard. One that costs nothing goes to no rank.

    Any query takes the same bytes to move, so the costliest go, and only until their rank is within `MOST_WORK`.
    """
    queries, ranks, total = np.flatnonzero(costs), len(edges) - 1, int(costs.sum())
    cuts, loads = queries.searchsorted(edges), np.add.reduceat(costs, edges[:-1])
    most = int(total * MOST_WORK / ranks)
    if loads.max() <= most:
        return np.split(queries, cuts[1:-1]), False

    length = min(max(total // (ranks * _RUNS_IN_MEAN * int(costs.max())), 1), _LONGEST_RUN)
    starts = np.concatenate([np.arange(*shard, length) for shard in pairwise(cuts)])
    run_costs, owners = np.add.reduceat(costs[queries], starts), cuts.searchsorted(starts, "right") - 1
    computers = owners.copy()
    for busy in np.flatnonzero(loads > most):
        runs = np.flatnonzero(owners == busy)
        runs = runs[np.argsort(-run_costs[runs], kind="stable")]
        runs = runs[: run_costs[runs].cumsum().searchsorted(loads[busy] - most) + 1]
        for idle in np.argsort(loads, kind="stable"):
            fitting, runs = np.split(runs, [run_costs[runs].cumsum().searchsorted(most - loads[idle], "right")])
            computers[fitting] = idle
            loads[idle] += (cost := run_costs[fitting].sum())
            loads[busy] -= cost
    of_queries = computers.repeat(np.diff(starts, append=len(queries)))
    return [queries[of_queries == rank] for rank in range(ranks)], bool((computers != owners).any())
