"""Liger's layers in a test: runnable in Triton's interpreter, and gone from transformers afterwards."""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter


@contextmanager
def liger_allowed(model):
    """Liger replaces names in the model's file, and the forward of its class, for the whole process."""
    with ExitStack() as stack:
        for name in {type(module).__module__ for module in model.modules()}:
            if name.startswith("transformers.models."):
                stack.enter_context(patch.dict(vars(sys.modules[name])))
        stack.enter_context(patch.object(type(model), "forward", type(model).forward))
        if triton.knobs.runtime.interpret:
            _complete_interpreter(stack)
        yield


def _complete_interpreter(stack):
    """It cannot call libdevice, and it leaves a kernel's float arguments Python's."""
    from liger_kernel.ops import geglu, layer_norm, rms_norm

    convert = interpreter._implicit_cvt

    def with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=np.float32), tl.float32), tl.float32)

    stack.enter_context(patch.object(interpreter, "_implicit_cvt", with_floats))
    stack.enter_context(patch.object(rms_norm, "rsqrt", lambda x: tl.rsqrt(x)))
    stack.enter_context(patch.object(layer_norm, "rsqrt", lambda x: tl.rsqrt(x)))
    stack.enter_context(patch.object(geglu, "tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1))


@contextmanager
def liger_calls():
    """The names of those of Liger's norm, rotation and SwiGLU that run within this."""
    from liger_kernel.ops import LigerRMSNormFunction, LigerRopeFunction, LigerSiLUMulFunction

    names = set()

    def noted(name, apply, *args, **kwargs):
        names.add(name)
        return apply(*args, **kwargs)

    with ExitStack() as stack:
        for function in (LigerRMSNormFunction, LigerRopeFunction, LigerSiLUMulFunction):
            stack.enter_context(patch.object(function, "apply", partial(noted, function.__name__, function.apply)))
        yield names
