"""A user's hook sees only a shard, so one that changes what it is given is refused unless it is declared token-wise.

Only a call shows what a hook does, and on one rank it may do more than on another. So the hook is watched, the ranks
keep step to the end of the forward or backward, and there they all raise.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqshard.errors import UnsupportedModelError, first_line, is_out_of_memory
from seqshard.parallel.devices import on_device, send_ahead
from seqshard.parallel.sync import BatchSync, first_failure
from seqshard.patches.checks.authors import authors, is_declared, is_from, name_of
from seqshard.patches.pipeline.stage import Stage, StageEnd


class _Kind(NamedTuple):
    name: str
    replaces: slice
    """The arguments, after the module, that the hook's result stands in for."""
    is_on_output: bool


_KINDS = {
    "_forward_pre_hooks": _Kind("forward pre-hook", slice(None), False),
    "_forward_hooks": _Kind("forward hook", slice(-1, None), True),
    "_backward_pre_hooks": _Kind("backward pre-hook", slice(1), True),
    "_backward_hooks": _Kind("backward hook", slice(1), False),
}
_TENSOR_HOOK = _Kind("gradient hook", slice(1), True)
_LIBRARIES = ("accelerate", "deepspeed", "peft", "seqshard", "torch", "transformers", "trl")
_NEFTUNE = "transformers.integrations.neftune"
_WRONG_SIZE = re.compile("size|shape")


class Hook(NamedTuple):
    table: dict[int, Any]
    key: int
    kind: _Kind


class HookIndex:
    """Finds the hooks that may need watching, on these modules and among torch's global ones."""

    def __init__(self, modules: Iterable[nn.Module], head: Collection[nn.Module]) -> None:
        self._attributes, self._head = list(map(vars, modules)), list(map(vars, head))
        self._seen: list[dict[int, Any]] = []
        self._found: list[Hook] = []

    def current(self) -> list[Hook]:
        """Under ZeRO-3 each module has four hooks, so they are looked at only when one has come or gone."""
        everywhere = {name: getattr(nn.modules.module, f"_global{name}") for name in _KINDS}
        owners = [everywhere, *self._attributes]
        tables = list(filter(None, chain.from_iterable(map(itemgetter(*_KINDS), owners))))
        if tables != self._seen:
            fused = set(map(id, (everywhere, *self._head)))
            self._seen = list(map(dict, tables))
            self._found = [
                Hook(owner[name], key, kind)
                for owner in owners
                for name, kind in _KINDS.items()
                for key, hook in owner[name].items()
                if _is_suspect(unwatched(hook), may_be_declared=not (kind.is_on_output and id(owner) in fused))
            ]
        return self._found


def _is_suspect(hook: Callable[..., Any], may_be_declared: bool) -> bool:
    return not is_from(hook, _LIBRARIES) or _NEFTUNE in authors(hook) or (not may_be_declared and is_declared(hook))


class HookWatch:
    """For one forward and its backward. Made within that forward's `sync`, where the ranks learn if any has a hook.

    `names` are of the modules that run on a shard. `fused` are those whose output the fused head replaces by a loss.
    """

    def __init__(
        self,
        hooks: list[Hook],
        names: Mapping[nn.Module, str],
        fused: Collection[nn.Module],
        sync: BatchSync,
        stage: Stage | None,
    ) -> None:
        self.hooks, self._names, self._fused, self._sync, self._stage = hooks, names, fused, sync, stage
        self._refusal: UnsupportedModelError | None = None
        self._is_in_backward = False
        sync.has_hooks = bool(hooks)

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._start()
        try:
            yield
        except StageEnd:
            assert self._stage is not None and self._stage.visit is not None
            self.follow(self._stage.visit.streams)
            self._settle()
            raise
        finally:
            self._stop()
        self._settle()

    def follow(self, *outputs: Any) -> None:
        """Also watch a backward from any tensor among these, in which checkpointing runs the forward hooks again."""
        for output in tree_leaves(outputs) if self._sync.has_hooks else ():
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(self._begin_backward)

    def _begin_backward(self, _: Tensor) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            self._start()
            # Queued from a callback, so that those of DDP and FSDP2 have finished before this one raises.
            at_the_end = torch.autograd.Variable._execution_engine.queue_callback
            at_the_end(lambda: at_the_end(self._end_backward))

    def _end_backward(self) -> None:
        self._is_in_backward = False
        self._stop()
        self._settle()

    def _start(self) -> None:
        for table, key, kind in self.hooks:
            if key in table:
                table[key] = _Watched(table[key], kind, self)

    def _stop(self) -> None:
        for table, key, _ in self.hooks:
            if key in table:
                table[key] = unwatched(table[key])

    @torch.compiler.disable
    def _settle(self) -> None:
        sync, refusal, self._refusal = self._sync, self._refusal, None
        if self._stage is not None:  # all ranks meet after a pass through the stages anyway
            self._stage.objection = self._stage.objection or refusal
            return
        if sync.has_hooks and sync.size > 1:
            with on_device(sync.mesh.device):
                refusals = send_ahead(torch.tensor([int(refusal is not None)], device="cpu"), sync.mesh.device)
                dist.all_reduce(refusals, group=sync.group)
                if refusals.item() and (failure := first_failure(refusal, sync.group)):
                    refusal = refusal or UnsupportedModelError("On rank {}: {}".format(*failure))
        if refusal is not None:
            raise refusal

    def call(self, hook: Any, kind: _Kind, module: nn.Module, given: tuple[Any, ...]) -> Any:
        """The hook's result, or None if it is refused: that might have a shape with which this rank cannot go on."""
        own = unwatched(hook)
        lead = () if kind is _TENSOR_HOOK else (module,)
        gets_loss = kind.is_on_output and module in self._fused
        if module not in self._names or not _is_suspect(own, may_be_declared=not gets_loss):
            return hook(*lead, *given)
        given = tuple(dict(value) if type(value) is dict else value for value in given)
        before, replaced = tree_leaves(given), tree_leaves(given[kind.replaces])
        tensors = [leaf for leaf in before if isinstance(leaf, Tensor)]
        earlier = [set(tensor._backward_hooks or ()) for tensor in tensors]
        try:
            with _Writes(tensors) as writes:
                result = hook(*lead, *given)
        except (IndexError, RuntimeError) as error:
            # An index or a size that fits the full sequence may fit some shards, whose ranks would wait for this one.
            is_misfit = isinstance(error, IndexError) or _WRONG_SIZE.search(first_line(error))
            if not is_misfit or is_out_of_memory(error):
                raise
            self._refuse(own, kind, module, f"raised {type(error).__name__} ({first_line(error)})", error)
            return None
        is_replaced = result is not None and not _are_same(tree_leaves(result), replaced)
        if is_replaced or writes.have_happened() or not _are_same(tree_leaves(given), before):
            self._refuse(own, kind, module, "changed what it was given")
            return None
        for tensor, keys in zip(tensors, earlier, strict=True):
            table = tensor._backward_hooks or {}
            for key in [key for key in table if key not in keys and _is_suspect(table[key], may_be_declared=True)]:
                table[key] = _Watched(table[key], _TENSOR_HOOK, self, module)
        return result

    def _refuse(self, hook: Any, kind: _Kind, module: nn.Module, deed: str, cause: Exception | None = None) -> None:
        if self._refusal is not None:
            return
        if kind.is_on_output and module in self._fused:
            reason = "the fused head builds no logits to give it. Remove it, or call the model without labels."
        elif _NEFTUNE in authors(hook):
            reason = (
                "NEFTune scales its noise by the sequence's length, which a shard does not show. Remove it, and train "
                "with seqshard.Trainer and neftune_noise_alpha."
            )
        else:
            reason = (
                "it sees only this rank's shard, where the rows are joined, padding is dropped and a token has another "
                "index. If it treats each token alone, register seqshard.token_wise(hook) in its place. Otherwise "
                "remove it, or edit inputs_embeds or the model's outputs, which are not sharded."
            )
        self._refusal = UnsupportedModelError(
            f"The {kind.name} {name_of(hook)} on {self._names[module]} ({type(module).__name__}) {deed}, but {reason}"
        )
        self._refusal.__cause__ = cause


class _Watched:
    """Stands in a hook's place. A tensor's hook is not given the `module` that the tensor came from."""

    # For `register_backward_hook`, torch copies a hook's `__dict__` over its own wrapper's, which also has a `hook`.
    __slots__ = ("_kind", "_lead", "_watch", "hook")

    def __init__(self, hook: Any, kind: _Kind, watch: HookWatch, module: nn.Module | None = None) -> None:
        self.hook, self._kind, self._watch = hook, kind, watch
        self._lead = [] if module is None else [module]

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        module, *given = self._lead + list(arguments)
        return self._watch.call(self.hook, self._kind, module, tuple(given))

    def __reduce__(self) -> tuple[Any, ...]:
        """A backward that raises leaves this on the model until the next forward. A copy gets the hook itself."""
        return unwatched, (self.hook,)


def unwatched(hook: Any) -> Any:
    while isinstance(hook, _Watched):
        hook = hook.hook
    return hook


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class _Writes(TorchDispatchMode):
    """Notices an operation that writes to these tensors. Version counters miss `.data`, and inference mode has none."""

    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors, self._storages, self._has_written = tensors, _storages(tensors), False

    def have_happened(self) -> bool:
        return self._has_written or not _are_same(_storages(self._tensors), self._storages)  # as by `x.data = y`

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        for place, argument in enumerate(schema.arguments if schema is not None and schema.is_mutable else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = _storages(tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name)))
                self._has_written |= any(one is other for one in written for other in self._storages)
        return func(*args, **kwargs)


def _storages(values: list[Any]) -> list[Any]:
    return [one.untyped_storage() for one in values if isinstance(one, Tensor) and one.layout == torch.strided]
