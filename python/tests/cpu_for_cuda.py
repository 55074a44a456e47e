"""Runs a PyTorch program on the simulator: python cpu_for_cuda.py PROGRAM [ARGUMENT...]

The simulator cannot run PyTorch's kernels. So the program's tensors stay on the CPU, and an index
that is out of range faults the simulated GPU. The guards and the recovery are relight's own, but
`read_only`, which needs tensors on a GPU, does nothing.
"""

import os
import runpy
import sys

import gpu

import relight

relight.enable()

import torch
from torch.nn import functional


def on_the_cpu(factory):
    return lambda *arguments, device=None, **keywords: factory(*arguments, **keywords)


def faulting(operation):
    def run(*arguments, **keywords):
        try:
            return operation(*arguments, **keywords)
        except IndexError:
            gpu.fault()
            gpu.synchronize()
            raise

    return run


if __name__ == "__main__":
    gpu.bind()
    torch.Tensor.cuda = torch.nn.Module.cuda = relight.torch.read_only = lambda it: it
    torch.tensor, torch.ones = on_the_cpu(torch.tensor), on_the_cpu(torch.ones)
    functional.embedding = faulting(functional.embedding)
    functional.cross_entropy = faulting(functional.cross_entropy)
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
