"""Weights whose values stay in their files until a rank knows which rows it holds.

Unlike a meta tensor, such a weight has values, so PEFT and scripts can treat it as any other. Views, copies, casts and
moves stay lazy. Any other operation reads its inputs for that call, and one that writes to a weight keeps it in memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

Source = Callable[[range, torch.device], Iterator[Tensor]]
"""Gives those rows of the first axis on that device, in consecutive pieces."""

PIECE_BYTES = 2 * 2**20
"""Larger pieces are no faster, and leave larger holes in the heap."""
_META = torch.device("meta")


@dataclass(eq=False)
class _Storage:
    """Shared by a weight and its views."""

    shape: torch.Size
    source: Source | None
    held: Tensor | None = None
    """The values, once they may differ from the source's."""


class LazyWeight(Tensor):
    _lazy_storage: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, storage: _Storage, like: Tensor, device: torch.device) -> "LazyWeight":
        layout: dict[str, Any] = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        weight: Any = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device, **layout)
        weight._lazy_storage = storage
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} would reshape a lazily loaded weight in place. Assign to its .data instead.")
        # Under inference_mode, those that give either a view or a copy come whole.
        if func.is_view and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func.decompose(*args, **kwargs)
        if func.is_view and (func is not aten.view.dtype or args[1] == first.dtype):
            views = func(_on_meta(first), *args[1:], **kwargs)
            with torch.inference_mode(first.is_inference()):  # a view shares its base's version counter
                return tree_map_only(Tensor, lambda view: cls(first._lazy_storage, view, first.device), views)
        if func.overloadpacket in _NEED_NO_VALUES:
            return func(_on_meta(first), *args[1:], **kwargs | {"device": kwargs.get("device") or first.device})
        if func in _BY_ROWS and (result := _BY_ROWS[func](*args, **kwargs)) is not NotImplemented:
            return result
        written = {id(one) for one in _aliased(func, args, kwargs)}
        args, kwargs = tree_map_only(cls, lambda one: _hold(one) if id(one) in written else read(one), (args, kwargs))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, LazyWeight):
            values = LazyWeight(_Storage(values.shape, None, values.detach()), values, values.device)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self._lazy_storage = values._lazy_storage

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _in_place_of(self, self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _in_place_of(self, read(self)).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    # These reach the memory past the dispatcher.

    def untyped_storage(self) -> Any:
        return _hold(self).untyped_storage()

    def data_ptr(self) -> int:
        return _hold(self).data_ptr()

    def tolist(self) -> Any:
        return read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = read(self).numpy(force=force)
        values.flags.writeable = False  # a write would be lost
        return values


def lazy_weight(source: Source, shape: Sequence[int], dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    """One without rows or without values is read at once."""
    like, device = torch.empty(shape, dtype=dtype, device=_META), torch.device(device)
    if like.ndim == 0 or like.numel() == 0:
        return next(source(range(0), device)).clone()
    return LazyWeight(_Storage(like.shape, source), like, device)


def meta_like(tensor: Tensor, shape: list[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    empty = torch.empty(tensor.shape if shape is None else shape, dtype=dtype or tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def is_unread(weight: Any) -> bool:
    """Whether its values are still only in the files."""
    return isinstance(weight, LazyWeight) and weight._lazy_storage.held is None


def storage_of(weight: Tensor) -> Any:
    """The same for weights that share their values, and reads none."""
    return weight._lazy_storage if isinstance(weight, LazyWeight) else weight.untyped_storage()


def in_pieces(rows: range, row_bytes: int) -> Iterator[range]:
    step = max(PIECE_BYTES // max(row_bytes, 1), 1)
    return (rows[start : start + step] for start in range(0, len(rows) or 1, step))


def read(weight: Tensor, device: torch.device | None = None) -> Tensor:
    """As a plain tensor, of which a lazy weight keeps nothing."""
    device = device or weight.device
    if not isinstance(weight, LazyWeight):
        return weight.to(device)
    if (storage := weight._lazy_storage).held is not None:
        return _hold(weight).to(device)
    width, offset = math.prod(storage.shape[1:]), int(weight.storage_offset())
    rows = range(offset // width, -(-_end(weight) // width) if weight.numel() else 0)
    values = torch.empty(len(rows), *storage.shape[1:], dtype=weight.dtype, device=device)
    _fill(values, storage.source, rows)
    return values.as_strided(weight.shape, weight.stride(), offset - rows.start * width)


def read_into(target: Tensor, weight: Tensor) -> None:
    """`target.copy_(weight)`, with no more than a piece in memory beside it."""
    if (source := _source_of(weight)) is not None and target.shape == weight.shape:
        _fill(target, source, range(len(weight)))
    else:
        target.copy_(read(weight))


def read_weights(module: nn.Module, device: torch.device | None = None, but: Iterable[Tensor] = ()) -> None:
    """Make its lazy tensors plain ones. They stay the same objects, so ties and an optimizer's lists hold."""
    left = set(but)
    for name, weight in chain(module.named_parameters(), module.named_buffers()):
        if not isinstance(weight, LazyWeight) or weight in left:
            continue
        values = _in_place_of(weight, read(weight, device))
        try:
            torch.utils.swap_tensors(weight, values)
        except RuntimeError as error:
            raise RuntimeError(
                f"{name} was loaded lazily, and cannot be read while a view of it, a forward's result or a weak "
                "reference refers to it. Delete that first, or make it from the weight's .detach()."
            ) from error
        for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(weight, kind)) is not None:  # they are still listed, but only setting them binds them
                setattr(weight, kind, hooks)


def _in_place_of(weight: LazyWeight, values: Tensor) -> Tensor:
    if isinstance(weight, nn.Parameter):
        values = nn.Parameter(values, weight.requires_grad)
    vars(values).update({name: one for name, one in vars(weight).items() if name not in ("_lazy_storage", "_is_param")})
    return values


@torch.no_grad()
def _fill(target: Tensor, source: Any, rows: range) -> None:
    start = 0
    for piece in source(rows, target.device) if rows else ():
        target[start : (start := start + len(piece))].copy_(piece)
        del piece  # before the next is made
    assert start == len(rows)


def _hold(weight: LazyWeight) -> Tensor:
    if (storage := weight._lazy_storage).held is None:
        values = torch.empty(storage.shape, dtype=weight.dtype, device=weight.device)
        _fill(values, storage.source, range(len(values)))
        storage.source, storage.held = None, values
    return storage.held.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _on_meta(weight: LazyWeight) -> Tensor:
    flat = torch.empty(max(_end(weight), 0), dtype=weight.dtype, device=_META)
    return flat.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _end(weight: Tensor) -> int:
    """Past its last element in its storage."""
    steps = zip(weight.shape, weight.stride(), strict=True)
    return int(weight.storage_offset()) + sum((size - 1) * stride for size, stride in steps) + 1


def _aliased(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that `func` writes to or gives a view of. A collective's schema does not say."""
    given = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
    is_collective = func.namespace == "c10d"
    return tree_leaves([given.get(one.name) for one in func._schema.arguments if one.alias_info or is_collective])


def _source_of(weight: Tensor) -> Source | None:
    """None unless it is a run of its storage's rows, and unread."""
    if not isinstance(weight, LazyWeight) or (source := (storage := weight._lazy_storage).source) is None:
        return None
    first, within = divmod(int(weight.storage_offset()), math.prod(storage.shape[1:]))
    if within or not (weight.ndim and weight.numel() and weight.is_contiguous()):
        return None
    if weight.shape[1:] != storage.shape[1:]:
        return None
    return partial(_shifted, source, first) if first else source


def _shifted(source: Source, first: int, rows: range, device: torch.device) -> Iterator[Tensor]:
    return source(range(rows.start + first, rows.stop + first), device)


def _cast(source: Source, dtype: torch.dtype, rows: range, device: torch.device) -> Iterator[Tensor]:
    return map(lambda piece: piece.to(dtype), source(rows, device))  # noqa: C417 (a generator would keep the piece)


def _joined(parts: list[Tensor], rows: range, device: torch.device) -> Iterator[Tensor]:
    start = 0
    for part in parts:
        own = range(max(rows.start - start, 0), min(rows.stop - start, len(part)))
        if own and (source := _source_of(part)):
            yield from source(own, device)
        elif own:
            yield part[own.start : own.stop].to(device)
        start += len(part)


def _copy(weight: Tensor, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> Any:
    dtype, device = dtype or weight.dtype, device or weight.device
    if device == _META:
        return torch.empty(weight.shape, dtype=dtype, device=device)
    if (source := _source_of(weight)) is None or memory_format in (torch.channels_last, torch.channels_last_3d):
        return NotImplemented
    return lazy_weight(source if dtype == weight.dtype else partial(_cast, source, dtype), weight.shape, dtype, device)


def _copy_into(target: Tensor, weight: Tensor, non_blocking: bool = False) -> Any:
    if isinstance(target, LazyWeight):
        return NotImplemented
    read_into(target, weight)
    return target


def _cat(parts: list[Tensor], dim: int = 0) -> Any:
    if dim != 0 or len({(part.shape[1:], part.dtype, part.device) for part in parts}) > 1:
        return NotImplemented
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    copies = [part.detach().clone() for part in parts]
    return lazy_weight(partial(_joined, copies), shape, parts[0].dtype, parts[0].device) if shape[0] else NotImplemented


def _equal(one: Tensor, other: Tensor) -> Any:
    """transformers compares the embeddings with a head that is stored too."""
    if one.shape != other.shape or not (one.ndim and one.numel()):
        return NotImplemented
    pieces = (slice(rows.start, rows.stop) for rows in in_pieces(range(len(one)), one.nbytes // len(one)))
    return all(torch.equal(read(one[rows]), read(other[rows])) for rows in pieces)


_NEED_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
}
_BY_ROWS: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.copy_.default: _copy_into,
    aten.cat.default: _cat,
    aten.equal.default: _equal,
}
