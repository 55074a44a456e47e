"""Precise mode: the one launch, its Python line, and whose it was."""

import asyncio
import ctypes
import pickle
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import gpu
import pytest

import relight
from relight import KernelFault, KernelTimeout


def lines_of(culprit):
    return [frame.line for frame in culprit.stack]


def test_the_exception_shows_the_line_of_the_one_launch():
    table = gpu.Array([0, 0])
    relight.protect(table=table)
    with pytest.raises(KernelFault) as raised, relight.guard(precise=True):
        for turn in range(40):
            gpu.scratch().put(0, turn)
            if turn == 30:
                gpu.launch("work_put", table.address + (1 << 36), table.address + 8)
    fault = pickle.loads(pickle.dumps(raised.value))
    line = 'gpu.launch("work_put", table.address + (1 << 36), table.address + 8)'
    assert (fault.culprit.kernel, fault.suspects) == ("work_put", ("work_put",))
    assert isinstance(fault.culprit.stack, traceback.StackSummary)
    assert line in lines_of(fault.culprit)
    assert line in str(fault)
    assert "looks wild" in fault.culprit.arguments[0]
    assert fault.culprit.arguments[1].endswith("at byte 8 of the tensor table")
    assert fault.report.assertion is None
    assert "precise" not in str(fault).replace(__file__, "")


def test_the_stack_is_the_one_that_python_gives():
    class Größe:
        def __init__(self):
            self.stack = next(traceback.extract_stack() for _ in [0] if not gpu.fault())

    with pytest.raises(KernelFault) as raised, relight.guard(precise=True):
        expected = Größe().stack
    assert [tuple(it) for it in raised.value.culprit.stack[:-3]] == [tuple(it) for it in expected]


def test_code_that_has_been_freed_lends_no_line_to_later_code():
    for blank in range(4):
        with pytest.raises(KernelFault) as raised, relight.guard(precise=True):
            exec("\n" * blank + "gpu.fault()")  # noqa: S102
        *_, frame = [it for it in raised.value.culprit.stack if it.filename == "<string>"]
        assert frame.lineno == blank + 1


def test_without_it_the_message_says_how_to_get_it():
    array = gpu.Array([0])
    with relight.guard(precise=True):
        array.put(0, 1)
    with pytest.raises(KernelFault, match=r"guard\(precise=True\)") as raised, relight.guard():
        array.put(0, 1)
        gpu.fault()
    assert raised.value.culprit is None
    assert raised.value.suspects == ("work_put", "fault_illegal_address")


def test_an_assertion_is_printed_once_and_is_in_the_report(capfd):
    words = (ctypes.c_uint64 * 2)()
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(words), ctypes.addressof(words))
    for _ in range(2):
        with pytest.raises(KernelFault, match="device-side assert") as raised, relight.guard():
            kernel = gpu.kernel("fault_assert")
            gpu.call("cuLaunchKernel", kernel, 1, 1, 1, 32, 1, 1, 0, None, arguments, None)
        assertion = raised.value.report.assertion
        assert assertion.startswith("Assertion `deliberate` failed at ")
        assert assertion.endswith(":1, in block [0, 0, 0], thread [0, 0, 0] and 31 more.")
        assert capfd.readouterr().err.count("Assertion `deliberate` failed") == 1


def test_a_kernel_of_a_graph_has_the_lines_of_its_replay_and_its_capture():
    array, stream, graph = gpu.Array([0]), gpu.make("cuStreamCreate", 1), ctypes.c_void_p()
    array.put(0, 0)
    with relight.guard(precise=True):
        gpu.call("cuStreamBeginCapture_v2", stream, 0)
        array.put(0, 1, stream)
        array.put(1 << 36, 2, stream)
        array.put(0, 3, stream)
        gpu.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    executable = gpu.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
    gpu.call("cuGraphDestroy", graph)
    with pytest.raises(KernelFault) as raised, relight.guard(precise=True):
        gpu.call("cuGraphLaunch", executable, stream)
    gpu.call("cuGraphExecDestroy", executable)
    culprit = raised.value.culprit
    assert 'gpu.call("cuGraphLaunch", executable, stream)' in lines_of(culprit)
    assert "array.put(1 << 36, 2, stream)" in [frame.line for frame in culprit.capture_stack]
    assert (culprit.in_graph, array.read()) == (True, [1])


def test_a_hung_kernel_is_named():
    gpu.scratch().put(0, 1)
    with pytest.raises(KernelTimeout) as raised, relight.guard(timeout=0.6, precise=True):
        gpu.hang()
        gpu.scratch().put(1, 1)
    assert "gpu.hang()" in lines_of(raised.value.culprit)
    assert "1 later launch never ran, beginning with work_put." in str(raised.value)


def test_each_thread_knows_whether_the_culprit_was_its_own():
    array, together = gpu.Array([0]), threading.Barrier(3, timeout=60)

    def work(number):
        with pytest.raises(KernelFault) as raised, relight.guard(precise=True):
            together.wait()
            try:
                array.put(1 << 36 if number == 1 else 0, 1)
            finally:
                together.wait()
        return raised.value._is_own

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [False, True, False]


def test_so_does_each_task():
    array = gpu.Array([0])

    async def work(number):
        with pytest.raises(KernelFault) as raised, relight.guard(precise=True):
            await asyncio.sleep(0)
            array.put(1 << 36 if number == 1 else 0, 1)
            await asyncio.sleep(0)
        return raised.value._is_own

    async def main():
        return await asyncio.gather(*map(work, range(3)))

    assert asyncio.run(main()) == [False, True, False]


def test_a_precise_run_explains_a_fault_that_nobody_recovers_from(python):
    program = """
        import os, gpu
        os.dup2(1, 2)
        def my_function():
            gpu.fault()
        my_function()
        gpu.driver().cuCtxSynchronize()
    """
    said = python(program, sys.executable, "-m", "relight", "run", "--precise", "--")
    assert "culprit: fault_illegal_address" in said
    assert "from my_function at <string>:5" in said
