"""Call a module's children many times, with their sharded weights gathered once.

FSDP2 and ZeRO-3 gather and release a module's weights in hooks around its call, and from there arrange the same for
backward. A call for each tile would be a collective for each tile, and ranks have different numbers of tiles.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from seqshard.patches.state import shadowed

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_SHARDING_PACKAGES = ("deepspeed.runtime.zero", "torch.distributed.fsdp")


def with_whole_weights(module: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, as if it were the forward of all those children at once, so that their hooks surround it."""
    for child in reversed(_hooked_children(module)):
        is_unit = isinstance(child, FSDPModule) or getattr(child, "_z3_leaf", False)
        if is_unit or child._parameters:
            function = partial(_as_forward_of, child, function)
    return function(*inputs)


@contextmanager
def sharding_hooks_off(module: nn.Module) -> Iterator[None]:
    """Any other hook of a child still runs."""
    with ExitStack() as stack:
        for child in _hooked_children(module):
            stack.enter_context(_only_hooks(child, sharding=False))
        yield


def _as_forward_of(child: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with ExitStack() as stack:

        def forward(*given: Tensor) -> Tensor:
            stack.close()  # `function` will call the child as it really is
            result = function(*given)
            stack.enter_context(_only_hooks(child, sharding=True))
            return result

        stack.enter_context(_only_hooks(child, sharding=True))
        stack.enter_context(shadowed(child, "forward", forward))
        return child._call_impl(*inputs)


@contextmanager
def _only_hooks(child: nn.Module, *, sharding: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for name in _HOOKS:
            hooks = {key: hook for key, hook in vars(child)[name].items() if _shards(hook) == sharding}
            stack.enter_context(shadowed(child, name, hooks))
        yield


def _hooked_children(module: nn.Module) -> list[nn.Module]:
    _, *children = module.modules()
    return [child for child in children if any(map(_shards, child._forward_pre_hooks.values()))]


def _shards(hook: Any) -> bool:
    # DeepSpeed's profiling decorator hides the module of some of its hooks.
    return (getattr(hook, "__module__", None) or "").startswith((*_SHARDING_PACKAGES, "deepspeed.utils.nvtx"))
