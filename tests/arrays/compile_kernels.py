"""Compile the Triton kernels for an H100, which needs no GPU, and print their global loads."""

import re

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tensorlog_nb.arrays import difference_kernel, reduction_kernel


def print_loads(kernel, types, constants, aligned_indices):
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    attributes = {(index,): [["tt.divisibility", 16]] for index in aligned_indices}
    source = ASTSource(kernel, signature, constants, attributes)
    compiled_kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True})
    print(*sorted(set(re.findall(r"ld\.global\S*", compiled_kernel.asm["ptx"]))))


if __name__ == "__main__":
    for is_fast in True, False:
        types = ["*bf16", "*fp64", "i32", "i32", "i32"]
        constants = {"is_fast": is_fast, "counts_signs": not is_fast}
        print_loads(reduction_kernel._reduce_tensor, types, constants, [0, 1, 4])
    constants = {"element_type": tl.float32}
    print_loads(
        reduction_kernel._reduce_batch, ["*i64", "*i64", "*fp64", "i32"], constants, [0, 1, 2]
    )
    types = ["*fp32", "*fp32", "*fp64", "*fp64", "i32"]
    constants = {"BLOCK": difference_kernel.BLOCK_ELEMENTS, "BLOCK_COUNT": 2}
    print_loads(difference_kernel._reduce_errors, types, constants, [0, 1, 4])
