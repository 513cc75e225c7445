"""Compile what the sparse kernels' callers would launch, for GPUs that are not here.

A program, because the tests interpret the kernels. Each argument is KIND:MODEL:LAYOUT:DTYPE:TARGET.
"""

import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.runtime.jit import JITFunction

from seqshard.mixers.sparse import triton_attention, triton_indexer
from tests.loss.compile_kernels import TARGETS, spilled_bytes
from tests.support.sparse_kernels import ATTENTIONS, INDEXERS, seen_of

# sm_86 and sm_89 have the least of those that run sm_80's code.
SHARED_BYTES = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "sm_100": 227 * 1024, "gfx942": 64 * 1024}


def call_indexer(model, seen, dtype):
    heads, dim, budget, members, rectified = INDEXERS[model]
    queries, keys = torch.empty(2, heads, dim, dtype=dtype), torch.empty(2, members, dim, dtype=dtype)
    triton_indexer.choose_blocks(queries, torch.empty(2, heads), keys, seen, budget, rectified)


def call_attention(model, seen, dtype):
    heads = ATTENTIONS[model]
    query = torch.empty(2, heads.count, heads.key_dim, dtype=dtype)
    blocks = torch.empty(2, heads.size, heads.groups, heads.width, dtype=dtype)
    sinks = torch.empty(heads.count) if heads.has_sinks else None
    chosen = heads.budget and torch.empty(2, heads.budget, dtype=torch.int32)
    arguments = query, blocks[:, 0], blocks, sinks, chosen, seen, seen, 0.1, heads.values
    output, log_sum_exp = triton_attention.forward(*arguments)
    triton_attention.backward(*arguments, output, log_sum_exp, output)


def compiled_kernels(kind, model, layout, dtype, target):
    """Triton specialises each for its real arguments, as at a launch."""
    kernels, run = [], JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: TARGETS[target]
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *args, **options):
        kernels.append(run(kernel, *args, **options | {"warmup": True}))

    seen = seen_of([0, 0], [1, 2], *([[0, 1], [2, 2]] if layout == "tree" else []))
    hip = "6" if target == "gfx942" else None
    with patch.object(JITFunction, "run", compile_only), patch.object(torch.version, "hip", hip):
        {"indexer": call_indexer, "attention": call_attention}[kind](model, seen, getattr(torch, dtype))
    return kernels


def faults(kernel, target):
    if target == "gfx942":
        spilled = int(re.search(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    else:
        spilled = spilled_bytes(kernel.asm["cubin"])
    if spilled:
        yield f"{spilled} bytes of registers spill"
    if kernel.metadata.shared > SHARED_BYTES[target]:
        yield f"it needs {kernel.metadata.shared} bytes of shared memory"
    if kernel.name == "forward_kernel" and re.search(r"ld\.global\S*\.b16", kernel.asm.get("ptx", "")):
        yield "it loads single channels"
    if "tt.dot" in kernel.asm["ttir"] and not re.search(
        r"mma\.|mma_async|v_mfma", kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    ):
        yield "it uses no tensor core"


def main(cases):
    for case in cases:
        *_, target = parts = case.split(":")
        for kernel in compiled_kernels(*parts):
            print(f"{case} {kernel.name}:", ", ".join(faults(kernel, target)) or "fits", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
