"""Whether an asyncio task has had its thread to itself.

A guard's fault is its own affair if all the lost work was queued within it. That always holds in
plain code. In a task it holds only if no other task or callback ran while the guard was open.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextvars import Context
from types import FrameType
from typing import Any

# These callbacks of asyncio's only pass a result from another thread on to a future.
_PLUMBING = (
    "BaseSelectorEventLoop._read_from_self",
    "_chain_future.<locals>._set_state",
)

_watches: set["Watch"] = set()
_changing = threading.Lock()


class _Observer:
    """Shows each callback to the watches before the loop runs it.

    asyncio has no hook for that. But its loop runs each callback, and each step of a task, through
    `Handle._run`, so that method is wrapped for as long as there is a watch.
    """

    def __init__(self) -> None:
        self._plain = plain = asyncio.Handle._run

        def run(handle: Any) -> None:
            __tracebackhide__ = True
            for watch in _watches.copy():
                watch.note(handle)
            plain(handle)

        self._wrapper = run
        asyncio.Handle._run = run  # type: ignore[method-assign, assignment]

    def is_in_place(self) -> bool:
        return asyncio.Handle._run is self._wrapper

    def remove(self) -> None:
        # Another tool may have wrapped the method since, and its wrapper must stay.
        if self.is_in_place():
            asyncio.Handle._run = self._plain  # type: ignore[method-assign]


class Watch:
    """Begins in the running task. `is_inside` tells the contexts whose code counts as its own."""

    def __init__(self, is_inside: Callable[[Context], bool]) -> None:
        self._is_inside = is_inside
        self._thread = threading.current_thread()
        self._run_of_loop = _run_of_loop() if _is_run_by_a_handle() else None
        self._has_paused = self._has_company = False
        # This runs before the task goes on from any `await` at which it pauses.
        self._marker = asyncio.get_running_loop().call_soon(setattr, self, "_has_paused", True)
        with _changing:
            self._observer: _Observer = next(iter(_watches))._observer if _watches else _Observer()
            _watches.add(self)

    def note(self, handle: Any) -> None:
        if threading.current_thread() is self._thread and not self._is_inside(handle._context):
            self._has_company |= getattr(handle._callback, "__qualname__", "") not in _PLUMBING

    def has_been_alone(self) -> bool:
        """False if that cannot be known."""
        if self._has_company:
            return False
        if not self._has_paused:
            return True
        # Between two runs of the loop, the code that runs it goes on with no callback.
        is_same_run = self._run_of_loop is not None and self._run_of_loop is _run_of_loop()
        return is_same_run and self._observer.is_in_place()

    def end(self) -> None:
        self._marker.cancel()
        with _changing:
            _watches.discard(self)
            if not _watches:
                self._observer.remove()


def _run_of_loop() -> FrameType | None:
    """The call of `run_forever` within which the caller runs."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "run_forever":
        frame = frame.f_back
    return frame


def _is_run_by_a_handle() -> bool:
    """False under another kind of loop, such as uvloop's, and in a task that was started eagerly.

    When the latter pauses, the code that started it goes on with no callback between them.
    """
    task: Any = asyncio.current_task()
    caller = getattr(getattr(task.get_coro(), "cr_frame", None), "f_back", None)
    return caller is not None and caller.f_globals.get("__name__") == "asyncio.events"
