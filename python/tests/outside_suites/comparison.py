"""Compares what the variants of a suite did with what the plain one did."""

import math
from collections import defaultdict

from .journal import PASSED, PLAIN, PLAIN_AGAIN, RECOVERED, WITH_DROP_IN, Result

# How much of a case can be compared. The two plain runs decide that.
BITS = "outcome and bits"
MAGNITUDES = "outcome and magnitudes, since the bits vary without relight"
ONLY_OUTCOME = "outcome alone, since the values vary without relight"
NOTHING = "nothing, since the outcome varies without relight"
OUTCOME = "outcome"

# A worker that was stopped has hung if its step had lasted this much beyond twice the plain one's.
HUNG_SECONDS = 30

# docs/drop-in.md says that this is not carried, and a few of numba-cuda's kernels call malloc.
HEAP = "the heap that kernels allocate from"

NOT_RUN = Result("did not run")


class Comparison:
    def __init__(self, shards, fewest):
        """Takes each shard's journals by variant, and how many cases must pass and be compared."""
        self.problems = []
        self.compared = defaultdict(list)
        self.outcomes = defaultdict(list)
        self.not_reached = self.recoveries = self.heaps_lost = 0
        for number, journals in enumerate(shards):
            self._check_endings(f"shard {number}", journals)
            self._check_recoveries(f"shard {number}", journals[RECOVERED])
            names = (name for it in journals.values() for name in [*it.planned, *it.results])
            for name in dict.fromkeys(names):
                self._compare_case(name, journals)
        if (passed := len(self.outcomes.get(PASSED, []))) < fewest:
            self.problems.append(f"too few cases passed and were compared: {passed}, not {fewest}")

    def __str__(self):
        lines = []
        for outcome, names in self.outcomes.items():
            named = "" if outcome in (PASSED, "skipped") else f": {' '.join(names)}"
            lines.append(f"{len(names)} {outcome} without relight{named}")
        for how, names in self.compared.items():
            named = "" if how in (BITS, OUTCOME) else f": {' '.join(names)}"
            lines.append(f"{len(names)} compared by {how}{named}")
        lines.append(f"{self.not_reached} not reached by every variant")
        lines.append(f"{self.recoveries} forced recoveries, of which {self.heaps_lost} lost {HEAP}")
        return "\n".join(lines)

    def _check_endings(self, shard, journals):
        plain = journals[PLAIN]
        for variant, it in journals.items():
            if it.status is None:
                if it.seconds_in_step > HUNG_SECONDS + 2 * plain.ended_steps.get(it.step, math.inf):
                    self.problems.append(f"{shard}, {variant}: hung in {it.step}")
            elif not it.has_finished or it.status not in (0, plain.status):
                self.problems.append(f"{shard}, {variant}: status {it.status} in {it.step}")

    def _check_recoveries(self, shard, journal):
        self.recoveries += len(journal.recoveries)
        if not journal.recoveries:
            self.problems.append(f"{shard}: no recovery was forced")
        for step, outcome, lost in journal.recoveries:
            self.heaps_lost += HEAP in lost
            if outcome != "recovered" or set(lost) - {HEAP}:
                self.problems.append(f"{step}: a recovery ended as {outcome}, and lost {lost}")

    def _compare_case(self, name, journals):
        results = {
            variant: it.results.get(name, NOT_RUN)
            for variant, it in journals.items()
            if name in it.results or it.has_finished
        }
        is_reached = len(results) == len(journals)
        self.not_reached += not is_reached
        if any(variant not in results for variant in journals if variant not in WITH_DROP_IN):
            return
        plain = results[PLAIN]
        how = _comparable(plain, results.get(PLAIN_AGAIN, plain))
        if is_reached:
            self.compared[how].append(name)
        if how == NOTHING:
            return
        if is_reached:
            self.outcomes[plain.outcome.partition(":")[0]].append(name)
        for variant in WITH_DROP_IN:
            if variant in results and (difference := _difference(plain, results[variant], how)):
                self.problems.append(f"{name}, {variant}: {difference}")


def _comparable(plain, again):
    if plain.outcome != again.outcome:
        return NOTHING
    if not plain.digests:
        return OUTCOME
    if len({*plain.digests, *again.digests}) == 1 and not plain.is_nondeterministic:
        return BITS
    return MAGNITUDES if _are_close(plain, again) else ONLY_OUTCOME


def _difference(plain, other, how):
    if other.outcome != plain.outcome:
        detail = other.detail or plain.detail
        return f"{other.outcome}; without relight {plain.outcome}\n{detail}".rstrip()
    if how == BITS and other.digests != plain.digests:
        closeness = "close" if _are_close(plain, other) else "not close"
        return f"other bits, {other.digests} for {plain.digests}; the magnitudes are {closeness}"
    if how == MAGNITUDES and not _are_close(plain, other):
        return "other magnitudes"
    return None


def _are_close(plain, other):
    return len(plain.magnitudes) == len(other.magnitudes) and all(
        math.isclose(ours, theirs, rel_tol=plain.tolerance, abs_tol=plain.tolerance)
        for ours, theirs in zip(plain.magnitudes, other.magnitudes, strict=True)
    )
