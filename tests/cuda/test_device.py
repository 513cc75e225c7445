"""The simulated device refuses, allows and counts what CUDA does. Where there is a GPU, that is checked against it."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.simulated_cuda import counted

REFUSED = [
    "on_device + on_host",
    "on_host[0, 0].clone().add_(on_device[0, 0])",
    "on_device @ on_host.T",
    "torch.cat([on_device, on_host])",
    "torch.stack([on_device.sum(), on_host.sum()])",
    "F.embedding(torch.tensor([0]), on_device)",
    "on_device.index_select(0, torch.tensor(0))",
    "on_host[torch.tensor([0], device='cuda')]",
    "on_device.index_put_((torch.tensor([0]),), on_host[:1])",
    "on_device.masked_fill(on_host > 0, 1)",
    "on_device.long() @ on_device.long().T",
    "on_device.numpy()",
    "on_device.pin_memory()",
    "on_device.bernoulli_(0.5, generator=torch.Generator())",
    "on_device.to('cuda:99')",
    "dist.all_reduce(on_host)",
    "dist.broadcast(on_device[:, ::2], 0)",
]
# Each runs on the device, and makes the host wait this many times.
ALLOWED = {
    "on_device * on_host.sum()": 0,
    "on_device.masked_fill_(on_device > 2, on_host.sum())": 0,
    "on_host.pin_memory().to('cuda', non_blocking=True)": 0,
    "on_device[torch.zeros(1, dtype=torch.long, device='cuda')]": 0,
    "F.one_hot(on_device.long(), 9)": 0,
    "torch.cat([on_device] * 2, out=on_device.new_empty(0))": 0,
    "on_device.clone().resize_(50).zero_()": 0,
    "on_device.repeat_interleave(2, 0)": 0,
    "on_device.bernoulli_(0.5, generator=torch.Generator('cuda'))": 0,
    "on_device.nonzero_static(size=7)": 0,
    "on_host.cuda()": 1,
    "torch.tensor([1, 2], device='cuda')": 1,
    "on_device.new_tensor(on_device.tolist())": 2,
    "on_device.copy_(on_host)": 1,
    "on_device[torch.tensor([0])]": 1,
    "on_device[on_device > 2]": 1,
    "on_device.nonzero()": 1,
    "on_device * on_device.sum().item()": 1,
    "on_device.cpu().to(on_device)": 2,
    "on_device.repeat_interleave(torch.ones(2, dtype=torch.long, device='cuda'), 0, output_size=2)": 0,
}


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def rank(request, ranks, cuda_ranks):
    return cuda_ranks() if request.param == "simulated" else ranks()


def evaluate(expression, on_host, on_device):
    return eval(expression, globals(), {"on_host": on_host, "on_device": on_device})


def operands():
    on_host = torch.arange(8.0).view(2, 4)
    return on_host, on_host.cuda()


def refuse_all(mesh):
    for expression in REFUSED:
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            evaluate(expression, *operands())
            pytest.fail(f"{expression} was allowed")


def test_what_cuda_and_nccl_refuse_is_refused(rank):
    rank.run(refuse_all)


def waits(expression):
    """As torch's own debug mode sees it."""
    given = operands()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert evaluate(expression, *given).is_cuda
    except RuntimeError as error:
        assert "synchronizing" in str(error)
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def which_wait(mesh):
    return {expression: waits(expression) for expression in ALLOWED}


def test_the_host_waits_where_it_does_on_cuda(rank):
    assert rank.run(which_wait) == [{expression: syncs > 0 for expression, syncs in ALLOWED.items()}]


def autocast_dtypes(mesh):
    on_host, wide = operands()
    half = wide.bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled("cuda") and not torch.is_autocast_enabled("cpu")
        narrow = [wide @ wide.T, F.silu(half), half.sum(dtype=torch.bfloat16), on_host.bfloat16().exp()]
        widened = [half.exp(), half.sum(), half.softmax(1), half.cumsum(1), half**2, F.layer_norm(half, [4])]
        with torch.autocast("cpu", enabled=False):
            narrow.append(wide @ wide.T)
        with pytest.raises(RuntimeError):  # a CPU's autocast would promote
            half.index_copy(0, torch.arange(2, device="cuda"), wide)
    return {tensor.dtype for tensor in narrow}, {tensor.dtype for tensor in widened}


def test_autocast_follows_cudas_policies(rank):
    assert rank.run(autocast_dtypes) == [({torch.bfloat16}, {torch.float32})]


def draws(mesh):
    torch.manual_seed(0)
    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (F.dropout(torch.ones(64, device="cuda")).tolist() for _ in range(2))
    assert first != second and torch.equal(torch.get_rng_state(), host_state)
    torch.cuda.set_rng_state(device_state)
    assert F.dropout(torch.ones(64, device="cuda")).tolist() == first


def test_the_device_has_a_random_generator_of_its_own(rank):
    rank.run(draws)


def counts_of_all(mesh):
    syncs = {}
    for expression in ALLOWED:
        given = operands()
        with counted() as counts:
            evaluate(expression, *given)
        syncs[expression] = counts.syncs.total()
    on_host, on_device = operands()
    with counted() as counts:
        (on_host.exp().to("cuda", torch.bfloat16).T.float() @ on_device).view(-1).tolist()
        dist.all_reduce(on_device)
    return syncs, counts


def test_launches_syncs_and_bytes_are_counted(cuda_ranks):
    ((syncs, counts),) = cuda_ranks().run(counts_of_all)
    assert syncs == ALLOWED
    assert counts.launches == {"_to_copy": 2, "mm": 1}
    assert (counts.bytes_to_device, counts.collectives) == (16, {"allreduce_": 1})
    assert [re.sub(r":\d+", "", sync) for sync in counts.syncs] == [
        f"{cause} at tests/cuda/test_device.py" for cause in ("copy to device", "tolist")
    ]


def counts_of_custom_operators(mesh):
    def doubled(values: torch.Tensor) -> torch.Tensor:
        return values * int(values.max())

    define = partial(torch.library.custom_op, mutates_args=())
    operators = [define(f"tests::on_{kind}", doubled, device_types=kind) for kind in (None, "cuda", "cpu")]
    values = torch.full((3,), 2.0, device="cuda")
    with pytest.raises(RuntimeError, match="no kernel for CUDA"):
        operators.pop()(values)
    with counted() as counts:
        results = [operator(values) for operator in operators]
    return [result.tolist() for result in results], counts.launches, counts.syncs.total()


def test_the_work_within_a_python_operator_is_counted(cuda_ranks):
    assert cuda_ranks().run(counts_of_custom_operators) == [([[4] * 3] * 2, {"max": 2, "mul": 2}, 2)]


def placements(mesh):
    layer = copy.deepcopy(torch.nn.Linear(4, 4).to(mesh.device))
    layer(torch.ones(3, 4, device="cuda"))[1:].sum().backward()
    with torch.device("cuda"):
        made = [torch.tensor([1.0]), torch.zeros(1), layer.weight.grad]
    with ThreadPoolExecutor() as threads:
        in_thread = threads.submit(lambda: torch.ones(1).cuda() + 1).result()
    with pytest.raises(RuntimeError, match=r"\['cuda:0', 'cuda:1'\], at tests/cuda/test_device.py:\d+"):
        torch.ones(2, device=0) + torch.ones(2, device=1)
    return {str(tensor.device) for tensor in made}, str(in_thread.device), dist.get_backend()


def test_each_rank_has_its_own_device_and_a_new_thread_starts_on_the_first(cuda_ranks):
    assert cuda_ranks(dp=2).run(placements) == [({f"cuda:{rank}"}, "cuda:0", "nccl") for rank in range(2)]


def over_gloo(mesh):
    values = torch.ones(1)
    dist.barrier()
    dist.all_reduce(values, group=dist.new_group(backend="gloo"))
    return values.item(), str(mesh.device), torch.cuda.get_device_capability()


def test_ranks_may_see_one_device_each_and_a_gloo_group_takes_host_tensors(cuda_ranks):
    assert cuda_ranks(dp=2, devices=1, capability=(8, 0)).run(over_gloo) == [(2, "cuda:0", (8, 0))] * 2
