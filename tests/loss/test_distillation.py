"""Distillation's fused head, against full logits in fp64."""

import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from seqshard.loss.backends.base import LogitTransform
from seqshard.loss.backends.select import select_backend
from seqshard.loss.chunks import Projection, Term
from seqshard.loss.distillation import Divergence, TeacherLogits, summed_divergence
from seqshard.loss.fused import HeadSettings
from seqshard.parallel import devices
from tests.loss.test_fused import assert_same, count_matmuls, make_head
from tests.support.distillation import target_losses
from tests.support.live_bytes import LiveBytes
from tests.support.reference import relative_error
from tests.support.steps import both_backends

every_divergence = pytest.mark.parametrize("beta", [0, 0.3, 1])
PLAIN = LogitTransform()


def make_teacher(device, tokens=13, vocabulary=131, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    shapes = (tokens, 24), (vocabulary, 24), (vocabulary,)
    return [(0.6 * torch.randn(shape, generator=generator)).to(device, dtype) for shape in shapes]


def fused(student, teacher, targets, backend="torch", transforms=(PLAIN, PLAIN), chunk_rows=4, **settings):
    own, other = (Projection([Term(hidden, weight)], bias) for hidden, weight, bias in (student, teacher))
    head = HeadSettings(select_backend(backend, targets.device), transforms[0], chunk_rows=chunk_rows)
    taught = TeacherLogits(other, transforms[1], teacher[0].dtype)
    return summed_divergence(own, taught, targets, head, Divergence(**settings))


def full(student, teacher, targets, transforms=(PLAIN, PLAIN), dtype=torch.float64, **settings):
    def logits(parts, transform):
        scaled = F.linear(*(part.to(dtype) for part in parts))[targets != -100].double() * transform.logit_scale
        return transform.softcap * torch.tanh(scaled / transform.softcap) if transform.softcap else scaled

    return target_losses(*map(logits, (student, teacher), transforms), targets[targets != -100], **settings).sum()


@both_backends
@every_divergence
@pytest.mark.parametrize("seed", range(5))
def test_any_two_heads_give_the_loss_and_gradients_of_full_logits(device, backend, beta, seed):
    draw = random.Random(f"{beta} {seed}")
    sizes = [(131, 131), (131, 140), (140, 131), (2100, 2100), (2200, 2049)][seed]
    (student, targets), teacher = make_head(device, 7, sizes[0]), make_teacher(device, 7, sizes[1])
    options = {
        "beta": beta,
        "temperature": draw.choice([1, 0.7, 2]),
        "cross_entropy_weight": draw.choice([0, 0.25]),
        "transforms": [LogitTransform(draw.choice([1, 0.6]), draw.choice([None, 3.0])) for _ in range(2)],
    }
    actual = fused(student, teacher, targets, backend, chunk_rows=draw.choice([None, 3]), **options)
    assert_same([actual], [full(student, teacher, targets, **options)], student)


@both_backends
@every_divergence
def test_a_token_that_both_biases_forbid_counts_for_nothing(device, backend, beta):
    (student, targets), teacher = make_head(device), make_teacher(device)
    targets = targets.clamp(max=100)
    with torch.no_grad():
        student[2][120:] = teacher[2][120:] = -torch.inf
    allowed = [[hidden, weight[:120], bias[:120]] for hidden, weight, bias in (student, teacher)]
    assert_same([fused(student, teacher, targets, backend, beta=beta)], [full(*allowed, targets, beta=beta)], student)


@both_backends
@every_divergence
def test_log_probs_far_below_what_fp32_can_exponentiate_are_exact(device, backend, beta):
    (student, targets), teacher = make_head(device), make_teacher(device)
    options = {"beta": beta, "temperature": 0.002}
    actual = fused(student, teacher, targets, backend, **options)
    assert actual.item() == pytest.approx(full(student, teacher, targets, **options).item(), rel=1e-5)


@both_backends
@every_divergence
def test_bf16_is_as_close_to_fp64_as_full_logits_in_bf16_are(device, backend, beta):
    student, targets = make_head(device, 24, dtype=torch.bfloat16)
    teacher = make_teacher(device, 24, dtype=torch.bfloat16)
    losses = [fused(student, teacher, targets, backend, beta=beta, chunk_rows=8)]
    losses += [full(student, teacher, targets, beta=beta, dtype=dtype) for dtype in (torch.bfloat16, torch.float64)]
    wide = [leaf.detach().double().requires_grad_() for leaf in student]
    losses[2] = full(wide, teacher, targets, beta=beta)
    results = [
        (loss, *torch.autograd.grad(loss, leaves))
        for loss, leaves in zip(losses, (student, student, wide), strict=True)
    ]
    for ours, stock, exact in zip(*results, strict=True):
        assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)


@both_backends
def test_no_target_gives_zeros_and_a_retained_graph_the_same_gradients_again(device, backend):
    (student, targets), teacher = make_head(device), make_teacher(device)
    loss = fused(student, teacher, torch.full_like(targets, -100), backend)
    assert not any(part.any() for part in (loss, *torch.autograd.grad(loss, student)))
    loss = 3 * fused(student, teacher, targets, backend, beta=1)
    torch.testing.assert_close(*(torch.autograd.grad(loss, student, retain_graph=True) for _ in range(2)))


@pytest.mark.parametrize(("trained", "matmuls"), [((0, 1), 3), ((0,), 2), ((), 1)])
def test_it_takes_the_students_three_matmuls_and_the_teachers_one_on_rows_with_a_target(trained, matmuls):
    (student, targets), teacher = make_head("cpu"), make_teacher("cpu")
    student = [leaf.detach().requires_grad_(place in trained) for place, leaf in enumerate(student)]
    with count_matmuls() as counter:
        loss = fused(student, teacher, targets, beta=0.5, cross_entropy_weight=0.1)
        if trained:
            loss.backward()
    assert counter.get_total_flops() == 2 * int((targets != -100).sum()) * 131 * (16 * matmuls + 24)


@pytest.mark.slow
def test_it_needs_at_most_128_mib_beyond_the_gradients():
    """The hidden states are narrow to save time. Only a chunk's rows of them are copied."""
    student, teacher = ([torch.randn(rows, 4) for rows in (600, 49152)] + [None] for _ in range(2))
    leaves = [leaf.requires_grad_() for leaf in student[:2]]
    with patch.dict(devices._slots, clear=True), LiveBytes() as held:
        fused(student, teacher, torch.zeros(600, dtype=torch.long), chunk_rows=None, beta=0.5).backward()
    assert 96 * 2**20 <= held.peak - sum(leaf.nbytes for leaf in leaves) <= 128 * 2**20
