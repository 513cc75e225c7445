"""One sharded step on real ranks, compared with the reference."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import seqshard
from seqshard.parallel.mesh import Mesh
from seqshard.verification.cases import holders
from seqshard.verification.compare import StayInFp64
from tests.support.batches import collate, to_device
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, reference_step, relative_error

MESHES = [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2)]
BACKENDS = ["torch", "triton"]
every_mesh = pytest.mark.parametrize(("sp", "dp"), MESHES)
both_backends = pytest.mark.parametrize("backend", BACKENDS)
both_exchanges = pytest.mark.parametrize("exchange", ["auto", "all_to_all"])
"""With the second, shards are contiguous and in the batch's order, so a test's lengths say where their edges fall."""


def ranks_of_tokens(lengths, sp, exchange="auto"):
    """[tokens]: which rank holds each, in a model with attention alone and documents that share nothing."""
    mesh = Mesh(None, torch.device("cpu"), sp_rank=0, sp_size=sp, dp_rank=0, dp_size=1, pp_rank=0, pp_size=1)
    return holders(lengths, mesh, "zigzag" if exchange == "auto" else "none")


def averaged_gradients(model):
    """As DDP leaves them. A parameter that only some ranks reach would hang DDP, and fails here."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, parameter in trained.items():
        assert parameter.grad is not None, f"{name} has no gradient on rank {dist.get_rank()}"
    flat = torch.cat([parameter.grad.float().flatten() for parameter in trained.values()])
    dist.all_reduce(flat)
    parts = flat.cpu().split([parameter.numel() for parameter in trained.values()])
    return {
        name: part.view_as(trained[name]) / dist.get_world_size() for name, part in zip(trained, parts, strict=True)
    }


def checkpointed(model, reentrant, **settings):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant, **settings})
    return model


def sharded_step(mesh, model, batches, backend="torch", prepare=None, exchange="auto"):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend, exchange=exchange)
    if prepare is not None:
        model = prepare(model)
    held = []
    decoder = model.get_decoder()
    if hasattr(decoder, "lm_head"):  # Llama 4 gives the model with its head
        decoder = decoder.model
    decoder.register_forward_hook(lambda _, __, output: held.append(output[0].shape[:2].numel()))
    output = model(**to_device(batches[mesh.dp_rank], mesh.device))
    output.loss.backward()
    assert output.logits is None
    gradients = averaged_gradients(model)
    return output.loss.item(), gradients if dist.get_rank() == 0 else None, held


def precision_of(model):
    """`.double()` is not enough, as transformers casts back to fp32."""
    return StayInFp64() if model.dtype == torch.float64 else nullcontext()


def in_own_precision(mesh, model, *args, step=sharded_step, **options):
    with precision_of(model):
        return step(mesh, model, *args, **options)


def assert_same_step(actual, expected):
    """Each starts with a loss and its gradients."""
    assert actual[0] == pytest.approx(expected[0], abs=LOSS_TOLERANCE)
    assert_same_gradients(actual[1], expected[1])


def assert_matches_reference(
    ranks, model, *replicas, form="packed", batches=None, expected=None, step=sharded_step, **options
):
    """`replicas` are each DP replica's documents."""
    assert len(replicas) == ranks.dp
    batches = batches or [collate(documents, form)[0] for documents in replicas]
    results = ranks.run(step, model, batches, **options)
    expected = expected or reference_step(model, [document for part in replicas for document in part])

    assert len({rank_loss for rank_loss, _, _ in results}) == 1
    assert_same_step(results[0], expected)
    for rank, (_, _, held) in enumerate(results):
        tokens = sum(map(len, replicas[rank // ranks.sp]))
        assert len(held) == 1, "the decoder runs once"
        assert held[0] <= max(-(-tokens // ranks.sp), 1)


def assert_within_bf16_limit(ranks, model, batches, backend="torch"):
    """The error of one loss, or of one short vector, is a single draw around 0, so the batches are pooled."""
    half, runs = copy.deepcopy(model).bfloat16(), []
    for documents in batches:
        ours = ranks.run(sharded_step, half, [collate(documents)[0]], backend)[0][:2]
        steps = (ours, reference_step(half, documents), reference_step(model, documents))
        runs.append([{"loss": torch.tensor(loss), **gradients} for loss, gradients in steps])
    for name in runs[0][0]:
        ours, stock, exact = (torch.stack([run[who][name] for run in runs]) for who in range(3))
        assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact), name


def raised_by(function, *args, **kwargs):
    """The error's class and text, to send back from a rank."""
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return f"{caught.typename}: {caught.value}"


def refusal_of_forward(mesh, model, batch):
    return raised_by(lambda: seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(batch, mesh.device)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)
