"""How the ranks of a job agree, through its store, that a step counts or that all undo it.

A rank that finishes a step adds one to a counter, and the last one publishes the verdict. A rank
that fails publishes the other verdict, and wakes a thread on every rank. Those threads compare
their ranks' collectives, in rounds, and abort the backends on which some can never end, until
every rank is out of the step.
"""

import atexit
import pickle
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._dropin import library
from .._errors import Error
from . import _groups
from ._marker import HostMarker, is_capturing

_Mine = TypeVar("_Mine")
_Decision = TypeVar("_Decision")

_COMMIT, _UNDO, _STOP = b"commit", b"undo", b"stop"
_ROUND_SECONDS = 0.01
# By then a rank that is still in the step may be waiting for something that is not counted.
_PATIENCE_SECONDS = 30
_PAUSE_SECONDS = 2
_FOREVER = timedelta(days=3650)


@dataclass
class _Attempt:
    number: int
    # For each value of the marker, the collectives that had ended when the GPU came to it.
    milestones: dict[int, dict[str, int]] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    is_out: threading.Event = field(default_factory=threading.Event)
    # The backends that were aborted, and those that any rank used.
    settled: "Future[tuple[set[str], set[str]]]" = field(default_factory=Future)


@dataclass
class _Standing:
    """What a rank says in a round."""

    is_out: bool
    is_overdue: bool
    counts: dict[str, int]
    lost: set[str]
    used: set[str]


class Ranks:
    def __init__(self) -> None:
        self.world = dist.group.WORLD
        self.rank: int = dist.get_rank()
        self._size: int = dist.get_world_size()
        has_nccl = any(it.name() == "nccl" for it in _groups.backends().values())
        self._gpu = torch.device("cuda", torch.cuda.current_device()) if has_nccl else None
        self._shared = self.world.get_group_store()
        self._prefix = prefix = f"relight/{self._common_token()}"
        # A connection serves one request at a time, and both threads wait on theirs.
        self._store = dist.PrefixStore(prefix, self._shared.clone())
        self._listeners_store = dist.PrefixStore(prefix, self._shared.clone())
        self._attempt = _Attempt(0)
        self._attempt.is_out.set()
        self._entered = threading.Condition()
        self._alarm = 0
        self._finished = _groups.counts()
        self._marker = HostMarker(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))
        hook = torch._disable_dynamo(lambda *_: self._note_update())
        self._hook = register_optimizer_step_pre_hook(hook)
        self._listener = threading.Thread(target=self._listen, name="relight-ranks", daemon=True)
        self._listener.start()
        atexit.register(self.close)

    def _common_token(self) -> int:
        """The store can outlive a restart by torchrun, with the keys of the run before."""
        has_cpu = torch.device("cpu") in self.world._device_types
        token = torch.tensor([secrets.randbits(62)], device="cpu" if has_cpu else self._gpu)
        dist.broadcast(token, 0)
        return int(token.item())

    def close(self) -> None:
        """A thread that leaves the store while Python is ending would abort the process."""
        atexit.unregister(self.close)
        self._hook.remove()
        with suppress(RuntimeError):
            self._store.set(f"bell/{self.rank}", _STOP)
        self._listener.join(5)

    def enter(self) -> None:
        with self._entered:
            self._attempt = _Attempt(self._attempt.number + 1)
            self._entered.notify()

    def note_idle(self) -> None:
        """Says that all of this rank's work so far has finished."""
        self._finished = _groups.counts()

    def _note_update(self) -> None:
        # An update waits for its gradients, so a fault in it takes no collective.
        if not self._attempt.is_out.is_set() and not is_capturing():
            self._attempt.milestones[self._marker.advance()] = _groups.counts()

    def has_alarm(self) -> bool:
        return self._alarm == self._attempt.number

    def await_others(self) -> None:
        """Gives the other ranks a moment to come as far as this one, or to fail."""
        key, end = f"{self._attempt.number}/paused", time.monotonic() + _PAUSE_SECONDS
        paused = self._store.add(key, 1)
        while paused < self._size and not self.has_alarm() and time.monotonic() < end:
            time.sleep(_ROUND_SECONDS)
            paused = self._store.add(key, 0)

    def raise_alarm(self) -> bool:
        """Tells all ranks that this one has failed. Returns whether it is the first."""
        number = self._attempt.number
        if library().relight_health():
            # The others are freed while this rank recovers. Their waiting kernels would slow that
            # threefold, if they share its GPU.
            self._leave_step(has_lost_work=True)
        if self._store.add(f"{number}/alarms", 1) > 1:
            return False
        keys = [f"{number}/verdict", *(f"bell/{rank}" for rank in range(self._size))]
        self._store.multi_set(keys, [_UNDO, *[str(number).encode()] * self._size])
        return True

    def commit(self) -> bool:
        """Waits until all ranks have finished the step, or one has failed."""
        self._attempt.is_out.set()
        return vote(self._store, self._attempt.number, self._size)

    def settle(self, has_lost_work: bool) -> set[str]:
        """Waits until no rank is in the step or in a collective. Returns the aborted backends."""
        self._leave_step(has_lost_work)
        aborted, used = self._attempt.settled.result()
        _groups.drain(aborted | used)
        return aborted

    def _leave_step(self, has_lost_work: bool) -> None:
        """Says that this rank will issue no more collectives, and which it has lost."""
        attempt = self._attempt
        if has_lost_work:
            finished = attempt.milestones.get(self._marker.reached(), self._finished)
            attempt.lost = _beyond(_groups.counts(), finished)
        attempt.is_out.set()

    def rebuild(self, aborted: set[str]) -> None:
        store = dist.PrefixStore(f"{self._prefix}/{self._attempt.number}/groups", self._shared)
        _groups.rebuild(aborted, store, self._gpu)
        self.world = dist.group.WORLD
        self.note_idle()

    def agree(self, mine: _Mine, decide: Callable[[list[_Mine]], _Decision]) -> _Decision:
        """Once for each failed attempt: gives all ranks one decision on what each of them says."""
        return self._gather(self._store, f"{self._attempt.number}/outcome", mine, decide)

    def _gather(
        self, store: Any, key: str, mine: _Mine, decide: Callable[[list[_Mine]], _Decision]
    ) -> _Decision:
        store.set(f"{key}/{self.rank}", pickle.dumps(mine))
        if store.add(f"{key}/count", 1) == self._size:
            said = store.multi_get([f"{key}/{rank}" for rank in range(self._size)])
            store.set(key, pickle.dumps(decide([pickle.loads(it) for it in said])))
        decision = pickle.loads(store.get(key))
        store.delete_key(f"{key}/{self.rank}")
        return cast(_Decision, decision)

    def _listen(self) -> None:
        store, bell = self._listeners_store, f"bell/{self.rank}"
        try:
            while True:
                store.wait([bell], _FOREVER)
                if (rung := store.get(bell)) == _STOP:
                    return
                store.delete_key(bell)
                self._alarm = int(rung)
                with self._entered:
                    self._entered.wait_for(self.has_alarm)
                self._attempt.settled.set_result(self._free_all_ranks(self._attempt))
        except Exception as error:  # noqa: BLE001 - the training thread raises it.
            failure = Error(
                f"the ranks could not agree on a failed step ({error}); restart the job"
            )
            self._attempt.settled.set_exception(failure)

    def _free_all_ranks(self, attempt: _Attempt) -> tuple[set[str], set[str]]:
        aborted: set[str] = set()
        began, turn, are_all_out = time.monotonic(), 0, False
        while not are_all_out:
            attempt.is_out.wait(_ROUND_SECONDS)
            waited, turn = time.monotonic() - began, turn + 1
            if waited > self._shared.timeout.total_seconds():
                raise TimeoutError(f"a rank was still in the step after {waited:.0f} s")
            is_out, counts = attempt.is_out.is_set(), _groups.counts()
            used = _beyond(counts, self._finished)
            mine = _Standing(is_out, waited > _PATIENCE_SECONDS, counts, attempt.lost, used)
            key = f"{attempt.number}/round/{turn}"
            are_all_out, broken, used = self._gather(self._listeners_store, key, mine, _judge)
            # NCCL's watchdog ends the process if a peer aborts long before this rank does. An abort
            # tells the watchdog first, so it may begin during a recovery, and end after it.
            _groups.abort(broken - aborted)
            aborted |= broken
        return aborted, used


def vote(store: Any, number: int, ranks: int) -> bool:
    """Says that this rank has finished an attempt. Returns whether all of them have."""
    if store.add(f"{number}/votes", 1) < ranks:
        return bool(store.get(f"{number}/verdict") == _COMMIT)
    store.set(f"{number}/verdict", _COMMIT)
    # Every rank has read the verdict before this one.
    store.delete_key(f"{number - 1}/votes")
    store.delete_key(f"{number - 1}/verdict")
    return True


def _beyond(counts: dict[str, int], earlier: dict[str, int]) -> set[str]:
    return {name for name, count in counts.items() if count != earlier.get(name, 0)}


def _judge(standings: list[_Standing]) -> tuple[bool, set[str], set[str]]:
    """Whether all ranks are out of the step, which backends are broken, and which were used."""
    most: dict[str, int] = {}
    for standing in standings:
        most |= {name: max(count, most.get(name, 0)) for name, count in standing.counts.items()}
    broken: set[str] = set()
    for standing in standings:
        if standing.is_out:
            # It will never issue the collectives that it lacks, or run those that it lost.
            broken |= standing.lost | _beyond(standing.counts, most)
        elif standing.is_overdue:
            broken |= standing.counts.keys()
    return all(it.is_out for it in standings), broken, set().union(*(it.used for it in standings))


_joined: Ranks | None = None


def join() -> Ranks | None:
    """None unless this process is one of several ranks. The first call waits for all of them."""
    global _joined
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if _joined and _joined.world is not dist.group.WORLD:
        _joined.close()
        _joined = None
    _joined = _joined or Ranks()
    return _joined
