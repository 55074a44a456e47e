"""The work that a thread queued outside its isolated calls, such as that of their arguments.

A rerun cannot make up for the loss of that work, so the call must raise instead. The drop-in knows
work by its thread. Tasks share one, so what their isolated steps have queued is set aside here.
"""

import threading
import types
from collections.abc import Awaitable, Generator
from typing import Any, TypeVar

from . import _block, _recovery
from ._dropin import library
from ._inputs import Inputs
from ._report import Report

_Result = TypeVar("_Result")

_NONE, _LOST = 0, 2**64 - 1


class _Known(threading.local):
    # The drop-in's answer as the latest isolated step of a task ended.
    after_step = _NONE
    # The latest recovery that the thread has cleared up after.
    recovery: Report | None = None


_known = _Known()


def is_unfinished() -> bool:
    """Whether this thread has outside work that nobody has seen finish."""
    return library().relight_guard_own_work() not in (_NONE, _LOST, _known.after_step)


def is_lost() -> bool:
    """Whether a recovery has lost outside work of this thread's, which has yet to be told."""
    return library().relight_guard_own_work() == _LOST and _known.after_step == _NONE


def note_end_of_attempt() -> None:
    if _known.after_step != _NONE and library().relight_guard_own_work() == _NONE:
        _known.after_step = _NONE


def forget_losses() -> None:
    """Keeps an attempt from getting the error of a fault that is over."""
    latest = _block.latest_recovery
    if _known.recovery is not latest:
        _known.recovery = latest
        _recovery.clear_last_error()
    library().relight_guard_forget_losses()
    note_end_of_attempt()


@types.coroutine
def set_aside(awaitable: Awaitable[_Result], inputs: Inputs) -> Generator[Any, Any, _Result]:
    """Awaits it, and notes after each of its steps that the thread's latest work is isolated."""
    steps = awaitable.__await__()
    resume: Any = steps.send
    value: Any = None
    while True:
        try:
            with inputs.in_use():
                awaited = resume(value)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            _known.after_step = library().relight_guard_own_work()
        try:
            resume, value = steps.send, (yield awaited)
        except BaseException as error:  # noqa: BLE001 - it is thrown into the awaitable.
            resume, value = steps.throw, error
