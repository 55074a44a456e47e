"""The counters of isolated calls, and the breaker that stops them during a storm of faults."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from . import _turns
from ._errors import Error


class Unavailable(Error):
    """An isolated call was not run, or not run again. It is not to blame, so send it again later."""

    __module__ = "relight"


@dataclass(frozen=True, kw_only=True)
class Health:
    """How the isolated calls of this process are faring."""

    state: Literal["ready", "recovering", "unavailable"]
    """While it is `recovering`, calls are slow. While it is `unavailable`, new ones are refused."""
    reason: str | None
    """Why it is unavailable."""
    succeeded: int
    """How many calls have ended without a fault of their own."""
    blamed: int
    """How many calls have failed for a fault or a hang of their own."""
    reruns: int
    """How many times a call has been run again."""


class Breaker:
    """A fault adds one to a count, and a success takes one off, so a busy server never trips it."""

    def __init__(self) -> None:
        self.limit, self.window, self.cool_down = 20, 300.0, 5.0
        self._lock = threading.Lock()
        # The times of the faults that no success has made up for.
        self._faults: deque[float] = deque()
        self._reason, self._open_until = "", 0.0
        self._succeeded = self._blamed = self._reruns = 0

    def admit(self) -> None:
        """Raises `Unavailable` if the breaker is open."""
        if (left := self._open_until - time.monotonic()) > 0:
            raise Unavailable(f"the GPU is unavailable, as {self._reason}; retry in {left:.1f} s")

    def note_success(self) -> None:
        with self._lock:
            self._succeeded += 1
            if self._faults:
                self._faults.popleft()

    def note_rerun(self) -> None:
        with self._lock:
            self._reruns += 1

    def note_fault(self, is_blamed: bool) -> None:
        now = time.monotonic()
        with self._lock:
            self._blamed += is_blamed
            self._faults.append(now)
            while len(self._faults) > self.limit or self._faults[0] < now - self.window:
                self._faults.popleft()
            if len(self._faults) == self.limit:
                self.trip(f"faults have outnumbered good calls by {self.limit}")

    def trip(self, reason: str) -> None:
        self._reason, self._open_until = reason, time.monotonic() + self.cool_down

    def configure(self, limit: int, window: float, cool_down: float) -> None:
        with self._lock:
            self.limit, self.window, self.cool_down = limit, window, cool_down
            self._faults.clear()
            self._open_until = 0.0

    def health(self) -> Health:
        is_open, is_slow = time.monotonic() < self._open_until, _turns.is_any_apart()
        return Health(
            state="unavailable" if is_open else "recovering" if is_slow else "ready",
            reason=self._reason if is_open else None,
            succeeded=self._succeeded,
            blamed=self._blamed,
            reruns=self._reruns,
        )


breaker = Breaker()


def health() -> Health:
    """The state of this process's isolated calls, for a health check. It never waits for the GPU."""
    return breaker.health()


def set_breaker(*, faults: int = 20, seconds: float = 300, cool_down: float = 5) -> None:
    """Closes the breaker of isolated calls, and says when it opens.

    It opens once bad calls outnumber the good ones that followed them by `faults`, within `seconds`.
    New calls then raise `Unavailable` for `cool_down` seconds.
    """
    if not (isinstance(faults, int) and faults >= 1 and seconds > 0 and cool_down >= 0):
        raise ValueError(
            f"the breaker has faults={faults!r}, seconds={seconds!r} and cool_down={cool_down!r}; "
            "give a whole number from 1, more than 0 seconds, and 0 seconds or more"
        )
    breaker.configure(faults, seconds, cool_down)
