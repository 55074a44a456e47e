"""One run of a guarded block: the waits at its two ends, and who is told of lost work."""

import importlib
import itertools
import sys
import threading
import time
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import _interrupt, _recovery
from ._dropin import library
from ._errors import Error, KernelFault, KernelTimeout
from ._report import Report

if TYPE_CHECKING:
    from ._tasks import Watch

_LAUNCH_TIMEOUT = 702

_numbers = itertools.count()
_open: set["Block"] = set()
# The blocks around the running code, the outermost first. Some may have closed since.
_around: ContextVar[tuple["Block", ...]] = ContextVar("relight", default=())
# Held from a recovery until the blocks that it concerns have been told.
_recovering = threading.RLock()
# The latest recovery from a fault. Isolated calls tell by it that one has come between two moments.
latest_recovery: Report | None = None


def around() -> list["Block"]:
    """A task inherits its parent's blocks, but runs beside them, so those do not count."""
    runner = _runner()
    return [block for block in _around.get() if block in _open and block.runner == runner]


def _runner() -> object:
    """The running asyncio task, or else the thread."""
    try:
        return sys.modules["asyncio"].current_task() or threading.current_thread()
    except (KeyError, AttributeError, RuntimeError):
        return threading.current_thread()


def _training() -> ModuleType | None:
    """What keeps optimizers from going on after a lost update, once the program has PyTorch."""
    # PyTorch imports its compiler package last, and has had this scaler since 2.3.
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "compiler") and hasattr(torch.amp, "GradScaler"):
        return importlib.import_module(".torch._lost_steps", __package__)
    return None


class Block:
    def __init__(self, timeout: float | None = None, precise: bool = False) -> None:
        self._timeout, self._precise = timeout, precise
        self._number = next(_numbers)
        self.runner = _runner()
        self._thread = threading.current_thread()
        # The block of a call of `recover` is opened, but never begins.
        self._has_begun = False
        # When it began, and what its launches have as their task.
        self._began_at = self._task = 0
        # In a task: the blocks around it that others run, and whether those others have run since.
        self._hosts: list[Block] = []
        self._company: Watch | None = None
        # A recovery that has cost this block work, and what to say of it.
        self._loss: tuple[Report, str] | None = None
        # The recovery from the kill that this block's timeout caused.
        self._expiry: Report | None = None

    def begin(self) -> None:
        """Waits for earlier work, so that its faults and its time are not laid on this block."""
        outer, self._has_begun = around(), True
        if training := _training():
            training.watch()
        self.open()
        try:
            if self._precise:
                library().relight_guard_make_precise(self._number)
            for block in outer:
                if block._expiry:
                    raise block._expired(block._expiry, earlier=True)
            if library().relight_guard_wait() and not _interrupt.is_put_off():
                self._report_earlier(recover(), outer)
            _interrupt.raise_if_put_off()
            self._start_limit()
            self._began_at = time.monotonic_ns()
            if self.runner is not self._thread:
                self._task = library().relight_guard_task()
                self._watch_for_company()
        except BaseException:
            self.close()
            raise

    def _start_limit(self) -> None:
        if self._timeout is not None:
            self._watch(max(1, round(self._timeout * 1e9)))

    def restart_limit(self) -> None:
        """Gives the block its whole time again, unless that has run out."""
        if not library().relight_guard_has_killed(self._number):
            self._start_limit()

    def has_expired(self) -> bool:
        return self._expiry is not None

    def move_here(self) -> None:
        """Makes a block that another thread has begun the running task's own."""
        self.runner, self._thread = _runner(), threading.current_thread()
        self._task = library().relight_guard_task()
        _around.set((*(block for block in _around.get() if block in _open), self))

    def renew(self) -> None:
        """Gives a block that has run out its whole time again, once that has been reported."""
        if self._expiry:
            self._expiry = None
            self._start_limit()

    def _watch_for_company(self) -> None:
        """Finds the blocks around this task: that of a parent, or one that runs the event loop."""
        # The module imports asyncio, which a program without tasks need not load.
        from ._tasks import Watch

        self._hosts = [
            block
            for block in _open.copy()
            if block._thread is self._thread
            and block.runner is not self.runner
            and (block.runner is self._thread or block in _around.get())
        ]
        if self._hosts:
            self._company = Watch(lambda context: self in context.get(_around, ()))

    def _report_earlier(self, report: Report, outer: list["Block"]) -> None:
        for block in outer[-1:]:
            block._loss = report, "Work of this block was lost, as an inner guard found."
        # Whoever pressed Ctrl-C has been told by the KeyboardInterrupt.
        if not is_for_interrupt(report) or report.changed:
            raise _exception(report, "That was work from before this guard.", earlier=True)

    def end(self, error: BaseException | None) -> None:
        """Raises if work was lost, and otherwise leaves `error` to pass."""
        try:
            is_interrupted = isinstance(error, KeyboardInterrupt) or _interrupt.is_put_off()
            if not is_interrupted:
                _interrupt.listen(self)
                has_failed = library().relight_guard_wait() != 0
                # After this no kill can come of the timeout.
                has_killed = library().relight_guard_close(self._number)
                if not _interrupt.is_put_off():
                    self._conclude(has_failed, has_killed, error)
        finally:
            self.close()
            _interrupt.raise_if_put_off()

    def _conclude(self, has_failed: bool, has_killed: bool, error: BaseException | None) -> None:
        with _recovering:
            report = recover() if has_failed or (has_killed and not self._expiry) else None
        told = getattr(error, "report", None)
        if report and (report.outcome == "recovered" or not self._loss):
            found = _exception(report)
        elif self._expiry and not isinstance(error, KernelTimeout):
            found = self._expired(self._expiry)
        elif self._loss and self._loss[0] is not told:
            found = _exception(*self._loss)
        else:
            return
        found._is_own = self.has_launched(found.report)
        raise found from error

    def has_launched(self, report: Report) -> bool | None:
        """Whether the culprit came from this block, or None if that is not known.

        Without a certain culprit it is still known, if the running launches all agree.
        """
        blame = report.details["blame"]
        launches = [blame["culprit"]] if blame["culprit"] else blame["running"]
        answers = {self._is_launcher(launch["launcher"]) for launch in launches}
        return answers.pop() if len(answers) == 1 else None

    def _is_launcher(self, launcher: dict[str, Any] | None) -> bool | None:
        if not launcher or not launcher["thread"]:
            return None
        if launcher["thread"] != self._thread.ident or launcher["nanoseconds"] < self._began_at:
            return False
        if self.runner is self._thread:
            return True
        return bool(launcher["task"] == self._task) if self._task else None

    def _expired(self, report: Report, earlier: bool = False) -> KernelTimeout:
        note = f"The guard with timeout={self._timeout} has run out, so leave its block."
        return KernelTimeout(f"{report}\n{note}", report, earlier)

    def open(self) -> None:
        """Opens the block with no time limit, which lets Ctrl-C end its waits."""
        self._watch(0)
        _around.set((*(block for block in _around.get() if block in _open), self))
        _open.add(self)
        _interrupt.listen(self)

    def close(self) -> None:
        library().relight_guard_close(self._number)
        _open.discard(self)
        _interrupt.stop_listening(self)
        if self._company:
            self._company.end()
        self._hosts, self._company = [], None

    def _watch(self, nanoseconds: int) -> None:
        if not library().relight_guard_open(self._number, nanoseconds):
            library().relight_guard_close(self._number)
            raise Error("the guard's thread did not start; raise the limit on threads")


def _is_only_task() -> bool:
    is_task = _runner() is not threading.current_thread()
    return is_task and len(sys.modules["asyncio"].all_tasks()) == 1


def _spared() -> list[Block]:
    """The blocks whose lost work the running code answers for, so that they need not be told."""
    own = around()
    if own and not own[-1]._has_begun and _is_only_task():
        # As in plain code, whoever calls `recover` handles the fault for the blocks around it.
        own += [block for block in _open.copy() if block.runner is threading.current_thread()]
    alone = (block for block in own if block._company and block._company.has_been_alone())
    return own + [host for block in alone for host in block._hosts]


def recover(flags: int = 0) -> Report:
    """Recovers, and tells the blocks of other threads and tasks, whose work it may have cost."""
    global latest_recovery
    with _recovering:
        report = _recovery.run(flags)
        if report.code is not None:
            latest_recovery = report
            spared = _spared()
            for block in _open.copy():
                if library().relight_guard_has_killed(block._number):
                    block._expiry = block._expiry or report
                if block not in spared:
                    note = "Another thread or task recovered, which lost this block's work too."
                    block._loss = report, note
            if training := _training():
                training.note_recovery()
        return report


def settled_recovery() -> Report | None:
    """`latest_recovery`, once any recovery that is under way has ended."""
    with _recovering:
        return latest_recovery


def is_for_interrupt(report: Report) -> bool:
    """Whether the recovery was from a kill for Ctrl-C."""
    return bool(report.code == _LAUNCH_TIMEOUT and report.details["fault"]["call"] == "Ctrl-C")


def _exception(
    report: Report, note: str = "", earlier: bool = False
) -> KernelFault | KernelTimeout:
    is_timeout = report.code == _LAUNCH_TIMEOUT and not is_for_interrupt(report)
    text = str(report)
    if report.outcome != "recovered":
        text = "another thread's recovery lost work that this one had queued; do that work again"
    kind = KernelTimeout if is_timeout else KernelFault
    return kind(f"{text}\n{note}".rstrip(), report, earlier)
