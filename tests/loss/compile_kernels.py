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


def main(dtype):
    kernels = (triton_rows.statistics_kernel, triton_rows.gradient_kernel)
    for name, kernel, capped, entropy in itertools.product(TARGETS, kernels, (False, True), (False, True)):
        assembly = compile_kernel(kernel, TARGETS[name], dtype, capped, entropy, per_row=capped == entropy).asm
        assert assembly["hsaco" if name == "gfx942" else "cubin"]
        assert name == "gfx942" or not spilled_bytes(assembly["cubin"]), f"registers spill on {name}"
        assert re.search(r"arith\.muli .* : i64", assembly["ttir"]), "a row's offset needs 64 bits"
        print("compiled", name, kernel.__name__, dtype, capped, entropy)


if __name__ == "__main__":
    main(*sys.argv[1:])
