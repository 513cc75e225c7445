"""`compute_rolled_labels` without a layout. With one, see tests/parallel/test_layout.py."""

import pytest
import torch

from seqshard import compute_rolled_labels

IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


def test_the_last_token_predicts_nothing():
    assert compute_rolled_labels(IDS, None, "torch").tolist() == [[2, 3, -100], [5, 6, -100]]


def test_labels_come_before_input_ids():
    labels = torch.tensor([[7, -100, 9], [-100, 8, -100]])
    assert compute_rolled_labels(IDS, labels, "triton").tolist() == [[-100, 9, -100], [8, -100, -100]]


def test_shift_labels_are_not_shifted_again_or_changed():
    shifted = IDS + 10
    targets = compute_rolled_labels(IDS, IDS, "torch", shift_labels=shifted)
    assert targets.tolist() == [[11, 12, -100], [14, 15, -100]]
    assert torch.equal(shifted, IDS + 10)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_without_any_tokens_the_error_names_the_backend(backend):
    with pytest.raises(RuntimeError, match=f"The {backend} backend"):
        compute_rolled_labels(None, None, backend)
