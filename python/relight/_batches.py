"""Finding the bad members of a batch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from . import _calls
from ._attempts import Attempt, Settings
from ._callers import Caller
from ._calls import Call, Outcome, Suspicion
from ._health import Unavailable, breaker
from ._inputs import Inputs

# A recovery costs far more than most runs do. So a batch is split into many parts and not into
# two, which would take a fault for each halving.
_PARTS = 16


async def run(
    caller: Caller,
    settings: Settings,
    inputs: Inputs,
    function: Callable[[Any], Any],
    batch: Sequence[Any],
) -> list[Any]:
    """Each member's result, or the exception that it gets instead."""
    __tracebackhide__ = True

    async def solve(part: Sequence[Any], suspicion: Suspicion | None) -> list[Any]:
        def work(_: Attempt) -> Any:
            return function(part)

        call = Call(caller, settings, inputs, suspicion, can_be_split=len(part) > 1)
        if len(part) <= 1:
            return _results(await call.run(work), len(part))
        outcome = await call.attempt(work)
        # A fault from before the attempt, or one that was another's, is no reason to split.
        while not outcome and (call.suspicion is suspicion or await call.is_cleared()):
            outcome = await call.attempt(work)
        if outcome and not outcome.is_blamed:
            return _results(outcome, len(part))
        inherited = call.suspicion and dataclasses.replace(call.suspicion, is_firm=True)
        results: list[Any] = []
        size = math.ceil(len(part) / _PARTS)
        for start in range(0, len(part), size):
            try:
                breaker.admit()
            except Unavailable as refusal:
                return results + [refusal] * (len(part) - start)
            results += await solve(part[start : start + size], inherited)
        return results

    await _calls.admit(caller)
    return await solve(batch, None)


def _results(outcome: Outcome, count: int) -> list[Any]:
    __tracebackhide__ = True
    _calls.count(outcome)
    if outcome.is_blamed or isinstance(outcome.error, Unavailable):
        return [outcome.error] * count
    results = list(outcome.result())
    if len(results) != count:
        raise ValueError(
            f"the function gave {len(results)} results for a batch of {count}; return one for each "
            "member, in their order"
        )
    return results
