"""A lazy weight behaves as the plain tensor of its values."""

import pickle
import random
from copy import deepcopy

import pytest
import torch
from torch import nn

from seqshard.patches.lazy_weights import is_unread, lazy_weight, read, read_weights


def lazy_copy(values, asked=None):
    def source(rows, device):
        for row in rows:
            (asked if asked is not None else []).append(row)
            yield values[row : row + 1].to(device)

    return lazy_weight(source, values.shape, values.dtype)


def _rows(rng, tensor):
    return slice(*sorted(rng.choices(range(len(tensor) + 1), k=2)), rng.choice([1, 1, 2]))


def _assign(rng, tensor, other):
    tensor.data = other.clone() if rng.random() < 0.5 else other.data * 2
    return tensor


OPERATIONS = [
    lambda rng, one, other: one[_rows(rng, one)],
    lambda rng, one, other: one.chunk(2)[-1],
    lambda rng, one, other: one.transpose(0, -1),
    lambda rng, one, other: one[..., 1:],
    lambda rng, one, other: one.flatten(),
    lambda rng, one, other: one.contiguous(),
    lambda rng, one, other: one.data,
    lambda rng, one, other: one.clone(),
    lambda rng, one, other: one.to(rng.choice([torch.bfloat16, torch.float32])),
    lambda rng, one, other: torch.cat([one, other if other.shape[1:] == one.shape[1:] else one + 1]),
    lambda rng, one, other: one.add_(1),
    lambda rng, one, other: torch.neg(one.clone(), out=one),
    lambda rng, one, other: torch.zeros_like(one).copy_(one),
    _assign,
]


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_views_copies_and_writes_gives_a_plain_tensors_values(seed):
    for case in range(100 * seed, 100 * seed + 100):
        values = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(case))
        found = []
        for start in (values.clone(), lazy_copy(values.clone())):
            rng, tensors = random.Random(case), [start]
            for _ in range(8):
                tensors.append(rng.choice(OPERATIONS)(rng, rng.choice(tensors), rng.choice(tensors)))
            found.append([read(one) for one in tensors])
        torch.testing.assert_close(*found, rtol=0, atol=0, msg=lambda text, case=case: f"Seed {case}: {text}")


def test_only_the_rows_that_a_view_covers_are_read():
    weight = lazy_copy(values := torch.randn(8, 5), asked := [])
    part = torch.cat([weight.double()[2:], torch.ones(2, 5).double()]).clone()[3:7]
    assert asked == [] and torch.zeros_like(part).shape == (4, 5) and asked == []
    assert part.flatten()[6:16].tolist() == [*values.flatten()[31:].tolist(), 1]
    assert asked == [6, 7] and is_unread(weight)


def test_a_module_keeps_its_parameters_ties_and_marks_when_it_is_read():
    module, values = nn.ParameterList(), torch.randn(4, 3)
    module.extend([weight := nn.Parameter(lazy_copy(values), requires_grad=False), weight])
    weight.mark = 1
    copied, unpickled = deepcopy(module), pickle.loads(pickle.dumps(module))
    assert is_unread(copied[0]) and isinstance(copied[0], nn.Parameter)
    read_weights(copied)
    read_weights(module)
    assert module[0] is weight
    for first, second in (module, copied, unpickled):
        assert first is second and type(first) is nn.Parameter and first.mark == 1 and not first.requires_grad
        assert torch.equal(first, values)


def test_a_write_that_would_be_lost_raises():
    weight = lazy_copy(torch.randn(4, 3))
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    with pytest.raises(RuntimeError, match="reshape a lazily loaded weight"):
        weight.t_()


def test_a_weights_gradient_hooks_still_run_once_it_is_read():
    module, seen = nn.ParameterList([weight := nn.Parameter(lazy_copy(torch.randn(4, 3)))]), []
    weight.register_hook(lambda gradient: 3 * gradient)
    weight.register_post_accumulate_grad_hook(lambda one: seen.append(one.grad.unique().item()))
    read_weights(module)
    weight.sum().backward()
    assert seen == [3]


def test_a_view_that_keeps_a_weight_from_being_read_is_named_as_the_cause():
    module = nn.ParameterDict({"table": nn.Parameter(lazy_copy(values := torch.randn(4, 3)))})
    rows = module["table"][:2]
    with pytest.raises(RuntimeError, match=r"table was loaded lazily.*a view of it"):
        read_weights(module)
    del rows
    read_weights(module)
    assert torch.equal(module["table"], values)
