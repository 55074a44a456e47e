"""The options of relight's pytest plug-in. Without one of them, it does nothing.

pytest loads this module in every run, whatever its version. So it uses only what old versions have,
and stands outside the package, which a project may hide with a `relight` module of its own.
"""

from __future__ import annotations

import argparse

import pytest

_DEFAULT_TIMEOUT = 300.0
_OLDEST_PYTEST = 8


def seconds(text: str) -> float:
    from relight._guard import checked_timeout

    number = float(text)
    checked_timeout(number or None)
    return number


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("relight")
    group.addoption(
        "--relight",
        action="store_true",
        help="recover after a test faults or hangs the GPU, so that it fails alone",
    )
    group.addoption(
        "--relight-timeout",
        type=seconds,
        metavar="SECONDS",
        help="how long a test may wait for the GPU, or 0 for no limit; implies --relight "
        f"(default: {_DEFAULT_TIMEOUT:g})",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest.py may import a framework.
    _enable_for(early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "relight_timeout(seconds): how long this test may wait for the GPU"
    )
    if _enable_for(config.option):
        from relight._pytest_guards import Guards

        timeout = config.option.relight_timeout
        config.pluginmanager.register(Guards(_DEFAULT_TIMEOUT if timeout is None else timeout))


def _enable_for(options: argparse.Namespace) -> bool:
    if not options.relight and options.relight_timeout is None:
        return False
    if getattr(pytest, "version_tuple", (0,))[0] < _OLDEST_PYTEST:
        raise pytest.UsageError(
            f"--relight needs pytest {_OLDEST_PYTEST} or later, and this is {pytest.__version__}. "
            "Upgrade pytest, or leave the option out."
        )
    from relight import Error, enable

    try:
        enable()
    except Error as error:
        raise pytest.UsageError(
            f"--relight: {error}. For pytest, that is `python -m relight run -- pytest --relight`."
        ) from None
    return True
