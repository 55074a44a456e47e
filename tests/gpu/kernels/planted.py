"""Compiles a Triton kernel with a planted bug. Usage: planted.py CAPABILITY FOLDER"""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gather(out, table, index, count):
    """out[i] = table[index[i]]. The index is trusted."""
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    at = tl.load(index + i, mask=i < count)
    tl.store(out + i, tl.load(table + at, mask=i < count), mask=i < count)


signature = {"out": "*u32", "table": "*u32", "index": "*i64", "count": "i32"}
target = GPUTarget("cuda", int(sys.argv[1]), 32)
kernel = triton.compile(ASTSource(gather, signature), target=target, options={"num_warps": 4})
Path(sys.argv[2], "ptx").write_text(kernel.asm["ptx"])
Path(sys.argv[2], "cubin").write_bytes(kernel.asm["cubin"])
