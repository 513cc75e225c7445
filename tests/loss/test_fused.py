"""The fused head, against full logits in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from seqshard.loss import linear_cross_entropy, linear_log_probs
from seqshard.loss.backends.select import select_backend
from tests.support.commands import run_python
from tests.support.reference import relative_error
from tests.support.steps import both_backends

TRANSFORMS = [
    {},
    {"temperature": 0.7},
    {"softcap": 2.0},
    {"softcap": 300.0},
    {"logit_scale": 0.3},
    {"logit_scale": 1.9, "softcap": 3.0, "temperature": 1.4},
]


def make_head(device, tokens=13, vocabulary=131, dtype=torch.float32):
    """Hidden states that are not contiguous, a weight, a bias, and targets of which every third is missing."""
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(32, tokens, generator=generator).to(device, dtype).T[:, ::2]
    weight = (0.5 * torch.randn(vocabulary, 16, generator=generator)).to(device, dtype)
    bias = torch.randn(vocabulary, generator=generator).to(device, dtype)
    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    targets[1::3], targets[-1:] = -100, vocabulary - 1
    return [leaf.requires_grad_() for leaf in (hidden, weight, bias)], targets.to(device)


def full_logits(hidden, weight, bias, targets, logit_scale=1, softcap=None, temperature=1, dtype=torch.float64):
    logits = F.linear(hidden.to(dtype), weight.to(dtype), bias.to(dtype)).double() * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    counted = targets != -100
    return distribution.log_prob(targets.clamp(min=0)) * counted, distribution.entropy() * counted


def full_loss(*arguments, **options):
    return -full_logits(*arguments, **options)[0].sum() / (arguments[3] != -100).sum()


def count_matmuls():
    """torch's own formulas miss `addmm_`, and fail on a matmul with a wide result."""

    def flops(*arguments, **_):
        left, right = [shape for shape in arguments if isinstance(shape, torch.Size)][-2:]
        return 2 * left.numel() * right[1]

    aten = torch.ops.aten
    return FlopCounterMode(display=False, custom_mapping=dict.fromkeys((aten.mm, aten.addmm, aten.addmm_), flops))


def assert_same(actual, expected, leaves):
    """The values, and their gradients under an upstream gradient that is not 1."""
    upstream = [torch.linspace(-2, 3, part.numel()).view(part.shape).to(part) for part in actual]
    ours = (*actual, *torch.autograd.grad(actual, leaves, upstream))
    theirs = (*expected, *torch.autograd.grad(expected, leaves, [part.double() for part in upstream]))
    for result, wanted in zip(ours, theirs, strict=True):
        assert result.dtype == torch.float32
        assert relative_error(result, wanted) < 3e-6


@both_backends
@pytest.mark.parametrize("options", TRANSFORMS, ids=str)
def test_the_loss_and_its_gradients_are_exact(device, backend, options):
    leaves, targets = make_head(device)
    loss = linear_cross_entropy(*leaves[:2], targets, bias=leaves[2], backend=backend, chunk_rows=4, **options)
    assert_same([loss], [full_loss(*leaves, targets, **options)], leaves)


@both_backends
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("options", TRANSFORMS, ids=str)
def test_log_probs_entropy_and_their_gradients_are_exact(device, backend, entropy, options):
    leaves, targets = make_head(device)
    results = linear_log_probs(
        *leaves[:2], targets, bias=leaves[2], entropy=entropy, backend=backend, chunk_rows=4, **options
    )
    assert (results[1] is not None) == entropy
    assert not results[0][targets == -100].any()
    assert_same(results[: 1 + entropy], full_logits(*leaves, targets, **options)[: 1 + entropy], leaves)


@both_backends
@pytest.mark.parametrize("forbidden", [0, 5000])
@pytest.mark.slow
def test_a_vocabulary_of_several_tiles_with_forbidden_tokens_is_exact(device, backend, forbidden):
    leaves, targets = make_head(device, tokens=40, vocabulary=9001)
    leaves[2].detach()[:forbidden] = -torch.inf
    targets[(targets >= 0) & (targets < forbidden)] = 7000
    results = linear_log_probs(*leaves[:2], targets, bias=leaves[2], entropy=True, backend=backend)
    allowed = (leaves[0], leaves[1][forbidden:], leaves[2][forbidden:])
    assert_same(results, full_logits(*allowed, torch.where(targets < 0, targets, targets - forbidden)), leaves)


@both_backends
@pytest.mark.parametrize("tokens", [0, 5])
def test_without_a_target_the_loss_and_gradients_are_zero(device, backend, tokens):
    leaves, targets = make_head(device, tokens)
    targets[:] = -100
    loss = linear_cross_entropy(*leaves[:2], targets, bias=leaves[2], backend=backend)
    log_probs, entropy = linear_log_probs(*leaves[:2], targets, bias=leaves[2], entropy=True, backend=backend)
    for total in (loss, (log_probs + entropy).sum()):
        assert total == 0
        assert not any(gradient.any() for gradient in torch.autograd.grad(total, leaves))


def test_a_retained_graph_gives_the_same_gradients_again(device):
    leaves, targets = make_head(device)
    loss = 3 * linear_cross_entropy(*leaves[:2], targets, bias=leaves[2])
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)


@pytest.mark.slow
@both_backends
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("chunk_rows", [2, None])
def test_half_precision_is_as_accurate_as_full_logits(device, backend, dtype, autocast, chunk_rows):
    leaves, targets = make_head(device, tokens=45, dtype=torch.float32 if autocast else dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        loss = linear_cross_entropy(*leaves[:2], targets, bias=leaves[2], backend=backend, chunk_rows=chunk_rows)
    assert loss.dtype == torch.float32
    wide = [leaf.double() for leaf in leaves]
    exact, stock = full_loss(*wide, targets), full_loss(*leaves, targets, dtype=dtype)
    assert loss.item() == pytest.approx(stock.item(), abs=1e-5)
    for ours, theirs, wanted in zip(
        *(torch.autograd.grad(*pair) for pair in [(loss, leaves), (stock, leaves), (exact, wide)]),
        strict=True,
    ):
        assert relative_error(ours, wanted) <= 1.5 * relative_error(theirs, wanted)


@pytest.mark.parametrize(("tokens", "in_forward"), [(32, 1), (33, 3)])
def test_a_lone_bf16_chunk_waits_for_backward_only_if_that_saves_memory(device, tokens, in_forward):
    (hidden, weight, _), targets = make_head(device, tokens, dtype=torch.bfloat16)
    matmul = 2 * tokens * weight.numel()
    with count_matmuls() as counter:
        loss = -3 * linear_cross_entropy(hidden, weight, targets.clamp(min=0))
        assert counter.get_total_flops() == in_forward * matmul
        first = torch.autograd.grad(loss, (hidden, weight), retain_graph=True)
        assert counter.get_total_flops() == 3 * matmul
    exact = -3 * F.cross_entropy(hidden.double() @ weight.double().T, targets.clamp(min=0))
    wanted = torch.autograd.grad(exact, (hidden, weight))
    for gradients in (first, torch.autograd.grad(loss, (hidden, weight))):
        assert max(map(relative_error, gradients, wanted)) < 2**-6


@both_backends
@pytest.mark.parametrize(
    ("function", "trains", "matmuls"),
    [
        (linear_cross_entropy, "both", 3),
        (linear_log_probs, "both", 4),
        (linear_cross_entropy, "hidden", 2),
        (linear_log_probs, "hidden", 3),
        (linear_cross_entropy, "nothing", 1),
        (linear_log_probs, "nothing", 1),
    ],
)
def test_the_matmuls_are_as_few_as_designed_and_cover_only_target_rows(device, backend, function, trains, matmuls):
    (hidden, weight, _), targets = make_head(device)
    weight.requires_grad_(trains != "hidden")
    with count_matmuls() as counter, torch.set_grad_enabled(trains != "nothing"):
        result = function(hidden, weight, targets, backend=backend, chunk_rows=4)
        if trains != "nothing":
            (result[0] if isinstance(result, tuple) else result).sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * (targets != -100).sum() * weight.numel()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([0, 9])}, "Target 9 is outside the vocabulary of 9"),
        ({"targets": torch.tensor([0, -1])}, "Target -1"),
        ({"targets": torch.zeros(2)}, "integers"),
        ({"hidden": torch.zeros(1, 2, 4)}, r"\[tokens, hidden\]"),
        ({"bias": torch.zeros(1)}, "bias has shape"),
        ({"temperature": 0}, "temperature must be"),
        ({"softcap": float("nan")}, "softcap must be"),
        ({"chunk_rows": 0}, "chunk_rows"),
        ({"backend": "cuda"}, "no loss backend 'cuda'"),
    ],
)
@pytest.mark.parametrize("function", [linear_cross_entropy, linear_log_probs])
def test_bad_arguments_are_refused(function, change, message):
    arguments = {"hidden": torch.zeros(2, 4), "weight": torch.zeros(9, 4), "targets": torch.tensor([0, 1])}
    with pytest.raises(ValueError, match=message):
        function(**{**arguments, **change})


def test_auto_takes_triton_on_a_gpu_and_torch_on_a_cpu():
    assert select_backend("auto", torch.device("cuda")).__name__.endswith(".triton")
    assert select_backend("auto", torch.device("cpu")).__name__.endswith(".torch")


@pytest.mark.slow
def test_triton_on_a_cpu_is_refused_unless_it_is_interpreted():
    source = """
        import pytest, torch, seqshard
        with pytest.raises(ValueError, match="needs a GPU"):
            seqshard.loss.linear_cross_entropy(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([0]), backend="triton")
    """
    run_python(source, TRITON_INTERPRET=None)


@pytest.mark.gpu
def test_a_chunk_of_more_than_two_billion_logits_is_exact(device):
    (hidden, weight, _), targets = make_head(device, tokens=14_200, vocabulary=151_936, dtype=torch.bfloat16)
    targets = targets.clamp(min=0)
    results = []
    for chunk_rows in (14_200, 2048):
        log_probs, _ = linear_log_probs(hidden, weight, targets, backend="triton", chunk_rows=chunk_rows)
        results.append((log_probs, torch.autograd.grad(log_probs.sum(), hidden)[0]))
    for full, chunked in zip(*results, strict=True):
        assert relative_error(full[-50:], chunked[-50:]) < 1e-2


@pytest.mark.gpu
def test_a_new_token_count_compiles_no_kernel(device, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    for tokens in (2, 1, 16, 17, 48, 333):
        (hidden, weight, _), targets = make_head(device, tokens, vocabulary=977, dtype=torch.bfloat16)
        linear_cross_entropy(hidden, weight, targets, chunk_rows=7).backward()
        sum(linear_log_probs(hidden, weight, targets, entropy=True, chunk_rows=7)).sum().backward()
        assert len(compiled) == 4  # statistics and gradient, with and without entropy
