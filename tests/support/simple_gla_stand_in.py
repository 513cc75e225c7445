"""flash-linear-attention 0.6's `chunk_simple_gla`, token by token, with its shapes, dtypes and checks of arguments."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support.fla_stand_in import _documents, fla_installed, modules_replaced


def chunk_simple_gla(
    q, k, v, g, *, scale, initial_state, output_final_state, state_v_first, cu_seqlens, cu_seqlens_cpu
):
    documents = _documents(q, cu_seqlens, cu_seqlens_cpu)
    assert state_v_first and q.dtype == k.dtype == v.dtype
    assert g.shape == v.shape[:3] == k.shape[:3] == q.shape[:3], "it knows no groups of heads"
    shape = (len(documents), *v.shape[2:], k.shape[3])
    first = v.new_zeros(shape, dtype=torch.float32) if initial_state is None else initial_state
    assert first.shape == shape and first.dtype == torch.float32
    outputs, last = [], []
    for state, document in zip(first, documents, strict=True):
        for token in document:
            state = state * g[0, token].exp()[:, None, None] + v[0, token, :, :, None].float() * k[0, token, :, None]
            outputs.append((state * q[0, token, :, None]).sum(2) * scale)
        last.append(state)
    return torch.stack(outputs)[None].to(q.dtype), torch.stack(last) if output_final_state else None


@contextmanager
def simple_gla_installed(*, takes_fp32=False):
    """As `fla_installed`, with the spy on this kernel."""
    spy = mock.Mock(side_effect=chunk_simple_gla)
    modules = {"fla.ops.simple_gla": SimpleNamespace(chunk_simple_gla=spy)}
    with fla_installed(takes_fp32=takes_fp32), modules_replaced(modules):
        yield spy
