"""transformers' continuous batching, in which a fault fails only the request that caused it.

manager = isolate(model.init_continuous_batching(), timeout=1)
manager.start()
"""

import functools
import time
from typing import Any, TypeVar

from . import _block, _calls, _engine, _own_work, _stale, _turns
from ._attempts import Attempt, Settings
from ._block import Block
from ._callers import Caller, complete
from ._calls import Call, Suspicion
from ._engine import Engine
from ._errors import Error, KernelFault, KernelTimeout, RecoveryError
from ._guard import checked_timeout
from ._health import Unavailable, breaker
from ._inputs import Inputs
from ._report import Report

__all__ = ["isolate"]

_Manager = TypeVar("_Manager")

# A suspect is cleared by this many new tokens. The first comes from recomputing its cache, which
# may use other kernels than decoding does, and a fault can come up to two steps after a token.
_PROOF = 3


def isolate(manager: _Manager, timeout: float | None = None) -> _Manager:
    """Keeps a `ContinuousBatchingManager` running through faults and hangs, and returns it.

    The guilty request ends with the fault's text as its `error`. The others go on from their last
    tokens, with their cache recomputed. `timeout` is how many seconds one step may wait for the GPU.
    During a storm of faults, `add_request` raises `relight.Unavailable`.

    Raises:
        Error: the model is tensor-parallel, or this version of transformers is not supported.
    """
    _engine.check(manager)
    _Isolation(manager, checked_timeout(timeout))
    return manager


class _Isolation:
    """Takes the place of the body of the manager's loop, and runs on the manager's thread."""

    def __init__(self, manager: Any, timeout: float | None) -> None:
        self._manager = manager
        # Precise mode would copy each graph that a suspect launches, while every request waits.
        self._settings = Settings(timeout, is_precise_apart=False)
        self._engine: Engine
        self._is_attached = False
        # The latest recovery that the engine's state on the GPU was made after.
        self._latest_recovery = _block.latest_recovery
        # False from a lost step until the engine has started afresh.
        self._is_sound = True
        # The class's own methods are wrapped, so that isolating a manager again replaces this.
        self._plain_step = functools.partial(type(manager)._generation_loop_body, manager)
        add_request, router = type(manager).add_request, manager.output_router

        @functools.wraps(add_request)
        def add_unless_unavailable(*arguments: Any, **keywords: Any) -> Any:
            breaker.admit()
            return add_request(manager, *arguments, **keywords)

        def deliver_and_count(outputs: list[Any]) -> None:
            for output in outputs:
                if output.is_finished():
                    breaker.note_success()
            type(router).deliver_batch(router, outputs)

        manager._generation_loop_body = self._step
        manager.add_request, router.deliver_batch = add_unless_unavailable, deliver_and_count

    def _step(self, processor: Any, bootstrapping: bool) -> bool:
        """Returns whether the loop should go on."""
        if not self._is_attached or self._engine.processor is not processor:
            self._engine = Engine(self._manager, processor, self._check_results)
            self._is_attached, self._is_sound = True, _block.latest_recovery is None
        start, notices = time.monotonic(), _stale.notices()
        try:
            try:
                return self._step_beside_others(processor, bootstrapping)
            except (KernelFault, KernelTimeout) as fault:
                if fault.report.changed:
                    raise
                self._is_sound = False
                suspicion = Suspicion(fault.report, time.monotonic() - start)
            except RuntimeError as error:
                if not _stale.is_worth_repeating(error, notices):
                    raise
                self._is_sound = False
                return True
            self._find_the_guilty(suspicion)
        except RecoveryError:
            breaker.trip("a recovery did not work")
            raise
        return True

    def _step_beside_others(self, processor: Any, bootstrapping: bool) -> bool:
        """This waits for the GPU no more than the engine does, which may be a batch ahead."""
        turn, block = _turns.take(), Block(self._settings.timeout)
        try:
            block.open()
            block.restart_limit()
            self._catch_up()
            return bool(self._plain_step(processor, bootstrapping))
        except Exception as error:
            block.end(error)
            raise
        finally:
            block.close()
            turn.end()

    def _catch_up(self) -> None:
        """After any thread's fault the cache is in doubt, since a wild store may have hit it."""
        latest = _block.latest_recovery
        if self._is_sound and latest is self._latest_recovery:
            return
        if latest and latest is not self._latest_recovery and latest.changed:
            raise KernelFault(str(latest), latest)
        _own_work.forget_losses()
        self._start_afresh(latest)

    def _start_afresh(self, latest: Report | None) -> None:
        self._engine.requeue()
        self._engine.reset_tensors()
        self._latest_recovery, self._is_sound = latest, True

    def _check_results(self) -> None:
        if _block.settled_recovery() is not self._latest_recovery:
            raise Error("another thread has recovered during this step, whose tokens are in doubt")

    def _find_the_guilty(self, suspicion: Suspicion) -> None:
        """Runs the requests alone, each for a few tokens, until one of them faults."""
        suspects = self._engine.running()
        if complete(Call(Caller(), self._settings, Inputs(), suspicion).is_cleared()):
            return
        for request in suspects:
            breaker.note_rerun()
            inputs = Inputs()
            call = Call(Caller(), self._settings, inputs, suspicion)
            outcome = complete(call.run(functools.partial(self._try_alone, request)))
            is_its_own = outcome.is_blamed or inputs.are_spoilt
            if outcome.error and (is_its_own or isinstance(outcome.error, Unavailable)):
                _calls.count(outcome)
                self._engine.requeue()
                self._engine.fail(request, outcome.error)
                return
            outcome.result()
        breaker.note_fault(is_blamed=False)

    def _try_alone(self, request: str, attempt: Attempt) -> None:
        self._catch_up()
        before = sent = self._engine.tokens_sent(request)
        if before is None:
            return
        if not self._engine.has_room_for(request, _PROOF):
            self._start_afresh(self._latest_recovery)
        # An attempt that fails midway leaves the engine with half a step.
        self._is_sound = False
        while sent is not None and sent < before + _PROOF and self._engine.step_alone(request):
            attempt.restart_clock()
            sent = self._engine.tokens_sent(request)
        self._is_sound = True
