"""Keeps a data loader's workers from freeing their parent's pinned memory."""

import functools
import gc
import os


@functools.cache
def spare_children() -> None:
    """From now on, a forked process does not collect the garbage that it inherits.

    A cycle, such as that of an exception and its frames, can hold a batch or a snapshot until the
    next collection. Freeing pinned memory calls CUDA, which aborts a forked worker.
    """
    os.register_at_fork(after_in_child=gc.freeze)
