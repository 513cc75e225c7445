"""Keep the weights of FSDP2 or ZeRO-3 gathered for a whole rollout. Otherwise each token would gather them again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def gathered_bytes(root: nn.Module) -> int:
    """What `gathered` adds to this rank's memory at its peak. It is 0 if there is nothing to gather."""
    sizes = [weight.ds_numel * weight.element_size() for weight in _zero_weights(root)]
    seen = set[DTensor]()
    for unit in reversed(_units(root)):  # inner ones first
        own = {weight for weight in unit.parameters() if isinstance(weight, DTensor)} - seen
        dtype = unit._get_fsdp_state()._mp_policy.param_dtype
        sizes.append(sum(one.numel() * (dtype if dtype and one.is_floating_point() else one).itemsize for one in own))
        seen |= own
    # A unit arrives in one buffer, and is copied out of that.
    return sum(sizes) + max(sizes, default=0)


def gathered(root: nn.Module) -> AbstractContextManager[None]:
    """A collective of all replicas."""
    return _unsharded(_units(root)) if _units(root) else _unpartitioned(_zero_weights(root))


def runs_alone(root: nn.Module) -> bool:
    """Whether FSDP2 and ZeRO-3 would now run no collective in a forward. ZeRO-3's ranks always compare their traces."""
    return not any(isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in root.parameters())


def _units(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def _zero_weights(root: nn.Module) -> list[Any]:
    return [weight for weight in root.parameters() if hasattr(weight, "ds_id")]


@contextmanager
def _unsharded(units: list[Any]) -> Iterator[None]:
    # `set_reshard_after_forward` has no getter, and cannot set the number that `fully_shard` also takes.
    states = [unit._get_fsdp_state() for unit in units]
    settings = [(state, "_auto_reshard_after_forward", state._auto_reshard_after_forward) for state in states]
    for state in states:
        groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
        settings += [(group, "post_forward_mesh_info", group.post_forward_mesh_info) for group in groups]
    try:
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        yield
    except Exception:
        # The units that an error interrupted would take their next forward for the rest of this one.
        if hasattr(units[0], "reset_iter_state") and all(unit in set(units[0].modules()) for unit in units):
            units[0].reset_iter_state()
        raise
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)  # else one that was interrupted would not reshard
            unit.reshard()
        for owner, name, value in settings:
            setattr(owner, name, value)


@contextmanager
def _unpartitioned(weights: list[Any]) -> Iterator[None]:
    from deepspeed import zero

    with ExitStack() as stack:
        for weight in weights:
            if not weight.numel():  # ZeRO-3 keeps the small ones gathered by itself
                stack.enter_context(zero.GatheredParameters([weight]))
            # A module's hook releases its weights after each forward, apart from those that others use too.
            stack.callback(setattr, weight, "is_external_param", weight.is_external_param)
            weight.is_external_param = True
        yield
