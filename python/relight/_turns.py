"""Who may use the GPU: any number of isolated calls side by side, or one apart from the others.

Turns are given in the order of asking. A call may be waiting for one that is behind it in the queue,
such as its own helper thread's, so nobody waits for another's turn longer than a stated patience.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

# How often, in seconds, a waiting caller must call `admit`, so that patience can run out.
POLL = 0.05

_lock = threading.Lock()
_waiting: deque["Turn"] = deque()
_running: set["Turn"] = set()


class Turn:
    """A place in the queue. `wake` is called, on any thread, when the turn has come.

    A turn apart waits `patience` seconds for others to end, and then holds new ones up for as long.
    """

    def __init__(self, wake: Callable[[], object], patience: float | None = None) -> None:
        self.is_apart = patience is not None
        self.has_come = False
        # Whether another turn has overlapped this one, which is kept only for a turn apart.
        self.has_company = False
        self._wake, self._patience = wake, patience or 0.0
        self._awaited_since: float | None = None
        with _lock:
            _waiting.append(self)
        admit()

    def end(self) -> None:
        """Leaves the GPU, or the queue. Doing so again does nothing."""
        with _lock:
            _running.discard(self)
            if self in _waiting:
                _waiting.remove(self)
        admit()

    def _has_kept_waiting(self, other: "Turn") -> bool:
        now = time.monotonic()
        self._awaited_since = self._awaited_since or now
        return now - self._awaited_since >= max(self._patience, other._patience)


def admit() -> None:
    """Lets in those at the head of the queue that have nobody to wait for."""
    with _lock:
        while _waiting:
            turn = _waiting[0]
            rivals = [it for it in _running if it.is_apart or turn.is_apart]
            # This is a list, so that the clock starts for every rival.
            if not all([it._has_kept_waiting(turn) for it in rivals]):  # noqa: C419
                return
            for rival in rivals:
                rival.has_company = turn.has_company = True
            _running.add(_waiting.popleft())
            turn.has_come = True
            turn._wake()


def take(patience: float | None = None) -> Turn:
    """Blocks until a turn has come, which is one apart if it has a `patience`."""
    woken = threading.Event()
    turn = Turn(woken.set, patience)
    try:
        while not turn.has_come and not woken.wait(POLL):
            admit()
    except BaseException:
        turn.end()
        raise
    return turn


def is_any_apart() -> bool:
    """Whether a turn apart is running or waiting."""
    with _lock:
        return any(turn.is_apart for turn in (*_running, *_waiting))
