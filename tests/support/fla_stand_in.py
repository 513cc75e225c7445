"""flash-linear-attention 0.6's functions, token by token, with its shapes, dtypes and checks of arguments.

It has no context parallelism, which gives no final state and so is of no use to a prefill.
"""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

from seqshard.mixers.recurrent import fla


def _documents(rows, cu_seqlens, cu_seqlens_cpu):
    assert len(rows) == 1
    if cu_seqlens is None:
        return [range(rows.shape[1])]
    assert cu_seqlens.device == rows.device and cu_seqlens_cpu.is_cpu and cu_seqlens_cpu[-1] == rows.shape[1]
    return [range(*ends) for ends in pairwise(cu_seqlens_cpu.tolist())]


def chunk_gated_delta_rule(q, k, v, g, beta, **arguments):
    assert g.shape == v.shape[:3]
    return _delta_rule(q, k, v, g[..., None], beta, **arguments)


def chunk_kda(q, k, v, g, beta, **arguments):
    assert g.shape == (*v.shape[:3], k.shape[3])
    return _delta_rule(q, k, v, g, beta, **arguments)


def _delta_rule(
    q,
    k,
    v,
    g,
    beta,
    *,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
    cp_context=None,
):
    documents, heads = _documents(q, cu_seqlens, cu_seqlens_cpu), v.shape[2]
    assert cp_context is None and q.dtype == k.dtype == v.dtype and beta.shape == v.shape[:3]
    shape = (len(documents), heads, k.shape[3], v.shape[3])
    first = v.new_zeros(shape, dtype=torch.float32) if initial_state is None else initial_state
    assert first.shape == shape and first.dtype == torch.float32
    queries, keys = (states[0].float().repeat_interleave(heads // k.shape[2], 1) for states in (q, k))
    if use_qk_l2norm_in_kernel:
        queries, keys = (states / (states.square().sum(2, keepdim=True) + 1e-6).sqrt() for states in (queries, keys))
    outputs, last = [], []
    for state, document in zip(first, documents, strict=True):
        for token in document:
            state, key = state * g[0, token].float().exp()[..., None], keys[token, :, :, None]
            state = state + key * (beta[0, token, :, None] * (v[0, token] - (key * state).sum(1)))[:, None]
            outputs.append((queries[token, :, :, None] * state).sum(1) / k.shape[3] ** 0.5)
        last.append(state)
    return torch.stack(outputs)[None].to(q.dtype), torch.stack(last) if output_final_state else None


def causal_conv1d(x, weight, *, bias=None, activation, cu_seqlens, cu_seqlens_cpu):
    assert activation in ("silu", None)
    width = weight.shape[1]
    parts = (x[0, document.start : document.stop] for document in _documents(x, cu_seqlens, cu_seqlens_cpu))
    windows = torch.cat([F.pad(part, (0, 0, width - 1, 0)).unfold(0, width, 1) for part in parts])
    sums = (windows.float() * weight).sum(2) + (0 if bias is None else bias)
    return (F.silu(sums) if activation else sums)[None].to(x.dtype), None


@contextmanager
def fla_installed(*, takes_fp32=False):
    """Gives the spy on its delta rules. With `takes_fp32` it also serves a CPU, and results can be compared closely."""
    spy = mock.Mock(side_effect=lambda kernel, *inputs, **arguments: kernel(*inputs, **arguments))
    modules = {
        "fla": SimpleNamespace(__version__="0.6.2", __spec__=ModuleSpec("fla", None)),
        "fla.modules.causal_conv1d": SimpleNamespace(causal_conv1d=causal_conv1d),
        "fla.ops.cp": SimpleNamespace(FLACPContext=SimpleNamespace),
        "fla.ops.gated_delta_rule": SimpleNamespace(chunk_gated_delta_rule=partial(spy, chunk_gated_delta_rule)),
        "fla.ops.kda": SimpleNamespace(chunk_kda=partial(spy, chunk_kda)),
    }
    with ExitStack() as stack:
        stack.enter_context(modules_replaced(modules))
        if takes_fp32:
            stack.enter_context(mock.patch.object(fla, "HALF_DTYPES", [torch.float32]))
            stack.enter_context(mock.patch.object(fla, "has_fla_device", lambda device: True))
        yield spy


@contextmanager
def modules_replaced(modules):
    """None makes one absent. `mock.patch.dict` would also forget all that is imported meanwhile."""
    before = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    sys.modules.update(modules)
    fla.has_fla.cache_clear()
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)
        fla.has_fla.cache_clear()
