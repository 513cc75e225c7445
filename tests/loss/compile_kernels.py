"""Compile the Triton kernels for several GPUs, without having them. A program, because the tests interpret them."""

import itertools
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from seqshard.loss.backends import triton as triton_rows
from seqshard.loss.backends import triton_divergence

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compile_kernel(kernel, target, dtype, capped, entropy, per_row):
    constants = {"VOCABULARY": 151_936, "CAPPED": capped, "ENTROPY": entropy, "BLOCK": triton_rows.BLOCK}
    if kernel is triton_rows.gradient_kernel and not entropy:
        constants |= {"entropies": None, "entropy_gradients": None}
    if not per_row:
        constants["temperatures"] = None
    types = {"logits": f"*{dtype}", "targets": "*i64", "factor": "fp32", "cap": "fp32"}
    return compile_with(kernel, target, constants, types)


def compile_divergence(target, dtype, kind, capped, with_gradient):
    constants = {"WIDTH": 151_936, "STRIDE": 152_064, "CAPPED": capped, "TEACHER_CAPPED": capped, "KIND": kind}
    constants |= {"BLOCK": triton_divergence.BLOCK} | ({} if with_gradient else {"weights": None})
    types = dict.fromkeys(("factor", "cap", "teacher_factor", "teacher_cap", "beta"), "fp32")
    types |= dict.fromkeys(("student", "teacher"), f"*{dtype}")
    return compile_with(triton_divergence.divergence_kernel, target, constants, types)


def compile_with(kernel, target, constants, types):
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    # As at a launch: knowing that pointers are aligned, the compiler loads vectors, and needs other registers.
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
    return triton.compile(ASTSource(kernel, signature, constants, aligned), target, {"num_warps": triton_rows.WARPS})


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    stack, local = re.findall(r"(?:STACK|LOCAL):(\d+)", usage)
    return int(stack) + int(local)


def check(name, compiled):
    assembly = compiled.asm
    assert assembly["hsaco" if name == "gfx942" else "cubin"]
    assert name == "gfx942" or not spilled_bytes(assembly["cubin"]), f"registers spill on {name}"
    assert re.search(r"arith\.muli .* : i64", assembly["ttir"]), "a row's offset needs 64 bits"
    print("compiled", name, compiled.name)


def main(dtype, variants="head"):
    """`variants` are the head's, all of distillation's, or "some" of those: one for each target."""
    kernels, flags = (triton_rows.statistics_kernel, triton_rows.gradient_kernel), [(False, True)] * 2
    if variants == "head":
        for name, kernel, capped, entropy in itertools.product(TARGETS, kernels, *flags):
            check(name, compile_kernel(kernel, TARGETS[name], dtype, capped, entropy, per_row=capped == entropy))
        return
    every = list(itertools.product(TARGETS, ("forward", "reverse", "mixture"), *flags))
    for name, *variant in every if variants == "all" else [every[place] for place in (1, 17, 35, 42)]:
        check(name, compile_divergence(TARGETS[name], dtype, *variant))


if __name__ == "__main__":
    main(*sys.argv[1:])
