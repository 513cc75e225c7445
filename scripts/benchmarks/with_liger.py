"""Liger's patches on one Llama. They also replace names in transformers' module, which are put back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers.models.llama import modeling_llama

from benchmarks.agreement import require_gpu
from benchmarks.steps import Contender


def liger(model: Any, with_loss: bool = True) -> Contender:
    """It does not shard, so each rank takes the whole step."""
    require_gpu()
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    before = dict(vars(modeling_llama))
    with _names(before):
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=with_loss)
        changed = {name: value for name, value in vars(modeling_llama).items() if value is not before.get(name, value)}
    return Contender(model, patches=partial(_names, changed))


def liger_layers(model: Any) -> Contender:
    """Its norms, rotary embedding and SwiGLU."""
    return liger(model, with_loss=False)


@contextmanager
def _names(values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(modeling_llama, name) for name in values}
    vars(modeling_llama).update(values)
    try:
        yield
    finally:
        vars(modeling_llama).update(before)
