"""Pinned memory, and keeping a data loader's workers from freeing that of their parent."""

import functools
import gc
import os

import torch


def empty(shape: tuple[int, ...], dtype: torch.dtype, source: torch.device) -> torch.Tensor:
    """Host memory that `source` can copy to without a wait."""
    spare_children()
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=source.type == "cuda")


@functools.cache
def spare_children() -> None:
    """From now on, a forked process does not collect the garbage that it inherits.

    A cycle, such as that of an exception and its frames, can hold a batch or a snapshot until the
    next collection. Freeing pinned memory calls CUDA, which aborts a forked worker.
    """
    os.register_at_fork(after_in_child=gc.freeze)
