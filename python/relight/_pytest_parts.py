"""Finding the parts of a test whose exceptions are caught before pytest's hooks can see them.

These are subtests and the method of a `unittest.TestCase`. No hook runs around them, so the objects
that run them are given wrappers, for one test only.
"""

import unittest
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pytest

_Manager = Callable[..., AbstractContextManager[Any]]

# The fixture `subtests` is part of pytest from version 9, and was a plug-in before.
_SUBTESTS_MODULES = "_pytest.subtests", "pytest_subtests", "pytest_subtests.plugin"


def in_fixture(value: Any, around: _Manager) -> None:
    """Runs each subtest in `around()`, if `value` is the fixture `subtests`."""
    if type(value).__module__ in _SUBTESTS_MODULES:
        value.test = _nested(value.test, around)


def is_test_case(item: pytest.Item) -> bool:
    return isinstance(getattr(item, "instance", None), unittest.TestCase)


@contextmanager
def in_test_case(item: Any, around: _Manager) -> Iterator[None]:
    """Runs the test's method and each subtest in `around()`, if it belongs to a `TestCase`."""
    __tracebackhide__ = True
    if not is_test_case(item):
        yield
        return
    case = item.instance
    plain = case._callTestMethod

    def call_method(*arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        with around():
            return plain(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(case), "subTest", _nested(case.subTest, around))
        # unittest calls the method through this one, and a coroutine is run to its end there too.
        patch.setitem(vars(case), "_callTestMethod", call_method)
        yield


def _nested(outer: _Manager, inner: _Manager) -> _Manager:
    @contextmanager
    def both(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        __tracebackhide__ = True
        with outer(*arguments, **keywords) as value, inner():
            yield value

    return both
