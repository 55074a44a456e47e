"""Whether an isolated call has been given results that another thread lost.

The drop-in knows which memory the lost work outside isolated calls would have written. It is asked
about the call's arguments before each attempt, and notices by itself what else the call uses.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from . import _arrays, _block, _leaves
from ._dropin import library
from ._errors import KernelFault


class Inputs:
    """Those of one call, over all of its attempts."""

    def __init__(self, arguments: object = ()) -> None:
        self._arguments = arguments
        self.are_spoilt = False

    def check_arguments(self) -> None:
        if library().relight_guard_has_spoilt():
            arrays, _ = _leaves.find("", self._arguments)
            # Each is asked about, since the answer counts as told.
            spoilt = [array for array in arrays.values() if _is_spoilt(array)]
            self.are_spoilt |= bool(spoilt)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Marks what this thread queues meanwhile as the call's own work."""
        was_isolated = library().relight_guard_isolate(True)
        try:
            yield
        finally:
            library().relight_guard_isolate(was_isolated)
            self.are_spoilt |= library().relight_guard_has_used_spoilt()

    def error(self) -> KernelFault:
        message = (
            "a fault lost GPU work that another thread had queued outside isolated calls, and this "
            "call depends on its result; compute that again, inside the call or in a guard"
        )
        return KernelFault(message, _block.latest_recovery or _block.recover(), earlier=True)


def _is_spoilt(array: Any) -> bool:
    """A kernel names the start of a whole array, so a view is judged by what it is a view of."""
    try:
        if _arrays.has(array, "untyped_storage"):
            storage = array.untyped_storage()
            span = _arrays.Span(storage.data_ptr(), storage.nbytes())
        else:
            base = getattr(array, "base", None)
            span = _arrays.locate("", base if _arrays.is_array(base) else array)
    except (ValueError, RuntimeError):
        # An array that does not say where it is may be anywhere.
        span = _arrays.Span(0, 2**64 - 1)
    return bool(library().relight_guard_is_spoilt(span.address, span.length))
