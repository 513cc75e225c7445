"""Attention's work, from the kernel calls that really run, whatever plan led to them."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


def is_attention_kernel(op: Any) -> bool:
    return "attention" in op.name() or "attn" in op.name()


def count_pairs(forward: Callable[[], object]) -> int:
    """Query-key pairs times heads, on this rank. A pair that only a mask hides counts, since the kernel scores it."""
    with _Counter() as counter:
        forward()
    return counter.pairs


class _Counter(TorchDispatchMode):
    pairs = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_attention_kernel(op):
            names = [argument.name for argument in op._schema.arguments]
            self.pairs += _pairs_of(op.name(), args[0], args[1], dict(zip(names, args, strict=False)) | (kwargs or {}))
        return op(*args, **(kwargs or {}))


def _pairs_of(name: str, query: Any, key: Any, arguments: dict[str, Any]) -> int:
    causal = bool(arguments.get("is_causal") or arguments.get("causal") or arguments.get("window_size_right") == 0)
    if "_scaled_dot_product" in name:
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        from_end = name == "aten::_scaled_dot_product_flash_attention"
        return batch * heads * _pairs(queries, keys, causal, from_end)
    if query.dim() == 4:
        return len(query) * query.shape[2] * _pairs(query.shape[1], key.shape[1], causal, from_end=True)
    offsets = [value for argument, value in arguments.items() if argument.startswith(("cu_seq", "cum_seq"))]
    lengths = zip(*(bounds.diff().tolist() for bounds in offsets), strict=True)
    return query.shape[1] * sum(_pairs(queries, keys, causal, from_end=True) for queries, keys in lengths)


def _pairs(queries: int, keys: int, causal: bool, from_end: bool) -> int:
    """With unequal lengths, flash kernels on a GPU line up the last query and key, and the others the first."""
    if not causal:
        return queries * keys
    side = min(queries, keys)
    return side * (side + 1) // 2 + side * ((keys if from_end else queries) - side)
