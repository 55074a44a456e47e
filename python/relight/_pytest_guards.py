"""The guards that `pytest --relight` puts around each module, fixture, phase and subtest."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from . import _block, _pytest_parts
from ._errors import Error, KernelTimeout, RecoveryError
from ._guard import checked_timeout, guard

# What the guard around the call of a `TestCase` has raised, until that is reported.
_FOUND = pytest.StashKey[Error]()


@contextmanager
def _guarded(timeout: float | None, session: pytest.Session) -> Iterator[None]:
    """A guard whose block always runs, since pytest's books depend on that."""
    __tracebackhide__ = True
    earlier = None
    try:
        with ExitStack() as stack:
            # The second guard finds that the first has recovered.
            for _ in range(2):
                try:
                    stack.enter_context(guard(timeout, precise=True))
                    break
                except Error as error:
                    earlier = earlier or error
            try:
                yield
            except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
                # A skip must not hide the earlier fault, and a failure may well come of it.
                if not earlier or isinstance(error, Error | pytest.exit.Exception):
                    raise
                earlier.__cause__ = error
        if earlier:
            raise earlier
    except RecoveryError:
        session.shouldstop = "relight could not recover the GPU, so later tests would fail too"
        raise


class Guards:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The blocks of the running phase of a test, which have its time limit.
        self._limited: list[_block.Block] = []

    @contextmanager
    def _phase(self, timeout: float | None, session: pytest.Session) -> Iterator[None]:
        __tracebackhide__ = True
        outer, before = self._limited, _block.around()
        try:
            with _guarded(timeout, session):
                self._limited = [block for block in _block.around() if block not in before]
                yield
        finally:
            self._limited = outer

    @contextmanager
    def _part(self, session: pytest.Session) -> Iterator[None]:
        """Guards a part of a test whose failure is reported while the rest goes on."""
        __tracebackhide__ = True
        try:
            with _guarded(None, session):
                yield
        except KernelTimeout:
            for block in self._limited:
                block.renew()
            raise

    def _timeout_of(self, item: pytest.Item) -> float | None:
        marker = item.get_closest_marker("relight_timeout")
        return relight_timeout(*marker.args, **marker.kwargs) if marker else self._timeout or None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            with (
                self._phase(self._timeout_of(item), item.session),
                _pytest_parts.in_test_case(item, lambda: self._part(item.session)),
            ):
                return (yield)
        except Error as error:
            if _pytest_parts.is_test_case(item):
                item.stash[_FOUND] = error
            raise

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Puts the guard's exception back, where pytest has put a `TestCase`'s outcome instead."""
        if found := item.stash.get(_FOUND, None):
            del item.stash[_FOUND]
            if call.excinfo and call.excinfo.value is not found:
                found.__cause__ = found.__cause__ or call.excinfo.value
                call.excinfo = pytest.ExceptionInfo.from_exception(found)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            timeout = self._timeout_of(item)
        except (TypeError, ValueError):
            # The call reports a bad marker. A skipped teardown would break the next test too.
            timeout = self._timeout or None
        with self._phase(timeout, item.session):
            return (yield)

    pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        try:
            with _guarded(None, request.session):
                value = yield
        except Error:
            # Its value may rest on lost work, so no later test may get it.
            fixturedef.finish(request)
            raise
        _pytest_parts.in_fixture(value, lambda: self._part(request.session))
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        try:
            with _guarded(self._timeout or None, collector.session):
                report = yield
        except Error as error:
            report.outcome, report.longrepr, report.result = "failed", f"relight: {error}", []
        return report


def relight_timeout(seconds: float) -> float | None:
    """Takes the marker's arguments, under its name so that an error about them names it."""
    return checked_timeout(seconds or None)
