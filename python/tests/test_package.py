import importlib.metadata
import subprocess
import sys
from pathlib import Path

import gpu
import pytest

import relight

COMMAND = sys.executable, "-m", "relight"
SURVIVE = """
    import gpu, relight
    kept = gpu.Array([7])
    gpu.fault()
    print(relight.recover().outcome, kept.read())
"""


def test_importing_does_nothing(python):
    program = """
        import os, signal, sys
        def state():
            return dict(os.environ), os.listdir("/proc/self/task"), signal.getsignal(2)
        before = state()
        import relight, relight.triton
        print(state() == before, "relight_dropin" in open("/proc/self/maps").read())
        print({"torch", "triton", "pytest", "IPython"} & set(sys.modules))
    """
    assert python(program) == "True False\nset()"


def test_the_package_is_typed_and_needs_nothing():
    assert all("extra ==" in it for it in importlib.metadata.requires("relight"))
    assert Path(relight.__file__).with_name("py.typed").is_file()


def test_enabling_too_late_says_what_to_do(python, simulator):
    program = f"""
        import ctypes, relight
        ctypes.CDLL({simulator!r})
        for attempt in relight.enable, relight.recover, relight.guard().__enter__:
            try:
                attempt()
            except relight.Error as error:
                print("relight run" in str(error) and "before `import torch`" in str(error))
    """
    assert python(program).split() == ["True"] * 3


def test_it_works_enabled_and_under_the_command(python):
    assert python(SURVIVE) == python(SURVIVE, *COMMAND, "run", "--") == "recovered [7]"


def test_a_child_of_a_program_that_enables_it_has_the_drop_in(python):
    program = """
        import relight, subprocess, sys
        relight.enable()
        child = "import ctypes; print(hasattr(ctypes.CDLL('libcuda.so.1'), 'relight_recover'))"
        subprocess.run([sys.executable, "-c", child], check=True)
    """
    assert python(program) == "True"


@pytest.mark.parametrize("seen", ["never", "in a launch", "in a wait"])
def test_a_recovery_fails_just_when_jax_is_dead(python, seen):
    pytest.importorskip("jax")
    if gpu.is_simulated():
        pytest.skip("JAX needs a GPU")
    program = f"""
        import contextlib, gpu, relight
        relight.enable()
        import jax
        matrix = jax.numpy.ones((8192, 8192))
        square = jax.jit(lambda it: it @ it / 8192)
        square(matrix).block_until_ready()
        gpu.bind()
        with contextlib.suppress(RuntimeError):
            result = matrix
            for _ in range(20 * ({seen!r} == "in a wait")):
                result = square(result)
            gpu.fault()
            if {seen!r} == "in a launch":
                result = square(result)
            result.block_until_ready()
        try:
            is_told = relight.recover().outcome != "recovered"
        except relight.RecoveryError as error:
            is_told = "JAX has seen the fault" in str(error)
        try:
            works = float(square(matrix)[0, 0]) == 1
        except (RuntimeError, ValueError):
            works = False
        print(is_told, works)
    """
    outcome = python(program, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    print(outcome)
    assert outcome == "False True" or (outcome == "True False" and seen != "never")


def test_the_command_leaves_signals_and_the_status_to_the_program():
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert subprocess.check_output([*COMMAND, "run", *ignored]) == subprocess.check_output(ignored)
    assert subprocess.call([*COMMAND, "run", "sh", "-c", "exit 3"]) == 3


def test_without_a_gpu_a_guard_passes_and_recover_says_why(python):
    program = """
        import gpu, relight
        with relight.guard(timeout=1):
            print(gpu.driver().cuInit(0) != 0)
        try:
            relight.recover()
        except relight.RecoveryError as error:
            print(error.report.outcome, "/no/such" in str(error))
    """
    assert python(program, RELIGHT_DRIVER="/no/such/libcuda.so.1") == "True\nunavailable True"


def test_a_timeout_holds_when_cuda_starts_within_the_block_of_a_forked_child(python):
    program = """
        import os, gpu, relight
        with relight.guard(timeout=60):
            pass
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        try:
            with relight.guard(timeout=0.2):
                gpu.hang()
        except relight.KernelTimeout as timeout:
            print(*timeout.suspects)
    """
    assert python(program) == "fault_hang"


def test_a_child_forked_within_a_guard_can_leave_it(python):
    program = """
        import os, gpu, relight
        with relight.guard(timeout=60):
            gpu.hang(0.1)
            child = os.fork()
        if not child:
            os._exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(program) == "7"
