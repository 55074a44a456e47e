import asyncio
import contextlib
import ctypes
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gpu
import pytest

import relight
from relight import KernelFault, KernelTimeout, guard


def test_a_fault_is_raised_at_the_end_and_memory_is_kept():
    kept = gpu.Array([1, 2])
    with (
        pytest.raises(KernelFault, match=": fault_illegal_address") as raised,
        guard(),
    ):
        gpu.fault()
    fault = raised.value
    assert (fault.suspects, fault.report.code) == (("fault_illegal_address",), 700)
    assert (fault.__cause__, fault.earlier, kept.read()) == (None, False, [1, 2])
    assert ("simulated" in str(fault)) == gpu.is_simulated()
    copy = pickle.loads(pickle.dumps(fault))
    assert (type(copy), str(copy), copy.report) == (KernelFault, str(fault), fault.report)


def test_the_frameworks_error_is_the_cause():
    with pytest.raises(KernelFault) as raised, guard():
        gpu.fault()
        gpu.synchronize()
    assert repr(raised.value.__cause__) == "CudaError(700)"


@pytest.mark.parametrize("error", [ValueError(), gpu.CudaError(2), SystemExit(0)])
def test_other_exceptions_pass_unless_they_would_hide_a_fault(error):
    with pytest.raises(type(error)) as raised, guard():
        raise error
    assert raised.value is error
    with pytest.raises(KernelFault) as raised, guard():
        gpu.fault()
        raise error
    assert raised.value.__cause__ is error


def test_a_swallowed_error_is_still_raised():
    with pytest.raises(KernelFault), guard():
        gpu.fault()
        with contextlib.suppress(gpu.CudaError):
            gpu.synchronize()


def poll():
    while gpu.driver().cuStreamQuery(None) == 600:
        time.sleep(0.05)


@pytest.mark.parametrize("wait", [lambda: None, gpu.synchronize, gpu.hung_for, poll])
def test_a_timeout_kills_however_the_block_waits(wait):
    with pytest.raises(KernelTimeout, match="timeout of 0.2 s") as raised, guard(timeout=0.2):
        gpu.hang()
        wait()
    assert raised.value.suspects == ("fault_hang",)
    assert 0.1 < gpu.hung_for() < 3.9


def test_a_timeout_counts_all_waits_together():
    with pytest.raises(KernelTimeout), guard(timeout=0.3):
        for _ in range(100):
            gpu.hang(0.1)
            gpu.synchronize()


def test_a_timeout_counts_neither_the_cpu_nor_earlier_work():
    out = gpu.Array([0])
    gpu.hang(0.6)
    with guard(timeout=0.2):
        time.sleep(0.4)
        out.put(0, 7)
    assert (out.read(), gpu.hung_for() > 0.5) == ([7], True)


def test_an_earlier_fault_keeps_the_block_from_running():
    gpu.fault()
    with pytest.raises(KernelFault, match="before this guard") as raised, guard():
        pytest.fail("the block ran")
    assert raised.value.earlier


def test_an_inner_fault_that_is_handled_leaves_the_outer_guard_alone():
    out = gpu.Array([0, 0])
    with guard(timeout=60):
        out.put(0, 1)
        with pytest.raises(KernelFault), guard():
            gpu.fault()
        with pytest.raises(KernelTimeout), guard(timeout=0.1):
            gpu.hang()
        out.put(1, 2)
    assert out.read() == [1, 2]


def test_an_inner_fault_passes_outwards_unchanged():
    with pytest.raises(KernelFault) as raised, guard(), guard():
        gpu.fault()
    assert raised.value.__cause__ is None


def test_the_outer_guard_raises_for_its_work_though_an_inner_one_found_the_fault():
    with pytest.raises(KernelFault, match="Work of this block was lost"), guard():
        gpu.fault()
        with contextlib.suppress(KernelFault), guard():
            pass


def test_an_outer_timeout_holds_though_inner_ones_are_caught():
    launched = 0
    with pytest.raises(KernelTimeout, match="timeout=0.2 has run out"), guard(timeout=0.2):
        for _ in range(3):
            with contextlib.suppress(KernelTimeout), guard(timeout=60):
                launched += 1
                gpu.hang()
    assert launched == 1


def test_a_recovery_within_the_block_handles_its_fault():
    with guard():
        gpu.fault()
        report = relight.recover()
    assert (report.outcome, report.suspects) == ("recovered", ("fault_illegal_address",))
    assert relight.recover(force=True).code is None


def test_a_decorated_function_can_recur_and_be_a_coroutine():
    @guard(timeout=60)
    def descend(depth):
        """Faults at the bottom."""
        return descend(depth - 1) if depth else gpu.fault()

    @guard()
    async def later():
        await asyncio.sleep(0)
        gpu.fault()

    assert descend.__doc__ == "Faults at the bottom."
    assert guard()(lambda x, y: x + y)(1, y=2) == 3
    pytest.raises(KernelFault, descend, 3)
    pytest.raises(KernelFault, asyncio.run, later())


def test_another_threads_guard_is_told_of_a_recovery():
    is_inside, has_recovered = threading.Event(), threading.Event()

    @guard()
    def bystander():
        is_inside.set()
        has_recovered.wait()

    with ThreadPoolExecutor() as pool:
        result = pool.submit(bystander)
        is_inside.wait()
        gpu.fault()
        relight.recover()
        has_recovered.set()
    pytest.raises(KernelFault, result.result).match("Another thread")


def test_a_guard_is_told_of_a_recovery_by_a_task_that_it_started():
    async def child():
        with contextlib.suppress(KernelFault), guard():
            await asyncio.sleep(0)

    @guard()
    async def parent():
        task = asyncio.create_task(child())
        await asyncio.sleep(0)
        gpu.fault()
        await task

    pytest.raises(KernelFault, asyncio.run, parent()).match("Another thread or task")


def test_work_lost_to_a_recovery_from_c_is_no_success():
    with pytest.raises(KernelFault, match="another thread's recovery"), guard():
        gpu.fault()
        with ThreadPoolExecutor() as pool:
            assert pool.submit(gpu.driver().relight_recover).result() == 0


def test_a_wait_does_not_hold_the_gil():
    # Only the other thread's kill ends this wait early, and that thread needs the GIL.
    with pytest.raises(KernelTimeout), guard():
        gpu.hang()
        (killer := threading.Timer(0.2, gpu.driver().relight_kill)).start()
    killer.join()
    assert gpu.hung_for() < 3.9


def test_a_guard_does_not_spoil_a_capture_and_still_waits_for_other_streams():
    captured, other = (gpu.make("cuStreamCreate", 1) for _ in range(2))
    out = gpu.Array([0])
    out.put(0, 0)
    gpu.hang(0)
    gpu.synchronize()
    gpu.call("cuStreamBeginCapture_v2", captured, 1)
    with guard(timeout=60):
        out.put(0, 1, stream=captured)
        gpu.hang(0.2, stream=other)
    gpu.call("cuStreamEndCapture", captured, ctypes.byref(graph := ctypes.c_void_p()))
    gpu.call("cuStreamQuery", other)
    gpu.call("cuGraphDestroy", graph)
    assert out.read() == [0]


def test_a_guard_goes_on_waiting_when_another_thread_ends_its_capture():
    captured, other = (gpu.make("cuStreamCreate", 1) for _ in range(2))
    relaxed, graph = 2, ctypes.c_void_p()
    gpu.hang(0)
    gpu.synchronize()
    gpu.call("cuStreamBeginCapture_v2", captured, relaxed)

    def end_capture():
        gpu.bind()
        gpu.call("cuStreamEndCapture", captured, ctypes.byref(graph))

    ender = threading.Timer(0.2, end_capture)
    with guard():
        gpu.hang(1, stream=other)
        ender.start()
    status = gpu.driver().cuStreamQuery(other)
    ender.join()
    gpu.call("cuGraphDestroy", graph)
    assert status == 0


def test_a_refused_recovery_names_the_next_step(simulator):
    managed = gpu.make("cuMemAllocManaged", ctypes.c_size_t(8), 1)
    with pytest.raises(relight.RecoveryError, match="accept_loss=True") as raised, guard():
        gpu.fault()
    assert raised.value.report.outcome == "refused"
    assert "Lost: managed memory" in str(relight.recover(accept_loss=True))
    gpu.call("cuMemFree_v2", managed)


@pytest.mark.parametrize(
    ("misuse", "kind", "advice"),
    [
        (lambda: guard(0), ValueError, "more than 0"),
        (lambda: guard(-1), ValueError, "more than 0"),
        (lambda: guard(float("nan")), ValueError, "more than 0"),
        (lambda: guard("1"), TypeError, "number of seconds"),
        (lambda: guard(print), TypeError, "parentheses"),
        (lambda: guard()(lambda: (yield)), TypeError, "generator"),
    ],
)
def test_misuse_is_refused(misuse, kind, advice):
    pytest.raises(kind, misuse).match(advice)


@pytest.mark.parametrize("timeout", [float("inf"), 1e300, 1e15, 10**400])
def test_a_huge_timeout_is_no_limit(timeout):
    with guard(timeout):
        gpu.hang(0.1)
    assert gpu.hung_for() > 0.05
