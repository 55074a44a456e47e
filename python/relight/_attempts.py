"""One run of an isolated call within a guard, and whether a fault that it met was its own."""

import contextlib
import enum
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from . import _block, _interrupt, _own_work, _stale
from ._block import Block
from ._callers import Caller
from ._errors import KernelFault, KernelTimeout, RecoveryError
from ._health import breaker
from ._inputs import Inputs
from ._report import Report
from ._turns import Turn

_KILLED = 702

_current: ContextVar["Attempt | None"] = ContextVar("relight_attempt", default=None)


@dataclass(frozen=True)
class Settings:
    """Those of the guards of a call's attempts."""

    timeout: float | None
    is_precise: bool = False
    # Whether an attempt apart is precise in any case, so that a guilty call's error names its line.
    is_precise_apart: bool = True


class Guilt(enum.Enum):
    """What is known of who caused a recovery."""

    UNPROVEN = enum.auto()
    # The attempt had the GPU to itself, but the culprit came from another thread or task. That may
    # be a helper of its own, or a stranger.
    DOUBTFUL = enum.auto()
    PROVEN = enum.auto()


def is_within_one() -> bool:
    """Whether the running code is part of an attempt, or of a task or a thread that it started."""
    attempt = _current.get()
    return attempt is not None and attempt.is_running


class Attempt:
    """It has no `turn` if it is part of another attempt."""

    def __init__(
        self, caller: Caller, settings: Settings, turn: Turn | None, inputs: Inputs
    ) -> None:
        self._caller, self._settings, self._turn, self._inputs = caller, settings, turn, inputs
        self._block: Block | None = None
        self._is_open = self.is_running = self.has_run = False
        # Whether the work returned as usual after a recovery, as if it had caught the fault.
        self._has_outlived_fault = False
        self.seconds = 0.0
        self.notices_before = _stale.notices()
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
            self._has_outlived_fault = self.error is None and _block.latest_recovery is not before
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
            self._inputs.check_arguments()
        if self._inputs.are_spoilt:
            return
        if self._caller.is_task and self._block:
            self._block.move_here()
        self.is_running = self.has_run = True
        outer, start = _current.get(), time.monotonic()
        _current.set(self)
        try:
            with self._inputs.in_use():
                self.value = work(self)
            if self._caller.is_task:
                self.value = await _own_work.set_aside(self.value, self._inputs)
        except Exception as error:  # noqa: BLE001 - the call raises it, unless it is run again.
            self.value, self.error = None, error
        finally:
            _current.set(outer)
            self.is_running, self.seconds = False, time.monotonic() - start

    @_interrupt.uninterrupted
    def _begin(self) -> None:
        settings, is_apart = self._settings, bool(self._turn and self._turn.is_apart)
        is_precise = settings.is_precise or (is_apart and settings.is_precise_apart)
        self._block = Block(settings.timeout, is_precise)
        self._block.begin()
        self._is_open = True

    @_interrupt.uninterrupted
    def _end(self, interruption: KeyboardInterrupt | None = None) -> None:
        __tracebackhide__ = True
        if self._block and self._is_open:
            self._is_open = False
            self._block.end(interruption or self.error)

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

    def guilt(self) -> Guilt:
        """Whether this attempt caused its `recovery`."""
        recovery, block, turn = self.recovery, self._block, self._turn
        if not (recovery and block and turn and self.has_run) or _block.is_for_interrupt(recovery):
            return Guilt.UNPROVEN
        is_own = block.has_launched(recovery)
        if turn.is_apart and not turn.has_company:
            return Guilt.DOUBTFUL if is_own is False else Guilt.PROVEN
        if recovery.code == _KILLED:
            # A timeout counts every thread's waits, and a kill may be for another call's timeout.
            is_certain = turn.is_apart and block.has_expired()
        else:
            is_certain = recovery.culprit is not None and not self._has_outlived_fault
        return Guilt.PROVEN if is_own and is_certain else Guilt.UNPROVEN

    def discard(self) -> None:
        """Frees the tensors that the attempt's frames hold, since a rerun needs the room."""
        for error in self.error, self.error and self.error.__cause__:
            if error:
                error.__traceback__ = None
        self.value = None
