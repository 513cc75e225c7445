"""Triton's kernels run in its interpreter, which would take a tensor from anywhere. A GPU does not."""

from functools import partial, wraps

import torch
import triton
from triton.runtime.interpreter import GridExecutor

from tests.support.placement import HOST, alias, is_device, location, map_tensors, tensors_in
from tests.support.simulated_cuda import counts
from tests.support.simulated_cuda.runtime import index_of


def _checked(run):
    @wraps(run)
    def launch(executor, *args, **kwargs):
        name, current = executor.fn.__name__, index_of()
        for argument, value in [*zip(executor.arg_names, args, strict=False), *kwargs.items()]:
            for tensor in tensors_in(value):
                if not is_device(location(tensor)):
                    counts.refuse(f"Pointer argument {argument} of {name} cannot be accessed from Triton (cpu tensor?)")
                if location(tensor).index != current:
                    counts.refuse(f"{name} was launched on cuda:{current}, but its {argument} is on {tensor.device}")
        counts.launch(name)
        on_host = partial(map_tensors, partial(alias, device=HOST))
        with torch._C._DisableTorchDispatch():
            return run(executor, *on_host(args), **{key: on_host(value) for key, value in kwargs.items()})

    return launch


def install():
    if not triton.knobs.runtime.interpret:
        raise RuntimeError("The simulated device needs TRITON_INTERPRET=1, set before Triton is imported.")
    GridExecutor.__call__ = _checked(GridExecutor.__call__)
