"""The fused head with Liger's row step, against full logits in fp64."""

import pytest
import torch

from seqshard.loss import linear_cross_entropy, linear_log_probs
from seqshard.loss.backends import select
from tests.loss.test_fused import TRANSFORMS, assert_same, full_logits, full_loss, make_head
from tests.support.reference import relative_error

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("options", TRANSFORMS, ids=str)
@pytest.mark.slow
def test_the_loss_and_its_gradients_are_exact(device, options):
    leaves, targets = make_head(device, tokens=5)
    loss = linear_cross_entropy(*leaves[:2], targets, bias=leaves[2], backend="liger", chunk_rows=3, **options)
    assert_same([loss], [full_loss(*leaves, targets, **options)], leaves)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("options", [TRANSFORMS[0], TRANSFORMS[-1]], ids=str)
def test_log_probs_entropy_and_their_gradients_are_exact_over_several_strips(device, monkeypatch, entropy, options):
    monkeypatch.setattr("seqshard.loss.backends.liger._STRIP_ELEMENTS", 3 * 131)
    leaves, targets = make_head(device, tokens=5)
    results = linear_log_probs(*leaves[:2], targets, bias=leaves[2], entropy=entropy, backend="liger", **options)
    assert_same(results[: 1 + entropy], full_logits(*leaves, targets, **options)[: 1 + entropy], leaves)


@pytest.mark.slow
@pytest.mark.parametrize("entropy", [False, True])
def test_a_full_block_of_forbidden_tokens_is_exact(device, entropy):
    forbidden = 33_000
    leaves, targets = make_head(device, tokens=3, vocabulary=forbidden + 99)
    leaves[2].detach()[:forbidden] = -torch.inf
    targets[0] = forbidden
    results = linear_log_probs(*leaves[:2], targets, bias=leaves[2], entropy=entropy, backend="liger")
    allowed = (leaves[0], leaves[1][forbidden:], leaves[2][forbidden:])
    expected = full_logits(*allowed, torch.where(targets < 0, targets, targets - forbidden))
    assert_same(results[: 1 + entropy], expected[: 1 + entropy], leaves)


@pytest.mark.parametrize(
    ("dtype", "tokens", "vocabulary"),
    [
        pytest.param(torch.bfloat16, 24, 131, marks=pytest.mark.slow),
        pytest.param(torch.float16, 24, 131, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, 600, 50_257, marks=pytest.mark.gpu),
        pytest.param(torch.float16, 600, 50_257, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=str)
def test_half_precision_is_as_accurate_as_full_logits(device, dtype, tokens, vocabulary, options):
    leaves, targets = make_head(device, tokens, vocabulary, dtype)
    loss = linear_cross_entropy(*leaves[:2], targets, bias=leaves[2], backend="liger", **options)
    wide = [leaf.double() for leaf in leaves]
    exact, stock = full_loss(*wide, targets, **options), full_loss(*leaves, targets, dtype=dtype, **options)
    assert loss.item() == pytest.approx(stock.item(), abs=1e-5)
    gradients = (torch.autograd.grad(*pair) for pair in [(loss, leaves), (stock, leaves), (exact, wide)])
    for ours, theirs, wanted in zip(*gradients, strict=True):
        assert relative_error(ours, wanted) <= 1.5 * relative_error(theirs, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [TRANSFORMS[0], TRANSFORMS[-1]], ids=str)
def test_the_compiled_kernel_is_exact_in_fp32(device, options):
    leaves, targets = make_head(device, tokens=60, vocabulary=50_257)
    results = linear_log_probs(*leaves[:2], targets, bias=leaves[2], backend="liger", **options)
    assert_same(results[:1], full_logits(*leaves, targets, **options)[:1], leaves)


def test_fp64_is_refused(device):
    leaves, targets = make_head(device, dtype=torch.float64)
    with pytest.raises(ValueError, match="computes in fp32"):
        linear_cross_entropy(*leaves[:2], targets, backend="liger")


def test_an_old_liger_and_a_cpu_without_the_interpreter_are_refused(monkeypatch):
    check, cpu = select.check_liger.__wrapped__, torch.device("cpu")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="need a GPU"):
        check(cpu)
    monkeypatch.setattr(select, "_OLDEST_LIGER", "99")
    with pytest.raises(ValueError, match="pip install -U liger-kernel"):
        check(cpu)
