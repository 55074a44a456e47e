"""Isolated generators, which go on after a fault from the last item that they gave."""

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from . import _block, _calls
from ._attempts import Attempt, Settings
from ._callers import Caller, TaskCaller, complete
from ._calls import Call
from ._errors import Error
from ._inputs import Inputs
from ._report import Report

_END = object()


def resumes(function: Callable[..., Any], keywords: dict[str, Any]) -> bool:
    """Whether the generator is told what it has sent, and goes on from there by itself."""
    parameter = inspect.signature(function).parameters.get("sent")
    takes_sent = parameter is not None and parameter.kind is parameter.KEYWORD_ONLY
    if takes_sent and "sent" in keywords:
        raise TypeError("relight.isolated passes `sent` itself; leave it out of the call")
    return takes_sent


def in_thread(start: functools.partial[Any], resumes: bool, settings: Settings) -> Iterator[Any]:
    stream = _Stream(Caller(), start, resumes, settings)
    try:
        while (item := complete(stream.next())) is not _END:
            yield item
    finally:
        complete(stream.close())


async def in_task(
    start: functools.partial[Any], resumes: bool, settings: Settings
) -> AsyncGenerator[Any, None]:
    stream = _Stream(TaskCaller(), start, resumes, settings)
    try:
        while (item := await stream.next()) is not _END:
            yield item
    finally:
        await stream.close()


class _Stream:
    """Each item is the work of one call, so a slow reader holds nobody up."""

    def __init__(
        self, caller: Caller, start: functools.partial[Any], resumes: bool, settings: Settings
    ) -> None:
        self._caller, self._start, self._resumes, self._settings = caller, start, resumes, settings
        self._inputs = Inputs((start.args, start.keywords))
        self._sent: list[Any] = []
        self._source: Any = None
        # Whether the source's last item is the last that was sent.
        self._is_in_step = False
        self._latest_recovery: Report | None = None

    async def next(self) -> Any:
        __tracebackhide__ = True
        # The breaker refuses new streams, and lets those that have begun go on.
        await (_calls.check_earlier_work if self._sent else _calls.admit)(self._caller)
        work = self._advance if self._caller.is_task else lambda it: complete(self._advance(it))
        outcome = await Call(self._caller, self._settings, self._inputs).run(work)
        if outcome.error is not None or outcome.value is _END:
            return _calls.count(outcome).result()
        self._sent.append(outcome.value)
        self._is_in_step = True
        return outcome.value

    async def _advance(self, attempt: Attempt) -> Any:
        __tracebackhide__ = True
        # A fault between two items loses no work, but a wild store may have hit the source's state.
        is_sound = self._is_in_step and self._latest_recovery is _block.latest_recovery
        self._is_in_step = False
        if not is_sound:
            await self._restart(attempt)
        item = await self._pull()
        self._latest_recovery = _block.latest_recovery
        return item

    async def _restart(self, attempt: Attempt) -> None:
        # The old source's cleaning up may fail for the fault, which is no concern of the new one.
        with contextlib.suppress(Exception):
            await self.close()
        if self._resumes:
            self._source = self._start(sent=tuple(self._sent))
            return
        self._source = self._start()
        for at, sent in enumerate(self._sent):
            if not _is_same(await self._pull(), sent):
                raise Error(
                    f"item {at} of the generator was different when it was run again after a fault; "
                    "give it the keyword-only parameter `sent`, and go on from the items in that"
                )
            attempt.restart_clock()

    async def _pull(self) -> Any:
        __tracebackhide__ = True
        return await anext(self._source, _END) if self._caller.is_task else next(self._source, _END)

    async def close(self) -> None:
        source, self._source = self._source, None
        if source and self._caller.is_task:
            await source.aclose()
        elif source:
            source.close()


def _is_same(one: Any, other: Any) -> bool:
    """Equality, which for arrays is that of all their elements."""
    if type(one) is not type(other) or getattr(one, "shape", None) != getattr(other, "shape", None):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    is_equal = one == other
    return bool(is_equal.all() if hasattr(is_equal, "all") else is_equal)
