"""Choosing and running numba-cuda's own tests, which are unittest's cases."""

import importlib
import inspect
import pkgutil
import random
import traceback
import unittest

import numpy
import pytest

from .journal import PASSED, Result

TESTS = "numba.cuda.tests"

# These allocate managed memory throughout, the second for the statistics of its allocator. So does
# the folder nrt. No case of the other files faults on purpose or has a long kernel.
LEFT_OUT = "cudadrv.test_managed_alloc", "cudapy.test_array_reductions"


def files(*folders):
    found = (
        f"{folder}.{module.name}"
        for folder in folders
        for module in pkgutil.iter_modules(importlib.import_module(f"{TESTS}.{folder}").__path__)
        if module.name.startswith("test_")
    )
    return sorted(file for file in found if file not in LEFT_OUT)


def name_of(case):
    return case.id().removeprefix(f"{TESTS}.")


class Runner(unittest.TestResult):
    """Runs cases, and writes each one's outcome to the journal."""

    def __init__(self, journal):
        super().__init__()
        _check_that_managed_memory_is_refused()
        self.journal = journal
        self.case = None
        self.outcomes, self.detail = [], ""

    def load(self, file):
        """Returns a file's cases, but for those that so much as mention managed memory."""
        step = f"the import of {file}"
        self.journal.begin(step)
        try:
            module = importlib.import_module(f"{TESTS}.{file}")
        except (Exception, pytest.skip.Exception) as error:  # noqa: BLE001 - it is the outcome.
            self.journal.result(step, Result(_outcome(error), traceback.format_exc(-3)))
            return []
        cases = [
            case for it in unittest.defaultTestLoader.loadTestsFromModule(module) for case in it
        ]
        return [
            it for it in cases if it.__module__ == module.__name__ and not _mentions_managed(it)
        ]

    def run(self, cases):
        self.journal.plan([name_of(case) for case in cases])
        unittest.TestSuite(cases).run(self)
        self.journal.finish()

    def recover_within(self, owner, function, scope, *, after=False):
        """Forces a recovery before a call of `owner`'s function, or after it.

        That happens once for each value that `scope` gives for the running case.
        """
        original, seen = getattr(owner, function), set()

        def recover():
            # One case launches into a stream capture, which a recovery would end.
            if self.case and scope(self.case) not in seen and "graph_builder" not in self.case.id():
                seen.add(scope(self.case))
                self.journal.recover()

        def call(*arguments, **options):
            if not after:
                recover()
            result = original(*arguments, **options)
            if after:
                recover()
            return result

        setattr(owner, function, call)

    def startTest(self, test):
        super().startTest(test)
        self.case = test
        self.journal.begin(name_of(test))
        random.seed(0)
        numpy.random.seed(0)

    def stopTest(self, test):
        super().stopTest(test)
        self._write(test)
        self.case = None

    def addError(self, test, error):
        self.detail = "".join(traceback.format_exception(*error, limit=-3))[-1500:]
        self._add(test, _outcome(error[1]))

    addFailure = addError

    def addSubTest(self, test, subtest, error):
        if error:
            self.addError(test, error)

    def addSkip(self, test, reason):
        self._add(test, f"skipped: {reason}")

    def addExpectedFailure(self, test, error):
        self._add(test, "failed as expected")

    def addUnexpectedSuccess(self, test):
        self._add(test, "passed unexpectedly")

    def _add(self, test, outcome):
        self.outcomes.append(outcome)
        # The set-up or the teardown of a class is no case, and so is never stopped.
        if not isinstance(test, unittest.TestCase):
            self._write(test)

    def _write(self, test):
        self.journal.result(name_of(test), Result(", ".join(self.outcomes) or PASSED, self.detail))
        self.outcomes, self.detail = [], ""


def _outcome(error):
    if isinstance(error, unittest.SkipTest | pytest.skip.Exception):
        return f"skipped: {error}"
    return f"failed: {type(error).__name__}"


def _mentions_managed(case):
    return "managed" in inspect.getsource(getattr(case, case._testMethodName)).lower()


def _check_that_managed_memory_is_refused():
    """Python goes on if sitecustomize fails, and an old numba-cuda has another way to the driver."""
    from numba.cuda.cudadrv.driver import driver
    from sitecustomize import refuse_managed_memory

    assert inspect.unwrap(driver.cuMemAllocManaged) is refuse_managed_memory
