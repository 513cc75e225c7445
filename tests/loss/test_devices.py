"""The fused head on several devices and threads, and what it does with its scratch memory."""

import math
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from seqshard.loss import Objective, linear_cross_entropy, linear_log_probs, linear_objective
from seqshard.loss.backends.base import LogitTransform
from seqshard.loss.backends.select import select_backend
from seqshard.loss.chunks import Projection, Term
from seqshard.loss.fused import HeadSettings, TokenScores, summed_loss
from seqshard.parallel import devices as scratch
from tests.support.devices import PATIENCE, in_threads, runnable, two_devices  # noqa: F401
from tests.support.reference import GRADIENT_TOLERANCE, LOSS_TOLERANCE, relative_error


def by_log_probs(*operands, **options):
    return -linear_log_probs(*operands, entropy=True, **options)[0].mean()


def by_objective(callback, *operands, **options):
    """`callback` runs while a chunk's logits are in the scratch memory, and are yet to be read."""

    def function(log_probs, entropy):
        callback()
        return -log_probs

    return linear_objective(*operands, Objective(function), **options)[0]


def assert_exact(loss_of, device, tokens=6, vocabulary=11, before_backward=None, **options):
    generator = torch.Generator().manual_seed(tokens)
    stock = [torch.randn(rows, 8, generator=generator, requires_grad=True) for rows in (tokens, vocabulary)]
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    ours = [operand.detach().to(device, copy=True).requires_grad_() for operand in stock]
    with torch.enable_grad():
        expected, loss = F.cross_entropy(F.linear(*stock), targets), loss_of(*ours, targets.to(device), **options)
    if before_backward:
        before_backward()
    gradients = torch.autograd.grad(loss, ours)
    assert loss.item() == pytest.approx(expected.item(), abs=LOSS_TOLERANCE)
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, stock), strict=True):
        assert actual.device == device
        assert relative_error(actual.cpu(), wanted) <= GRADIENT_TOLERANCE


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("loss_of", [linear_cross_entropy, by_log_probs])
def test_small_large_and_small_again_on_device_0_1_and_0_in_a_worker_thread(devices, loss_of, backend):
    def work():
        for index, tokens, vocabulary in ((0, 2, 5), (1, 3, 7), (0, 5, 33), (0, 2, 5)):
            assert_exact(loss_of, devices[index], tokens, vocabulary, backend=runnable(backend, devices))

    scratch._slots.clear()
    in_threads(work)


@pytest.mark.parametrize("loss_of", [linear_cross_entropy, by_log_probs, partial(by_objective, lambda: None)])
def test_autograd_never_saves_scratch(devices, loss_of):
    saved, device = [], devices[1]

    def spoil():
        memory = scratch._slots[device].memory.fill_(255)  # NaN
        assert saved
        assert memory.data_ptr() not in [tensor.untyped_storage().data_ptr() for tensor in saved]

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        assert_exact(loss_of, device, before_backward=spoil)


@pytest.mark.parametrize("indices", [(0, 0), (0, 1)], ids=str)
def test_two_threads_are_in_the_head_at_once(devices, indices):
    for device in devices:
        assert_exact(linear_cross_entropy, device, tokens=9)  # neither thread will grow a slot
    meet = partial(by_objective, threading.Barrier(2, timeout=PATIENCE).wait)
    in_threads(*(partial(assert_exact, meet, devices[index], 5 + at) for at, index in enumerate(indices)))


def test_scores_are_summed_away_from_the_heads_device(devices):
    scores, (hidden, weight) = TokenScores(devices[0]), torch.zeros(2, 4, 8, device=devices[1])
    settings = HeadSettings(select_backend("torch", devices[1]), LogitTransform(), scores=scores)
    summed_loss(Projection([Term(hidden, weight)]), torch.tensor([0, 1, -100, 2], device=devices[1]), settings)
    assert scores.sums.device == devices[0]
    assert scores.sums.tolist() == pytest.approx([3 * math.log(4), 1, 0, 3])


def test_an_objective_may_call_the_head(devices):
    assert_exact(partial(by_objective, partial(assert_exact, linear_cross_entropy, devices[1], 3)), devices[1])


def test_an_interrupted_head_gives_its_slot_back(devices):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        assert_exact(partial(by_objective, interrupt), devices[1])
    assert caught.tb is not None
    assert not scratch._slots[devices[1]].lock.locked()
