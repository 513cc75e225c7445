"""Make a plain accelerate loop around a parallelized model take the steps of one device.

accelerate steps a scheduler once for each rank, not for each replica, and under DeepSpeed it takes the optimizer's
step before `clip_grad_norm_` is called, or replaces the optimizer. A loop never shows us its `Accelerator`, so
`prepare` itself is extended. It changes nothing for an `Accelerator` without a parallelized model.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, wraps
from types import MethodType
from typing import Any
from weakref import WeakSet

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DummyScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from seqshard.parallel.mesh import Mesh
from seqshard.parallel.optimizers import check_on_shards, fit_deepspeed
from seqshard.patches.state import is_patched, patch_of

MEASURED_LOADERS: WeakSet[Any] = WeakSet()
"""The results of `replica_loader` whose length has been asked for."""


@cache
def serve_accelerate() -> None:
    for name in ("prepare", "prepare_scheduler"):
        setattr(Accelerator, name, _extended(getattr(Accelerator, name)))
    clip = Accelerator.clip_grad_norm_

    @wraps(clip)
    def clip_grad_norm_(accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
        # Found through the engine's wrapper, so that `free_memory` lets go of it.
        deferred = getattr(vars(accelerator).get("deepspeed_engine_wrapped"), "clip_grad_norm_", None)
        return deferred(*args, **kwargs) if deferred else clip(accelerator, *args, **kwargs)

    Accelerator.clip_grad_norm_ = clip_grad_norm_


def _extended(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(prepare)
    def extended(accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
        mesh, plugin = _mesh_among((*args, *accelerator._models)), accelerator.deepspeed_plugin
        # A Trainer steps its scheduler itself, and tells DeepSpeed its own limit.
        if mesh is None or isinstance(getattr(plugin, "hf_ds_config", None), HfTrainerDeepSpeedConfig):
            return prepare(accelerator, *args, **kwargs)
        was_measured = bool(MEASURED_LOADERS)
        lacks_engine = plugin is not None and accelerator.deepspeed_engine_wrapped is None
        if plugin is not None and plugin.is_auto("gradient_clipping"):
            plugin.deepspeed_config["gradient_clipping"] = 0.0  # and not accelerate's 1, which no one has asked for
        for optimizer in args if lacks_engine and plugin.zero_stage else ():
            if isinstance(optimizer, Optimizer):
                check_on_shards(optimizer, mesh.device)
                fit_deepspeed(optimizer, plugin.deepspeed_config)
        with ExitStack() as stack:
            for dummy in args if not accelerator.split_batches else ():
                if isinstance(dummy, DummyScheduler) and dummy.total_num_steps and not dummy.lr_scheduler_callable:
                    _check_length_is_known(mesh, was_measured)
                    stack.callback(setattr, dummy, "total_num_steps", dummy.total_num_steps)
                    dummy.total_num_steps *= mesh.sp_size  # accelerate divides it by the ranks
            result = prepare(accelerator, *args, **kwargs)

        for scheduler in accelerator._schedulers:
            if (
                type(scheduler) is AcceleratedScheduler
                and scheduler.step_with_optimizer
                and not scheduler.split_batches
            ):
                _check_length_is_known(mesh, was_measured)
                scheduler.__class__, scheduler.split_batches = _ReplicaScheduler, True
                scheduler.replicas = mesh.dp_size
        if lacks_engine and accelerator.deepspeed_engine_wrapped is not None and accelerator._optimizers:
            _DeferredStep(accelerator)
        return result

    return extended


def _mesh_among(objects: Iterable[Any]) -> Mesh | None:
    modules = (module for one in objects if isinstance(one, nn.Module) for module in one.modules())
    return next((patch_of(module).mesh for module in modules if is_patched(module)), None)


def _check_length_is_known(mesh: Mesh, was_measured: bool) -> None:
    if was_measured and mesh.dp_size > 1:
        raise ValueError(
            f"A scheduler that goes through prepare takes a step for each of the {mesh.dp_size} replicas, so if it was "
            "sized by the length of replica_loader's result, it would end too early. Leave it out of prepare, where "
            "it takes one step for each of the optimizer's, or size it by the length of the plain loader."
        )


class _ReplicaScheduler(AcceleratedScheduler):
    """With `split_batches` set, accelerate's own takes a single step."""

    replicas: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self.replicas if self.gradient_state.sync_gradients else 1):
            # OneCycleLR raises past its end, which a short last batch may reach.
            if not hasattr(self.scheduler, "total_steps") or self.scheduler.last_epoch < self.scheduler.total_steps:
                super().step(*args, **kwargs)


class _DeferredStep:
    """DeepSpeed clips within its step, so that waits for `clip_grad_norm_` or else for the optimizer's `step`."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._wrapper = accelerator.deepspeed_engine_wrapped
        self._engine, self._is_due = self._wrapper.engine, False
        self._configured_limit = self._engine.gradient_clipping()
        self._wrapper.backward = self._backward
        self._wrapper.clip_grad_norm_ = self._clip_grad_norm
        optimizer = accelerator._optimizers[-1]
        optimizer.step = MethodType(lambda _: self._step(0.0), optimizer)  # a scheduler wraps its `__func__`

    def _backward(self, loss: Tensor, sync_gradients: bool = True, **kwargs: Any) -> None:
        if self._is_due:
            raise ValueError(
                "backward was called twice with no optimizer.step() between, but DeepSpeed accumulates only as "
                "accelerate tells it to. Set the Accelerator's gradient_accumulation_steps, and call backward and "
                "optimizer.step() within accelerator.accumulate(model)."
            )
        self._engine.set_gradient_accumulation_boundary(is_boundary=sync_gradients)
        self._engine.backward(loss, **kwargs)
        self._is_due = sync_gradients

    def _clip_grad_norm(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> float | None:
        trained = {weight for weight in self._engine.parameters() if weight.requires_grad}
        if norm_type != 2 or not max_norm > 0 or not trained <= set(parameters):
            raise ValueError(
                "DeepSpeed clips only the 2-norm of all gradients together, at a limit above 0. Call "
                "clip_grad_norm_(model.parameters(), limit), or use DDP or FSDP2."
            )
        self._step(max_norm)
        return self._wrapper.get_global_grad_norm()

    def _step(self, limit: float) -> None:
        """To DeepSpeed, a limit of 0 is none."""
        if self._is_due:
            limit = min(filter(None, (limit, self._configured_limit)), default=0.0)
            # ZeRO's optimizers copy the limit when they are made. Without ZeRO, the engine reads its config.
            self._engine._config.gradient_clipping = self._engine.optimizer.clip_grad = limit
            self._is_due = False
            self._engine.step()
