"""The decay between the tokens of a chunk, by head (Gated DeltaNet) or by key channel (KDA).

`log_decay` is [chunks, tokens, 1 or key dim], `rows` [chunks, tokens, kinds, key dim], and `columns` [chunks, tokens,
key dim]. The score of row i and an earlier column j is their dot product, after the decays of the tokens j + 1 to i.

Every span is summed or multiplied by itself. Subtracting running sums would lose small decays beside a large one,
overflow once it is split into two factors, and make NaN of the -inf that starts a document.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor


def edge_decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """For each token: from the chunk's start up to and including it, and after it to the chunk's end."""
    later = F.pad(log_decay[:, 1:], (0, 0, 0, 1))
    return log_decay.cumsum(1).exp_(), sums_to_end(later).exp_()


def sums_to_end(values: Tensor) -> Tensor:
    return values.flip(1).cumsum_(1).flip(1)


def decayed_scores(rows: Tensor, columns: Tensor, log_decay: Tensor) -> Tensor:
    """[chunks, tokens, kinds, tokens], with zeros from the diagonal on."""
    shape = (*rows.shape[:3], rows.shape[1])
    if log_decay.shape[2] == 1:
        return (rows.flatten(1, 2) @ columns.mT).view(shape).mul_(_between(log_decay))
    scores = rows.new_zeros(shape)
    for half, to_row, from_column in _levels(log_decay):
        later, earlier = _halves(rows, half)[1] * to_row, _halves(columns, half)[0] * from_column
        corners = _corners(scores, half)
        corners.copy_((later.flatten(1, 2) @ earlier.mT).view(corners.shape))
    return scores


def add_score_gradients_(
    of_rows: Tensor, of_columns: Tensor, of_scores: Tensor, rows: Tensor, columns: Tensor, log_decay: Tensor
) -> None:
    """The backward of `decayed_scores`, for the rows and the columns. It overwrites `of_scores`."""
    if log_decay.shape[2] == 1:
        weights = of_scores.mul_(_between(log_decay)).flatten(1, 2)
        of_rows.flatten(1, 2).baddbmm_(weights, columns)
        of_columns.baddbmm_(weights.mT, rows.flatten(1, 2))
        return
    for half, to_row, from_column in _levels(log_decay):
        later, earlier = _halves(rows, half)[1] * to_row, _halves(columns, half)[0] * from_column
        weights = _corners(of_scores, half).reshape(len(later), -1, half)
        _halves(of_rows, half)[1].addcmul_((weights @ earlier).view_as(later), to_row)
        _halves(of_columns, half)[0].addcmul_(weights.mT @ later.flatten(1, 2), from_column)


def _between(log_decay: Tensor) -> Tensor:
    """[chunks, row, 1, column]."""
    return log_decay.expand(-1, -1, log_decay.shape[1]).tril(-1).cumsum_(1).exp_().tril_(-1)[:, :, None]


def _levels(log_decay: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Blocks of 2, 4, 8... tokens: the size of a half, and the decays from the middle to each row and each column.

    Any two tokens lie in the two halves of exactly one block. Through its middle their decay is a product of two
    factors of at most 1, so a block's scores are a matmul, and no tensor is [tokens, tokens, key dim].
    """
    from_start, to_end = log_decay.exp(), torch.ones_like(log_decay)
    for level in range(log_decay.shape[1].bit_length() - 1):
        half = 2**level
        (before, to_row), from_column = _halves(from_start, half), _halves(to_end, half)[0]
        yield half, to_row[:, :, None], from_column
        from_column *= to_row[:, -1:]
        to_row *= before[:, -1:]


def _halves(values: Tensor, half: int) -> tuple[Tensor, ...]:
    """[chunks, tokens, ...] -> two views of [blocks, half, ...]."""
    return values.view(-1, 2, half, *values.shape[2:]).unbind(1)


def _corners(scores: Tensor, half: int) -> Tensor:
    """Each block's later rows and earlier columns: a view of [chunks, blocks, half, kinds, half]."""
    blocks = scores.unflatten(3, (-1, 2, half))[..., 0, :].unflatten(1, (-1, 2, half))[:, :, 1]
    return blocks.diagonal(dim1=1, dim2=4).movedim(-1, 1)
