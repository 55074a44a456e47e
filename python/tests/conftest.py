"""These tests run the installed package, on a GPU or on the library in RELIGHT_DRIVER."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import gpu
import pytest

import relight

pytest_plugins = ["pytester", "samples"]


def pytest_sessionstart():
    # A shell starts a background job with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        # The programs that tests start must find the drop-in by themselves.
        with mock.patch.dict(os.environ):
            gpu.bind()
    except gpu.CudaError:
        pytest.exit("there is no GPU; name librelight_sim_driver.so in RELIGHT_DRIVER")


def pytest_report_header():
    return "driver: simulated" if gpu.is_simulated() else "driver: real"


@pytest.fixture(autouse=True)
def leaves_no_fault(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    gpu.bind()
    yield
    relight.unprotect()
    assert relight.recover().outcome == "nothing-wrong"
    # A lost kernel may have named it, which a later test's isolated call would be told of.
    gpu.scratch().zero_()
    # This thread may be told here of work that the test's other threads lost.
    with contextlib.suppress(gpu.CudaError):
        gpu.synchronize()
    gpu.synchronize()


@pytest.fixture
def python():
    """Runs a program in a new process, and gives what it printed."""

    def run(program, *before, **environment):
        command = [*before, sys.executable, "-c", textwrap.dedent(program)]
        environment = os.environ | environment
        return subprocess.check_output(command, text=True, env=environment, timeout=120).strip()

    return run


@pytest.fixture
def simulator():
    """The path of the simulator's library, for a test that hardware must not run."""
    if not gpu.is_simulated():
        pytest.skip("it needs the simulator")
    return os.environ["RELIGHT_DRIVER"]
