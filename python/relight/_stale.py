"""Errors that a library may only be repeating from before a recovery.

A library with its own copy of the CUDA runtime keeps each thread's last error until it reads that
itself. So it can fail once for a fault that is over, and work that may be repeated is run again.
"""

import re

from . import _block
from ._dropin import library
from ._errors import Error
from ._report import Report

# One fault can leave an error in each of several libraries, and on several threads.
_MOST_PER_RECOVERY = 8
# How PyTorch words the failures of CUDA and its libraries. The last two are cuDNN's.
_FAILURE = re.compile(r"(?i:cu(da|dnn|blas|fft|solver|sparse) error)|mha_graph|engine to execute")

_seen_since: tuple[Report | None, int] = None, 0


def notices() -> int:
    """How often the drop-in has told a thread of lost work."""
    return int(library().relight_guard_notices())


def is_worth_repeating(error: BaseException | None, notices_before: int) -> bool:
    """Each true answer counts towards a limit, so an error that lasts comes through."""
    global _seen_since
    recovery = _block.latest_recovery
    if not recovery or not isinstance(error, RuntimeError) or isinstance(error, Error):
        return False
    # A notice of lost work looks the same and comes only once, so a rerun would use the lost result.
    if not _FAILURE.search(str(error)) or notices() != notices_before:
        return False
    count = _seen_since[1] + 1 if _seen_since[0] is recovery else 1
    _seen_since = recovery, count
    return count <= _MOST_PER_RECOVERY
