"""One run of an isolated call within a guard, and whether a fault that it met was its own."""

import contextlib
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from . import _block, _interrupt, _own_work
from ._block import Block
from ._callers import Caller
from ._errors import KernelFault, KernelTimeout, RecoveryError
from ._health import breaker
from ._report import Report
from ._turns import Turn

_current: ContextVar["Attempt | None"] = ContextVar("relight_attempt", default=None)


def is_within_one() -> bool:
    """Whether the running code is part of an attempt, or of a task or a thread that it started."""
    attempt = _current.get()
    return attempt is not None and attempt.is_running


class Attempt:
    """It has no `turn` if it is part of another attempt."""

    def __init__(self, caller: Caller, timeout: float | None, turn: Turn | None) -> None:
        self._caller, self._timeout, self._turn = caller, timeout, turn
        self._thread = threading.current_thread()
        self._block: Block | None = None
        self.is_running = self.has_run = self._has_expired = False
        self.seconds = 0.0
        self.value: Any = None
        self.error: Exception | None = None
        # A recovery that came during the attempt, even if a guard within it caught the fault.
        self.recovery: Report | None = None

    async def run(self, work: Callable[["Attempt"], Any]) -> None:
        """Notes the outcome of `work`, which a task awaits.

        If the attempt is interrupted or cancelled, this sees to it that the turn ends.
        """
        __tracebackhide__ = True
        try:
            await self._caller.block_on(self._begin)
            before = _block.latest_recovery
            await self._do(work)
            await self._caller.block_on(self._end)
            if _block.latest_recovery is not before:
                self.recovery = _block.latest_recovery
        except (KernelFault, KernelTimeout) as fault:
            self.error, self.recovery = fault, fault.report
        except BaseException as error:
            if isinstance(error, RecoveryError):
                breaker.trip("a recovery did not work")
            is_interrupted = isinstance(error, KeyboardInterrupt)
            self._caller.leave_behind(lambda: self._abandon(is_interrupted))
            raise

    async def _do(self, work: Callable[["Attempt"], Any]) -> None:
        __tracebackhide__ = True
        if self._turn:
            _own_work.forget_losses()
        if self._caller.is_task and self._block:
            self._block.move_here()
        self.is_running = self.has_run = True
        outer, start = _current.get(), time.monotonic()
        _current.set(self)
        try:
            self.value = work(self)
            if self._caller.is_task:
                self.value = await _own_work.set_aside(self.value)
        except Exception as error:  # noqa: BLE001 - the call raises it, unless it is run again.
            self.value, self.error = None, error
        finally:
            _current.set(outer)
            self.is_running, self.seconds = False, time.monotonic() - start

    @_interrupt.uninterrupted
    def _begin(self) -> None:
        block = Block(self._timeout)
        block.begin()
        self._block = block

    @_interrupt.uninterrupted
    def _end(self, interruption: KeyboardInterrupt | None = None) -> None:
        __tracebackhide__ = True
        block, self._block = self._block, None
        if block:
            try:
                block.end(interruption or self.error)
            finally:
                self._has_expired = block.has_expired()

    def _abandon(self, is_interrupted: bool) -> None:
        """Nobody wants the result, but its kernels may still fault, or need killing."""
        try:
            with contextlib.suppress(RecoveryError):
                self._end(KeyboardInterrupt() if is_interrupted else None)
        except (KernelFault, KernelTimeout):
            breaker.note_fault(is_blamed=False)
        finally:
            if self._turn:
                self._turn.end()

    def restart_clock(self) -> None:
        """Gives the attempt its whole timeout again."""
        if self._block:
            self._block.restart_limit()

    def is_guilty(self) -> bool:
        """Whether nothing but this attempt can have caused its `recovery`."""
        if not (self.recovery and self._turn and self.has_run):
            return False
        if _block.is_for_interrupt(self.recovery):
            return False
        return self._turn.is_apart and not self._turn.has_company

    def discard(self) -> None:
        """Frees the tensors that the attempt's frames hold, since a rerun needs the room."""
        for error in self.error, self.error and self.error.__cause__:
            if error:
                error.__traceback__ = None
        self.value = None
