"""Python runs this as each worker starts, and each process that a worker's cases start."""

import unittest

import numpy
from cuda.bindings import driver


def refuse_managed_memory(*arguments):
    raise unittest.SkipTest("it allocates managed memory")


driver.cuMemAllocManaged = refuse_managed_memory

# numba-cuda's compiler names this function as it is imported, and NumPy 2.5 has removed it.
numpy.row_stack = lambda arrays: numpy.vstack(arrays)
