"""`guard` and `recover`."""

import functools
import inspect
from collections.abc import Callable
from numbers import Real
from types import TracebackType
from typing import Any, TypeVar, cast

from . import _block, _interrupt, _recovery
from ._block import Block
from ._report import Report

_Function = TypeVar("_Function", bound=Callable[..., Any])

# In seconds. A longer limit is as good as none, and may not fit in 64 bits of nanoseconds.
_CENTURY = 3e9


class guard:
    """A context manager or decorator that turns a GPU fault or a hang into an exception.

    It waits for the GPU as it begins and as it ends. If work was lost it recovers, and raises
    `KernelFault` or `KernelTimeout` with the block's own exception, if any, as the cause. Other
    exceptions pass through. If the recovery does not work it raises `RecoveryError`.

    `timeout` is how many seconds the block may spend waiting for the GPU, in all. Time on the CPU,
    such as compiling, does not count.

    `precise` finds the one launch that faults or hangs, with its Python stack and its arguments, and
    gives it as the exception's `culprit`. It costs a few microseconds for each launch of any thread.
    """

    def __init__(self, timeout: float | None = None, precise: bool = False) -> None:
        if callable(timeout):
            raise TypeError("relight.guard needs parentheses; write @relight.guard()")
        self._timeout = checked_timeout(timeout)
        self._precise = bool(precise)
        self._blocks: list[Block] = []

    @_interrupt.uninterrupted
    def __enter__(self) -> None:
        block = Block(self._timeout, self._precise)
        block.begin()
        self._blocks.append(block)

    @_interrupt.uninterrupted
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        __tracebackhide__ = True
        # One guard may be open several times, on several threads.
        block = ([it for it in _block.around() if it in self._blocks] or self._blocks)[-1]
        self._blocks.remove(block)
        block.end(error)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator runs after its call has ended; use `with` inside it")

        def guarded(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return function(*arguments, **keywords)

        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return await function(*arguments, **keywords)

        wrapper = awaited if inspect.iscoroutinefunction(function) else guarded
        return cast(_Function, functools.wraps(function)(wrapper))


def checked_timeout(timeout: object) -> float | None:
    """None stands for no limit."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real):
        raise TypeError(f"the timeout is {timeout!r}; give a number of seconds, or None")
    if not timeout > 0:  # type: ignore[operator]
        raise ValueError(f"the timeout is {timeout!r}; give more than 0 seconds, or None")
    return float(timeout) if timeout < _CENTURY else None


@_interrupt.uninterrupted
def recover(*, accept_loss: bool = False, force: bool = False) -> Report:
    """Waits for the GPU, and if it has a fault brings back the handles and the memory.

    `accept_loss` goes on though something is alive that cannot be brought back, and `force`
    restarts the driver even if nothing is wrong. Other threads' CUDA calls wait meanwhile.

    Raises:
        RecoveryError: it did not work. The memory is still held.
    """
    # The block has no part but to let Ctrl-C end the wait.
    block = Block()
    block.open()
    try:
        flags = (_recovery.ACCEPT_LOSS if accept_loss else 0) | (_recovery.FORCE if force else 0)
        return _block.recover(flags)
    finally:
        block.close()
        _interrupt.raise_if_put_off()
