"""One isolated call: where each of its attempts runs, and when its outcome stands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _attempts, _block, _interrupt, _own_work, _stale
from ._attempts import Attempt, Guilt, Settings
from ._block import Block
from ._callers import Caller
from ._errors import KernelFault, KernelTimeout, RecoveryError
from ._health import Unavailable, breaker
from ._inputs import Inputs
from ._report import Report
from ._turns import Turn

RERUNS = 6
# From this rerun on a call always runs apart, so that a row of bad calls cannot starve it.
_ALWAYS_APART = 3

# The latest recovery whose cause has been found.
_explained: Report | None = None


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: Exception | None = None
    is_blamed: bool = False

    def result(self) -> Any:
        __tracebackhide__ = True
        if self.error is not None:
            raise self.error
        return self.value


@dataclass(frozen=True)
class Suspicion:
    """The call lost an attempt of `seconds` to `recovery`, and may have caused that."""

    recovery: Report
    seconds: float
    # Whether it holds even once a culprit has been found, since there may be several.
    is_firm: bool = False


async def admit(caller: Caller) -> None:
    """Raises if the breaker is open, or if the caller's own earlier work has been lost."""
    __tracebackhide__ = True
    if not _attempts.is_within_one():
        breaker.admit()
    await check_earlier_work(caller)


async def check_earlier_work(caller: Caller) -> None:
    """An attempt forgets its thread's losses, so the caller must hear of them before it."""
    __tracebackhide__ = True
    if _attempts.is_within_one():
        return
    try:
        if _own_work.is_unfinished():
            await caller.block_on(_await_earlier_work)
        if _own_work.is_lost():
            _await_earlier_work()
    except (KernelFault, KernelTimeout):
        _own_work.forget_losses()
        raise
    except RecoveryError:
        breaker.trip("a recovery did not work")
        raise


@_interrupt.uninterrupted
def _await_earlier_work() -> None:
    block = Block()
    block.begin()
    block.close()
    _interrupt.raise_if_put_off()


def count(outcome: Outcome) -> Outcome:
    """Tells the breaker how a call has ended, unless it is part of another."""
    if not _attempts.is_within_one():
        if outcome.is_blamed or isinstance(outcome.error, Unavailable):
            breaker.note_fault(outcome.is_blamed)
        elif outcome.error is None:
            breaker.note_success()
    return outcome


class Call:
    """A part of a batch inherits its `suspicion`. One that `can_be_split` keeps it when blamed."""

    def __init__(
        self,
        caller: Caller,
        settings: Settings,
        inputs: Inputs,
        suspicion: Suspicion | None = None,
        can_be_split: bool = False,
    ) -> None:
        self._caller, self._settings, self._can_be_split = caller, settings, can_be_split
        self._inputs, self.suspicion = inputs, suspicion
        self._reruns = self._reruns_apart = 0
        self._was_doubtful = False

    async def run(self, work: Callable[[Attempt], Any]) -> Outcome:
        __tracebackhide__ = True
        while not (outcome := await self.attempt(work)):
            pass
        return outcome

    async def attempt(self, work: Callable[[Attempt], Any]) -> Outcome | None:
        """Runs `work` once. None means that its outcome does not stand."""
        __tracebackhide__ = True
        turn = None if _attempts.is_within_one() else await self._take_turn()
        attempt = Attempt(self._caller, self._settings, turn, self._inputs)
        await attempt.run(work)
        try:
            return self._rule_on(attempt)
        finally:
            # Those who are waiting learn from the ruling whether they are still suspects.
            if turn:
                turn.end()

    async def is_cleared(self) -> bool:
        """Waits for the suspects ahead, and says whether one of them has proved guilty."""
        if self.suspicion:
            (await self._caller.take_turn(self._patience())).end()
        self._drop_explained_suspicion()
        return self.suspicion is None

    def _patience(self) -> float:
        # A fault of the call's own should come again within about the time that it took.
        seconds = self.suspicion.seconds if self.suspicion else 0
        return (1 << self._reruns_apart) + 2 * seconds + (self._settings.timeout or 0)

    async def _take_turn(self) -> Turn:
        if self._needs_turn_apart():
            turn = await self._caller.take_turn(self._patience())
            if self._needs_turn_apart():
                self._reruns_apart += 1
                return turn
            turn.end()
        return await self._caller.take_turn(None)

    def _needs_turn_apart(self) -> bool:
        self._drop_explained_suspicion()
        return self.suspicion is not None or self._reruns >= _ALWAYS_APART

    def _drop_explained_suspicion(self) -> None:
        if self.suspicion and self.suspicion.recovery is _explained and not self.suspicion.is_firm:
            self.suspicion = None

    def _rule_on(self, attempt: Attempt) -> Outcome | None:
        global _explained
        recovery, error = attempt.recovery, attempt.error
        is_fault = isinstance(error, KernelFault | KernelTimeout)
        if self._inputs.are_spoilt:
            return Outcome(error=self._inputs.error())
        if not recovery and _stale.is_worth_repeating(error, attempt.notices_before):
            attempt.discard()
            return None
        if not recovery:
            return Outcome(attempt.value, error)
        guilt = attempt.guilt()
        # A stranger is unlikely to fault in two of the call's turns, and a helper is sure to.
        if guilt is Guilt.PROVEN or (guilt is Guilt.DOUBTFUL and self._was_doubtful):
            if self._can_be_split:
                self.suspicion = Suspicion(recovery, attempt.seconds)
            else:
                _explained = self.suspicion.recovery if self.suspicion else recovery
            return Outcome(attempt.value, error, is_blamed=is_fault)
        if _attempts.is_within_one():
            # The outer attempt has met the recovery too, and is run again if need be.
            return Outcome(attempt.value, error, is_blamed=is_fault)
        if recovery.changed or any(block.has_expired() for block in _block.around()):
            # A rerun would read spoilt tensors, or outlast the guard around the call.
            return Outcome(error=error if is_fault else KernelFault(str(recovery), recovery))
        attempt.discard()
        self._was_doubtful |= guilt is Guilt.DOUBTFUL
        if self._reruns == RERUNS:
            return Outcome(error=lost_too_often(error))
        self._reruns += 1
        if attempt.has_run:
            breaker.note_rerun()
            self.suspicion = Suspicion(recovery, attempt.seconds)
        return None


def lost_too_often(cause: Exception | None) -> Unavailable:
    error = Unavailable(
        f"the call lost its work {RERUNS + 1} times to faults that may not be its own; look for GPU "
        "work that runs outside isolated calls, and send the call again"
    )
    error.__cause__ = cause
    return error
