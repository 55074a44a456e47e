"""`isolated` and `batched`."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from . import _batches, _calls, _dropin, _streams
from ._attempts import Settings
from ._callers import Caller, TaskCaller, complete
from ._calls import Call, Outcome
from ._guard import checked_timeout
from ._inputs import Inputs

_Function = TypeVar("_Function", bound=Callable[..., Any])


def isolated(
    timeout: float | None = None, *, precise: bool = False
) -> Callable[[_Function], _Function]:
    """Decorates a function that is safe to run again, so that only a guilty call of it fails.

    Calls run side by side, on threads or as coroutines. One that loses its work to another's fault
    is run again unseen. The call that caused the fault raises `KernelFault`, or `KernelTimeout` if
    one run of it waited for the GPU for `timeout` seconds.

    Guilt is proved by a rerun apart from the others, which takes a second fault. With `precise`
    every run is in precise mode, which slows launches, and one fault is enough if it has a culprit.

    A generator goes on after its last item. If it has the keyword-only parameter `sent`, it is
    started again with the items so far in that. Otherwise it must give them again, unseen.

    A call raises `Unavailable` during a storm of faults, and `RecoveryError` as a guard does.
    """
    settings = _checked(timeout, precise, "isolated")

    async def call(caller: Caller, work: functools.partial[Any]) -> Outcome:
        __tracebackhide__ = True
        await _calls.admit(caller)
        inputs = Inputs((work.args, work.keywords))
        return _calls.count(await Call(caller, settings, inputs).run(lambda _: work()))

    def decorate(function: _Function) -> _Function:
        def plain(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            work = functools.partial(function, *arguments, **keywords)
            result = complete(call(Caller(), work)).result()
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError(
                    "the function returned a coroutine, whose work would not be isolated; decorate "
                    "a function that is itself defined with `async def`"
                )
            return result

        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            work = functools.partial(function, *arguments, **keywords)
            return (await call(TaskCaller(), work)).result()

        def iterated(*arguments: Any, **keywords: Any) -> Iterator[Any]:
            start = functools.partial(function, *arguments, **keywords)
            yield from _streams.in_thread(start, _streams.resumes(function, keywords), settings)

        async def iterated_in_task(*arguments: Any, **keywords: Any) -> AsyncIterator[Any]:
            start = functools.partial(function, *arguments, **keywords)
            items = _streams.in_task(start, _streams.resumes(function, keywords), settings)
            async with contextlib.aclosing(items):
                async for item in items:
                    yield item

        wrapper: Callable[..., Any] = plain
        if _is_kind(inspect.isgeneratorfunction, function):
            wrapper = iterated
        elif _is_kind(inspect.isasyncgenfunction, function):
            wrapper = iterated_in_task
        elif _is_kind(inspect.iscoroutinefunction, function):
            wrapper = awaited
        return cast(_Function, functools.wraps(function, updated=())(wrapper))

    return decorate


def batched(
    timeout: float | None = None, *, precise: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `isolated`, for a function that takes a batch and returns a result for each member.

    The batch is the first argument, after any `self`: a list, a tensor, or anything else that can be
    sliced. The call returns a list, in which a bad member has its exception in place of a result.
    """
    settings = _checked(timeout, precise, "batched")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a batched function must return its results, and cannot yield them")
        at = 1 if list(inspect.signature(function).parameters)[:1] in (["self"], ["cls"]) else 0

        def call(caller: Caller, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            batch = arguments[at] if len(arguments) > at else None
            if isinstance(batch, Mapping) or not hasattr(batch, "__getitem__"):
                raise TypeError(
                    f"the batch is a {type(batch).__name__}; pass a list or a tensor of members, as "
                    "the first argument and by position"
                )

            def run(part: Any) -> Any:
                return function(*arguments[:at], part, *arguments[at + 1 :], **keywords)

            return _batches.run(
                caller, settings, Inputs((arguments, keywords)), run, cast(Any, batch)
            )

        def plain(*arguments: Any, **keywords: Any) -> Any:
            return complete(call(Caller(), arguments, keywords))

        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            return await call(TaskCaller(), arguments, keywords)

        wrapper = awaited if _is_kind(inspect.iscoroutinefunction, function) else plain
        return functools.wraps(function, updated=())(wrapper)

    return decorate


def _checked(timeout: float | None, precise: bool, name: str) -> Settings:
    if callable(timeout):
        raise TypeError(f"relight.{name} needs parentheses; write @relight.{name}()")
    _dropin.expect_isolated()
    return Settings(checked_timeout(timeout), bool(precise))


def _is_kind(is_kind: Callable[[object], bool], function: Callable[..., Any]) -> bool:
    """An object that can be called is of the kind of its `__call__`."""
    return is_kind(function) or is_kind(type(function).__call__)
