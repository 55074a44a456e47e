"""Keeps a data loader's workers alive after a fault."""

import functools
import gc
import os


@functools.cache
def spare_children() -> None:
    """From now on, a forked process does not collect the garbage that it inherits.

    An exception and its frames form a cycle, which can hold a batch in pinned memory until the
    next collection. Freeing that calls CUDA, which aborts a forked worker.
    """
    os.register_at_fork(after_in_child=gc.freeze)
