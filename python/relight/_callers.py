"""How an isolated call waits: a thread by blocking, and a task without holding up its loop.

The logic of a call is written once, as coroutines. For a thread they never pause.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from . import _own_work, _turns
from ._turns import Turn

_Result = TypeVar("_Result")


def complete(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs a coroutine that never pauses."""
    __tracebackhide__ = True
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a thread's call has paused")


class Caller:
    """A thread."""

    is_task = False

    async def take_turn(self, patience: float | None) -> Turn:
        return _turns.take(patience)

    async def block_on(self, wait: Callable[[], _Result]) -> _Result:
        """Runs something that may wait for the GPU."""
        return wait()

    def leave_behind(self, chore: Callable[[], None]) -> None:
        """Runs what a call that was interrupted or cancelled has left to do."""
        chore()


class TaskCaller(Caller):
    """An asyncio task, whose guard is opened and closed by other threads."""

    is_task = True

    def __init__(self) -> None:
        self._asyncio = sys.modules["asyncio"]
        self._wait: concurrent.futures.Future[Any] | None = None

    async def take_turn(self, patience: float | None) -> Turn:
        loop, woken = self._asyncio.get_running_loop(), self._asyncio.Event()

        def wake() -> None:
            # The loop may have been closed while its task was waiting.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(woken.set)

        turn = Turn(wake, patience)
        try:
            while not turn.has_come:
                timer = loop.call_later(_turns.POLL, woken.set)
                await woken.wait()
                timer.cancel()
                woken.clear()
                _turns.admit()
        except BaseException:
            turn.end()
            raise
        return turn

    async def block_on(self, wait: Callable[[], _Result]) -> _Result:
        self._wait = _waiters().submit(contextvars.Context().run, wait)
        try:
            return await self._asyncio.wrap_future(self._wait)  # type: ignore[no-any-return]
        finally:
            _own_work.note_end_of_attempt()

    def leave_behind(self, chore: Callable[[], None]) -> None:
        def after_the_wait(wait: concurrent.futures.Future[Any] | None = self._wait) -> None:
            if wait and not wait.cancelled():
                wait.exception()
            chore()

        # No thread starts once the interpreter is exiting, and then nothing needs doing.
        with contextlib.suppress(RuntimeError):
            _waiters().submit(contextvars.Context().run, after_the_wait)


@functools.cache
def _waiters() -> concurrent.futures.ThreadPoolExecutor:
    """The loop's own executor will not do, since the calls themselves may have filled it."""
    return concurrent.futures.ThreadPoolExecutor(64, "relight-wait")
