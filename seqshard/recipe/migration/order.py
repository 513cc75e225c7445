"""Version 1 of the data's order, which grouped samples by length."""

from collections.abc import Iterator

import numpy as np

from seqshard.data.dataset import StoredRows
from seqshard.data.packing import Integers, Packing, Steps, balanced, best_fit, pack
from seqshard.data.stream import Arrangement, RowStream, Window
from seqshard.recipe.data import Inputs

LEARNING_RATE = 2e-5
"""Every method's default at that time."""


def keep_order(inputs: Inputs) -> None:
    if isinstance(rows := inputs.train_rows, RowStream):
        rows.arrange, rows.order_version = _arrange_window, 1
    else:
        packing = rows.packing
        if packing.max_length is not None:
            packing = _longest_first(packing.lengths, packing.max_length)
        inputs.train_rows = _GroupedRows(rows.documents, packing)


class _GroupedRows(StoredRows):
    order_version = 1

    def _arrange(self, steps: Steps, random: np.random.Generator) -> Iterator[list[int]]:
        return _grouped_steps(self.packing, np.arange(len(self)), steps, random)


def _longest_first(lengths: Integers, max_length: int) -> Packing:
    return best_fit(lengths, max_length, np.argsort(-lengths, kind="stable"))


def _grouped_steps(packing: Packing, rows: Integers, steps: Steps, random: np.random.Generator) -> Iterator[list[int]]:
    count = len(rows) // steps.rows
    full, rest = np.split(rows[random.permutation(len(rows))], [count * steps.rows])
    pool = max(min(64, (count + 1) // 2), 1) * steps.rows
    by_cost = full[np.lexsort((packing.costs()[full], np.arange(len(full)) // pool))]
    return balanced(packing, [*random.permutation(by_cost.reshape(count, steps.rows)), rest], steps)


def _arrange_window(
    lengths: Integers, costs: Integers, window: Window, steps: Steps, is_last: bool, random: np.random.Generator
) -> Arrangement:
    packing = _longest_first(lengths, window.max_length) if window.packing else pack(lengths, None, window.row_size)
    rows, count = np.arange(len(packing)), len(packing)
    if not is_last:
        if window.packing:
            sizes = packing.sizes()
            rows = np.argsort(-sizes, kind="stable")
            count = max(int(np.count_nonzero(sizes >= 0.99 * window.max_length)), count // 2)
        count -= count % steps.rows
    waiting = [index for row in rows[count:] for index in packing[row]]
    return _grouped_steps(packing, rows[:count], steps, random), waiting
