"""`transaction`, which makes a training step all or nothing."""

import functools
import inspect
import logging
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import torch

from .. import _stale
from .._dropin import library
from .._errors import Error, RecoveryError
from .._guard import checked_timeout, guard
from . import _inventory, _lost_steps, _outcome, _parallel, _pinned, _ranks
from ._outcome import FAULTS, Account, Decision, Next
from ._snapshot import Snapshot

_Step = TypeVar("_Step", bound=Callable[..., Any])

# Another thread's fault can interrupt a restoration, which is then begun again.
_RESTORATIONS = 3

log = logging.getLogger("relight")
_thread = threading.local()


def transaction(
    model: Any,
    optimizer: Any,
    *more: Any,
    timeout: float | None = None,
    on_host: bool = False,
    alone: bool = False,
) -> Callable[[_Step], _Step]:
    """Decorates a training step, so that it happens wholly or not at all.

    After a GPU fault the model, its gradients, the optimizer, all of `more` and the random number
    generators are restored, and the step runs once more. If it faults again, all is restored again
    and `KernelFault` or `KernelTimeout` is raised. Any other exception undoes the step too.

    `more` takes schedulers, scalers, further models and optimizers, tensors, generators, and
    anything else that has `state_dict` and `load_state_dict`. `timeout` is that of a guard.
    `on_host` keeps the copy of the state in host memory even if the GPU has room for it.

    Under `torch.distributed` every rank must call the step, and all commit, retry or raise
    together. `alone` is for a step that has no collectives, and that only some ranks call.

    Raises:
        Error: from the step, if the state could not be restored. It then refuses to run again.
    """
    _inventory.check((model, optimizer, *more))
    timeout = checked_timeout(timeout)

    def decorate(step: _Step) -> _Step:
        kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_kind(step) for is_kind in kinds):
            raise TypeError("a generator or coroutine runs after its call; use a plain function")
        steps = Transaction((model, optimizer, *more), timeout, on_host, alone)

        # The attributes of a compiled step would make the compiler take this function for it.
        @functools.wraps(step, updated=())
        def all_or_nothing(*arguments: Any, **keywords: Any) -> Any:
            return steps.run(step, *arguments, **keywords)

        return cast(_Step, all_or_nothing)

    return decorate


def _uncompiled(method: _Step) -> _Step:
    """`torch.compile` around a transaction then compiles only the step."""
    return cast(_Step, torch._disable_dynamo(method))


class _Undone(Exception):
    """Leaves a step that will not count."""


class Transaction:
    """Steps over the same state. Each attempt is a `begin` and an `end`, even if `begin` raises."""

    def __init__(
        self,
        subjects: Sequence[Any],
        timeout: float | None,
        on_host: bool,
        alone: bool = False,
        attributes: Sequence[tuple[object, str]] = (),
    ) -> None:
        self.subjects, self._attributes = subjects, attributes
        self._timeout, self._is_alone = timeout, alone
        self._snapshot = Snapshot(on_host)
        self._ranks: _ranks.Ranks | None = None
        self._guards, self._hooks = ExitStack(), ExitStack()
        self._has_snapshot, self._notices = False, 0
        self._refusal: str | None = None
        self.is_open = False
        self.is_retry = False
        # The caller may number the parts of a step. After a failure this is the one that failed.
        self.part: int | None = None

    def run(self, step: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._check_is_usable()
        while True:
            try:
                self.begin((arguments, keywords))
                result = step(*arguments, **keywords)
            except BaseException as error:
                if not self.is_open:
                    raise
                self.end(error)
            else:
                if self.end(None):
                    return result
                del result

    def _check_is_usable(self) -> None:
        if self._refusal:
            raise Error(self._refusal)
        if self.is_open or getattr(_thread, "is_in_step", False):
            raise Error("a transaction is running already; use one, and give it all of the state")

    @_uncompiled
    def begin(self, arguments: object) -> None:
        self._check_is_usable()
        self._ranks = None if self._is_alone else _ranks.join()
        self.is_open = _thread.is_in_step = True
        self._has_snapshot, self.part, self._notices = False, None, _stale.notices()
        if self._ranks:
            self._ranks.enter()
        self._guards.enter_context(guard(precise=self.is_retry))
        self._snapshot.take(self.subjects, self._attributes, arguments)
        for optimizer in self._snapshot.inventory.optimizers:
            _lost_steps.check(optimizer)
        self._has_snapshot = True
        if self._ranks:
            self._ranks.note_idle()
            if self._ranks.has_alarm():
                raise _Undone
        if self._timeout is not None:
            # The time of the copy does not count, and a fault in it is not an earlier one.
            wait_for_gpu()
            self._guards.enter_context(guard(self._timeout))
        if self._ranks and self.is_retry:
            self._pause_before_backward(self._ranks)

    def _pause_before_backward(self, ranks: _ranks.Ranks) -> None:
        """Most bad batches fault before it, and all ranks can then keep their communicators."""

        def pause() -> None:
            self._hooks.close()
            wait_for_gpu()
            ranks.note_idle()
            ranks.await_others()
            if ranks.has_alarm():
                raise _Undone

        def backward(*arguments: Any, **keywords: Any) -> Any:
            torch._disable_dynamo(pause)()
            return own(*arguments, **keywords)

        # `Tensor.backward` calls this, and no hook runs before those of DDP and FSDP2.
        own, torch.autograd.backward = torch.autograd.backward, backward
        self._hooks.callback(setattr, torch.autograd, "backward", own)

    @_uncompiled
    def end(self, error: BaseException | None) -> bool:
        """Returns true if the step counts, and false if it must run again. Otherwise it raises."""
        is_retry, self.is_retry = self.is_retry, False
        # Whatever stops this method halfway leaves a state that must not be trained on.
        self._refusal = "a step was neither finished nor undone; start again from a checkpoint"
        try:
            error, is_first = self._leave(error)
            if error is None and (not self._ranks or self._ranks.commit()):
                self._refusal = None
                return True
            decision = self._undo(error, is_first, is_retry)
            self.part = decision.cause.part
            return self._act(decision, error, is_retry)
        finally:
            self.is_open = _thread.is_in_step = False
            self._snapshot.release()
            del error

    def _leave(self, error: BaseException | None) -> tuple[BaseException | None, bool]:
        """Waits and recovers. Returns the failure, and whether it is the job's first."""
        is_first, has_told = not self._ranks, False
        self._hooks.close()
        try:
            try:
                # The other ranks hear of a fault before the recovery, and not after it.
                if self._ranks and error is None and (code := library().relight_guard_wait()):
                    error = _lost(code)
                if self._ranks and error is not None:
                    is_first, has_told = self._ranks.raise_alarm(), True
            finally:
                self._guards.__exit__(None if error is None else type(error), error, None)
        except BaseException as found:  # noqa: BLE001 - it is raised once the step is undone.
            error = found
        if self._ranks and error is not None and not has_told:
            is_first = self._ranks.raise_alarm()
        return error, is_first

    def _undo(self, error: BaseException | None, is_first: bool, is_retry: bool) -> Decision:
        """Restores this rank's state, and agrees with the others on what comes next."""
        if isinstance(error, FAULTS) and self._has_snapshot:
            # A guard within the step takes the step's own work for earlier work.
            error.earlier = False
        wish = self._wish(error, is_retry)
        if isinstance(error, FAULTS) or wish in (Next.RETRY_ON_HOST, Next.REPEAT):
            _free_activations(error)
        _pinned.spare_children()
        if self._ranks and not self._has_snapshot and wish is not Next.STOP:
            # This rank's DDP modules are reset with those of the others.
            self._snapshot.find(self.subjects)
        inventory, ranks = self._snapshot.inventory, self._ranks
        layouts = _parallel.bucket_layouts(inventory.modules)
        text = f"{type(error).__name__}: {error}"
        aborted: set[str] = set()
        if ranks:
            has_lost_work = isinstance(error, (*FAULTS, RecoveryError, KeyboardInterrupt))
            aborted = ranks.settle(has_lost_work)
        if wish is not Next.STOP and self._has_snapshot and (problem := self._restore()):
            wish, text = Next.STOP, f"{problem}, after {text}"
        is_leaving = not isinstance(error, Exception | None)
        mine = Account(
            rank=ranks.rank if ranks else 0,
            is_first=is_first,
            wish=wish,
            can_repeat=not is_leaving
            and (not self._has_snapshot or inventory.has_same_arguments()),
            text=text,
            fault=pickle.dumps(error) if ranks and isinstance(error, FAULTS) else None,
            is_timeout_of_own_kernel=_outcome.is_timeout_of_own_kernel(error),
            part=self.part,
            bucket_layouts=layouts,
        )
        decision = ranks.agree(mine, _outcome.decide) if ranks else _outcome.decide([mine])
        if decision.next is not Next.STOP:
            if ranks:
                ranks.rebuild(aborted)
            _parallel.resume(inventory.modules, decision.have_same_buckets)
            self._refusal = None
        return decision

    def _wish(self, error: BaseException | None, is_retry: bool) -> Next:
        if isinstance(error, RecoveryError):
            return Next.STOP
        if isinstance(error, FAULTS) and not is_retry and not error.earlier:
            return Next.RETRY
        if isinstance(error, torch.OutOfMemoryError) and self._snapshot.is_on_gpu():
            return Next.RETRY_ON_HOST
        return Next.REPEAT if _stale.is_worth_repeating(error, self._notices) else Next.RAISE

    def _restore(self) -> str | None:
        """Returns what went wrong, if anything did."""
        inventory = self._snapshot.inventory
        for _ in range(_RESTORATIONS):
            try:
                with guard():
                    _parallel.abandon_step(inventory.modules)
                    is_whole = self._snapshot.restore()
            except FAULTS:
                continue
            except Exception as error:  # noqa: BLE001 - the other ranks must hear of it.
                return f"restoring it failed with {type(error).__name__}: {error}"
            if not is_whole:
                return "a stray store changed both the state and its copy"
            _lost_steps.trust(inventory.optimizers)
            return None
        return "the GPU faulted each time that it was being restored"

    def _act(self, decision: Decision, error: BaseException | None, is_retry: bool) -> bool:
        cause = decision.cause
        is_own = not self._ranks or cause.rank == self._ranks.rank
        where = f" on rank {cause.rank}" if self._ranks else ""
        if decision.next is Next.STOP:
            self._refusal = (
                f"the state of training cannot be restored{where}, so start again from a "
                f"checkpoint: {cause.text}"
            )
            if isinstance(error, RecoveryError):
                raise error
            raise Error(self._refusal) from error
        if decision.next is Next.RAISE:
            # Ctrl-C and `sys.exit` are never lost to another rank's failure.
            if error is not None and (is_own or not isinstance(error, Exception)):
                raise error
            raise cause.exception() from None
        self.is_retry = is_retry or decision.next is Next.RETRY
        if decision.next is Next.RETRY_ON_HOST:
            # All ranks move theirs, or each might need an attempt of its own.
            self._snapshot = Snapshot(on_host=True)
            # Otherwise the new copy's buffer is cut from the old one's block, and holds all of it.
            torch.cuda.empty_cache()
            log.warning(
                "relight: the step ran out of memory%s, so its copy moves to the host", where
            )
        elif is_own:
            headline = cause.text.partition("\n")[0]
            log.warning("relight: the step was undone%s, and runs again: %s", where, headline)
        return False


def wait_for_gpu() -> None:
    """Raises within a step that has faulted, and leaves the recovery to the step's guard."""
    if code := library().relight_guard_wait():
        raise _lost(code)


def _lost(code: int) -> Error:
    return Error(f"work of this step was lost (CUDA error {code})")


def _free_activations(error: BaseException | None) -> None:
    """The frames of a traceback hold the failed attempt's tensors, whose memory the next needs."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
