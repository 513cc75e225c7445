"""Fake tensors, which have shapes but no values, and a tracker of the bytes that they would take.

They claim to be on the CPU, where meta tensors would not do: autocast ignores those, and the batch's layout must keep
its values beside them. torch's own `FakeTensorMode` is private, and would take the layout's values too.
"""

import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_META = torch.device("meta")
# The place of each matmul's left operand.
_MATMULS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}
# DoRA makes one as wide as each layer's input.
_IDENTITIES = (aten.eye.default, aten.eye.m)


class FakeTensor(Tensor):
    meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor) -> "FakeTensor":
        fake = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        fake.meta = meta
        return fake

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _Call(function)(args, kwargs or {})


def fake_tensor(shape: Any, dtype: torch.dtype) -> Tensor:
    return FakeTensor(torch.empty(shape, dtype=dtype, device=_META))


class ByteCount:
    live = peak = 0

    def add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def enter(self, storage: torch.UntypedStorage) -> None:
        self.add(storage.nbytes())
        weakref.finalize(storage, self.add, -storage.nbytes())


class MemoryTracker(TorchDispatchMode, ByteCount):
    """Counts the fake tensors that are made within it, for as long as they live."""

    def __init__(self, counts_real: bool = False) -> None:
        """With `counts_real` it also counts those that have values, such as an encoder's pixels and masks."""
        super().__init__()
        self._counts_real = counts_real
        self.flops = 0
        self.expert_sizes: Set[int] = set()
        """The elements of the routed experts' weights."""
        self.beside_experts = ByteCount()
        """Without the tensors of those sizes: gradients, casts and LoRA's products. Only if there are any sizes."""
        self.before_next: Callable[[], None] | None = None
        """Called once, before the next operation."""
        self.results: dict[Any, tuple[Any, Any, torch.dtype]] = {}
        """The shape, strides and dtype that a call has given, which torch takes long to work out."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (call := self.before_next) is not None:
            self.before_next = None
            call()
        kwargs = kwargs or {}
        if not types and not _makes_states(args, kwargs) and function not in _IDENTITIES:
            result = function(*args, **kwargs)
            if self._counts_real:
                for storage in _storages(result) - _storages((args, kwargs)):
                    self.enter(storage)
            return result
        result = _Call(function, self)(args, kwargs)
        if function in _MATMULS or function is aten._grouped_mm.default:
            self.flops += 2 * result.numel() * args[_MATMULS.get(function, 0)].shape[-1]
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {one.untyped_storage() for one in tree_leaves(values) if isinstance(one, Tensor)}


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """Those that a mask selects. One without values selects all, which is the most that it can."""
    if index is None or index.dtype != torch.bool:
        return [index]
    count = index.numel() if isinstance(index, FakeTensor) else int(index.sum())
    return [fake_tensor([count], torch.long)] * index.ndim


def _makes_states(args: Any, kwargs: dict[str, Any]) -> bool:
    """As `torch.zeros(tokens, width)` does. Indices and scalars keep their values."""
    is_factory = "device" in kwargs and bool(args) and isinstance(args[0], list | tuple) and len(args[0]) > 1
    return is_factory and (kwargs.get("dtype") or torch.float32).is_floating_point


class _Call:
    """One operation, on the meta tensors. Closures that call themselves would keep its tensors alive in a cycle."""

    def __init__(self, function: Any, tracker: MemoryTracker | None = None) -> None:
        self._function, self._tracker, self._results = function, tracker, tracker.results if tracker else {}
        self._signature: list[Any] = []
        self._given: dict[int, Tensor] = {}
        self._storages: set[torch.UntypedStorage] = set()

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        call = _grouped_matmul if self._function is aten._grouped_mm.default else self._function
        if call is aten.index.Tensor:
            args = args[0], [positions for index in args[1] for positions in _positions(index)]
        args, kwargs = self._unwrap(args), {name: self._unwrap(one) for name, one in kwargs.items()}
        key = (call, *kwargs, *self._signature)
        if (known := self._results.get(key)) is not None:
            return self._wrap(torch.empty_strided(*known[:2], dtype=known[2], device=_META))
        result = call(*args, **kwargs)
        is_new = isinstance(result, Tensor) and result.untyped_storage() not in self._storages
        if is_new and result.untyped_storage().nbytes() == result.nbytes:
            self._results[key] = result.shape, result.stride(), result.dtype
        return self._wrap(result)

    def _unwrap(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            meta = value.meta if isinstance(value, FakeTensor) else torch.empty_like(value, device=_META)
            self._given[id(meta)] = value
            self._storages.add(meta.untyped_storage())
            self._signature.append((meta.shape, meta.stride(), meta.dtype))
            return meta
        if isinstance(value, list | tuple):
            self._signature.append((list, len(value)))
            return [self._unwrap(one) for one in value]
        self._signature.append((type(value), value))
        return _META if isinstance(value, torch.device) else value

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._wrap, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._given and self._function._schema.is_mutable:
            return _reshaped(self._given[id(value)], value)
        if self._tracker is not None and (storage := value.untyped_storage()) not in self._storages:
            self._storages.add(storage)
            self._tracker.enter(storage)
            if self._tracker.expert_sizes and value.numel() not in self._tracker.expert_sizes:
                self._tracker.beside_experts.enter(storage)
        return FakeTensor(value)


def _reshaped(tensor: Tensor, meta: Tensor) -> Tensor:
    """After an operation in place, such as `squeeze_`."""
    if isinstance(tensor, FakeTensor) and (tensor.shape, tensor.stride()) != (meta.shape, meta.stride()):
        with torch._C._DisableTorchDispatch():
            aten.as_strided_(tensor, meta.shape, meta.stride(), meta.storage_offset())
    return tensor


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """The experts' matmul. torch's own rule for its shape takes only what the GPU's fastest kernel does."""
    groups = () if left.ndim != right.ndim else (len(left if offsets is None else offsets),)
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])
