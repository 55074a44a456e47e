"""`relight.isolated` on threads: only the guilty call fails."""

import collections
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gpu
import pytest

import relight
from relight import KernelFault, KernelTimeout, Unavailable


@pytest.fixture(autouse=True)
def closed_breaker():
    relight.set_breaker()
    yield
    relight.set_breaker()


def outcomes(function, *inputs, threads=8):
    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(function, it) for it in inputs]
    return [type(it.exception()) if it.exception() else it.result() for it in futures]


def echo(number):
    out = gpu.Array([0])
    out.put(0, number)
    return out.read()[0]


def elsewhere(work):
    """Runs `work` in a guard on another thread, and gives the exception."""
    return outcomes(lambda _: relight.guard()(work)(), None)[0]


@pytest.mark.parametrize(("bad", "error"), [(gpu.fault, KernelFault), (gpu.hang, KernelTimeout)])
def test_calls_run_side_by_side_and_only_the_guilty_one_fails(bad, error):
    runs, together = collections.Counter(), threading.Barrier(4, timeout=60)

    @relight.isolated(timeout=0.3)
    def serve(number):
        runs[number] += 1
        if runs[number] == 1:
            together.wait()
        if number == 2:
            bad()
        if runs[number] == 1:
            together.wait()
        return echo(number)

    before = relight.health()
    assert outcomes(serve, 0, 1, 2, 3) == [0, 1, error, 3]
    assert [runs[number] for number in (0, 1, 3)] == [2, 2, 2] and runs[2] <= 2
    after = relight.health()
    assert (after.succeeded - before.succeeded, after.blamed - before.blamed) == (3, 1)
    assert after.state == "ready" and after.reruns - before.reruns >= 3


def test_a_certain_culprit_is_blamed_at_once_and_any_guilty_call_has_its_line():
    def bad():
        runs.append(gpu.fault())

    for precise, count in (False, 2), (True, 1):
        runs = []
        fault = pytest.raises(KernelFault, relight.isolated(precise=precise)(bad)).value
        assert len(runs) == count and "bad" in [frame.name for frame in fault.culprit.stack]


def test_the_culprit_tells_apart_calls_that_share_the_gpu():
    runs, together = collections.Counter(), threading.Barrier(3, timeout=60)

    @relight.isolated(precise=True)
    def serve(number):
        runs[number] += 1
        if runs[number] == 1:
            together.wait()
            gpu.fault() if number == 1 else None
            together.wait()
        return echo(number)

    assert outcomes(serve, 0, 1, 2) == [0, KernelFault, 2] and runs == {0: 2, 1: 1, 2: 2}


def test_a_call_answers_for_its_helper_thread():
    runs = []
    serve = relight.isolated()(lambda: runs.append(outcomes(lambda _: gpu.fault(), None)))
    pytest.raises(KernelFault, serve)
    assert len(runs) == 3


def test_a_busy_server_fails_exactly_its_bad_calls():
    @relight.isolated()
    def serve(number):
        if number % 8 == 5:
            gpu.fault()
        time.sleep(0.001)
        return echo(number)

    assert outcomes(serve, *range(64)) == [KernelFault if it % 8 == 5 else it for it in range(64)]


def test_other_exceptions_pass_with_no_rerun():
    runs = []

    @relight.isolated()
    def fail(error):
        """Its documentation."""
        runs.append(error)
        raise error

    for error in ValueError, StopIteration, SystemExit, KeyboardInterrupt:
        pytest.raises(error, fail, error)
    assert len(runs) == 4 and fail.__doc__ == "Its documentation."
    pytest.raises(TypeError, relight.isolated, fail).match("needs parentheses")
    pytest.raises(ValueError, relight.isolated, 0)


def test_a_fault_from_outside_is_not_laid_on_a_lone_call():
    faults = [gpu.fault] * 2

    @relight.isolated()
    def serve():
        if faults:
            assert elsewhere(faults.pop()) is KernelFault
        return echo(7)

    assert serve() == 7


def test_a_fault_that_waits_for_a_call_is_not_laid_on_it():
    outcomes(lambda _: gpu.fault(), None)
    assert relight.isolated()(echo)(7) == 7


def test_a_call_is_not_told_of_a_loss_that_another_thread_has_yet_to_hear_of():
    ready = gpu.Array([7])
    gpu.synchronize()
    with ThreadPoolExecutor(1) as unaware, ThreadPoolExecutor(1) as server:
        server.submit(gpu.bind).result()
        unaware.submit(gpu.fault).result()
        relight.recover()
        assert server.submit(relight.isolated()(ready.read)).result() == [7]


@pytest.mark.parametrize("is_recovered", [False, True])
def test_a_call_whose_argument_was_lost_raises(is_recovered):
    argument, serve = gpu.Array([0]), relight.isolated()(lambda it: it.read())
    gpu.fault()
    argument.put(0, 5)
    if is_recovered:
        outcomes(lambda _: relight.recover(), None)
    assert pytest.raises(KernelFault, serve, argument).value.earlier
    argument.put(0, 6)
    assert serve(argument) == [6]


def lose_work_on(*arrays):
    """Queues a store into each behind a fault, and waits for nothing."""
    gpu.fault()
    for array in arrays:
        array.put(0, 5)


def is_lost_input(future):
    fault = future.exception()
    return isinstance(fault, KernelFault) and fault.earlier and "another thread" in str(fault)


@pytest.mark.parametrize("is_told", [False, True])
def test_each_call_whose_argument_another_thread_lost_raises(is_told):
    serve = relight.isolated()(lambda request: request["input"].read())
    whole, *lost = (gpu.Array([7]) for _ in range(4))
    gpu.synchronize()
    with ThreadPoolExecutor(1) as author, ThreadPoolExecutor(1) as server:
        server.submit(gpu.bind).result()
        author.submit(lose_work_on, *lost).result()
        if is_told:
            assert isinstance(author.submit(gpu.synchronize).exception(), gpu.CudaError)
        assert all(is_lost_input(server.submit(serve, {"input": it})) for it in lost)
        assert server.submit(serve, {"input": whole}).result() == [7]
        if not is_told:
            assert is_lost_input(server.submit(serve, {"input": lost[0]}))
            # An author that never waits is told as it goes on.
            assert isinstance(author.submit(lost[0].put, 0, 6).exception(), gpu.CudaError)
        author.submit(lost[0].put, 0, 6).result()
        assert server.submit(serve, {"input": lost[0]}).result() == [6]


def test_batches_streams_and_closures_notice_another_threads_loss():
    def items(array):
        yield array.read()

    def copied(array):
        copy = gpu.Array([0])
        addresses = map(ctypes.c_uint64, (copy.address, array.address))
        gpu.call("cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(8), None)
        return copy.read()

    calls = [
        lambda it: relight.isolated()(lambda: copied(it))(),
        lambda it: relight.isolated()(lambda: it.put(0, 1))(),
        lambda it: relight.batched()(lambda arrays: [it.read() for it in arrays])([it]),
        lambda it: list(relight.isolated()(items)(it)),
        lambda it: relight.isolated()(lambda: it.read())(),
    ]
    relight.isolated()
    lost = [gpu.Array([7]) for _ in calls]
    gpu.synchronize()
    with ThreadPoolExecutor(1) as author, ThreadPoolExecutor(1) as server:
        server.submit(gpu.bind).result()
        author.submit(lose_work_on, *lost).result()
        assert all(is_lost_input(server.submit(*it)) for it in zip(calls, lost, strict=True))


def test_a_graph_that_uses_what_another_thread_lost_fails_its_call():
    def replay_of(work, array):
        stream = gpu.make("cuStreamCreate", 1)
        gpu.call("cuStreamBeginCapture_v2", stream, 0)
        work(array, stream)
        gpu.call("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_void_p()))
        executable = gpu.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        return relight.isolated()(lambda: gpu.call("cuGraphLaunch", executable, stream))

    def copy(array, stream):
        addresses = map(ctypes.c_uint64, (target.address, array.address))
        gpu.call("cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(8), stream)

    def launch(array, stream):
        array.put(0, 1, stream)

    target, whole, *lost = (gpu.Array([7]) for _ in range(4))
    launch(target, None)
    innocent, *replays = map(replay_of, [launch, launch, copy], [whole, *lost])
    gpu.synchronize()
    with ThreadPoolExecutor(1) as author, ThreadPoolExecutor(1) as server:
        server.submit(gpu.bind).result()
        author.submit(lose_work_on, *lost).result()
        assert all(is_lost_input(server.submit(it)) for it in replays)
        assert server.submit(innocent).exception() is None


def test_a_thread_outside_is_not_told_of_work_that_only_isolated_calls_lost():
    table, faults = gpu.Array([0]), [gpu.fault]

    @relight.isolated()
    def serve(value):
        if faults:
            faults.pop()()
        table.put(0, value)

    assert outcomes(serve, 5) == [None] and table.read() == [5]
    gpu.synchronize()


def test_a_thread_outside_is_told_if_the_stream_lost_other_work_too():
    table, faults = gpu.Array([0]), [lambda: author.submit(lose_work_on, table).result()]

    @relight.isolated()
    def serve(value):
        if faults:
            faults.pop()()
        return echo(value)

    with ThreadPoolExecutor(1) as author:
        assert outcomes(serve, 5) == [5]
        pytest.raises(gpu.CudaError, table.read)


def test_a_result_that_was_seen_to_finish_is_not_lost():
    serve, argument = relight.isolated()(lambda it: it.read()), gpu.Array([0])
    with ThreadPoolExecutor(1) as author:
        author.submit(relight.guard()(argument.put), 0, 5).result()
        author.submit(gpu.fault).result()
        assert serve(argument) == [5]


@pytest.mark.parametrize("precise", [False, True])
def test_an_inner_guard_keeps_only_a_fault_of_its_own(precise):
    runs, together = collections.Counter(), threading.Barrier(2, timeout=60)

    @relight.isolated(precise=precise)
    def judge(is_bad):
        runs[is_bad] += 1
        try:
            with relight.guard():
                if runs[is_bad] == 1:
                    together.wait()
                if is_bad:
                    gpu.fault()
                if runs[is_bad] == 1:
                    together.wait()
        except KernelFault:
            return "fault"
        return "right"

    assert outcomes(judge, True, False) == ["fault", "right"]


def test_calls_nest_on_a_thread_and_through_a_helper():
    inner, faults = relight.isolated()(echo), [gpu.fault]

    @relight.isolated()
    def outer():
        if faults:
            elsewhere(faults.pop())
        return inner(1), outcomes(inner, 2)[0]

    assert outer() == (1, 2)
    pytest.raises(KernelFault, relight.isolated()(relight.isolated()(gpu.fault)))


def test_reruns_are_bounded():
    runs, may_leave, has_entered = [], threading.Event(), threading.Event()

    @relight.isolated()
    def linger():
        has_entered.set()
        may_leave.wait(60)

    @relight.isolated()
    def suffer():
        runs.append(elsewhere(gpu.fault))

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(relight._calls.Call, "_patience", lambda _: 0.01)
        lingering = pool.submit(linger)
        has_entered.wait(60)
        try:
            refusal = pytest.raises(Unavailable, suffer)
        finally:
            may_leave.set()
        lingering.result()
    assert len(runs) == 7 and isinstance(refusal.value.__cause__, KernelFault)


def test_nothing_is_run_again_on_a_protected_tensor_that_has_changed():
    weights, runs = gpu.Array([1]), []
    relight.protect(weights=weights)

    @relight.isolated()
    def serve():
        runs.append(elsewhere(lambda: (weights.put(0, 2), gpu.synchronize(), gpu.fault())))

    assert pytest.raises(KernelFault, serve).value.report.changed == ("weights",)
    assert len(runs) == 1


def test_the_timeout_of_a_guard_around_the_call_ends_it():
    runs = []
    with pytest.raises(KernelTimeout), relight.guard(timeout=0.1):
        relight.isolated()(lambda: runs.append(gpu.hang()))()
    assert len(runs) == 1


def test_a_storm_opens_the_breaker_until_it_has_cooled_down(monkeypatch):
    good, bad = relight.isolated()(echo), relight.isolated()(gpu.fault)
    relight.set_breaker(faults=2, cool_down=1000)
    for _ in range(3):
        assert good(1) == 1
        pytest.raises(KernelFault, bad)
    assert relight.health().state == "ready"
    pytest.raises(KernelFault, bad)
    assert relight.health().state == "unavailable" and "by 2" in relight.health().reason
    pytest.raises(Unavailable, good, 1).match("retry in")
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 1000)
    assert (good(1), relight.health().state) == (1, "ready")
    pytest.raises(ValueError, relight.set_breaker, faults=0)


class Batcher:
    def __init__(self):
        self.batches = []

    @relight.batched(timeout=0.3)
    def serve(self, batch, offset=0):
        self.batches.append(list(batch))
        for member in batch:
            {-1: gpu.fault, -2: gpu.hang}.get(member, gpu.bind)()
        return [echo(abs(member) + offset) for member in batch]


def kinds(results):
    return [type(it) if isinstance(it, Exception) else it for it in results]


def test_a_batch_finds_its_bad_members():
    batcher = Batcher()
    assert batcher.serve([1, 2], offset=10) == [11, 12] and batcher.serve([]) == []
    assert batcher.batches == [[1, 2], []]
    assert kinds(batcher.serve((1, -1, 3, -2, 5))) == [1, KernelFault, 3, KernelTimeout, 5]
    assert kinds(batcher.serve([-1])) == [KernelFault]


def test_a_large_batch_takes_few_faults():
    batcher = Batcher()
    assert kinds(batcher.serve([*range(99), -1, 100])) == [*range(99), KernelFault, 100]
    assert sum(-1 in batch for batch in batcher.batches) == 3


def test_a_batch_that_faults_only_as_a_whole_loses_no_member():
    @relight.batched()
    def serve(batch):
        if len(batch) > 2:
            gpu.fault()
        return [echo(it) for it in batch]

    assert serve([1, 2, 3]) == [1, 2, 3]


def test_the_breaker_ends_the_search_of_a_batch():
    relight.set_breaker(faults=2)
    assert kinds(Batcher().serve([1, -1, -1, -1, 5])) == [1, *[KernelFault] * 2, *[Unavailable] * 2]


def test_a_batched_function_that_is_misused_says_so():
    serve = relight.batched()(lambda batch: [1])
    pytest.raises(ValueError, serve, [1, 2]).match("1 results for a batch of 2")
    pytest.raises(TypeError, serve, {"a": [1]}).match("is a dict")


def test_a_stream_goes_on_from_its_last_item():
    starts, faults = [], {2, 4}

    @relight.isolated()
    def count(end, *, sent=()):
        starts.append(len(sent))
        for number in range(len(sent), end):
            if number in faults:
                faults.remove(number)
                elsewhere(gpu.fault)
            yield echo(number)

    assert list(count(6)) == [*range(6)] and starts == [0, 2, 4]


def test_a_stream_starts_again_after_a_fault_between_its_items():
    @relight.isolated()
    def count():
        caches.append(cache := gpu.Array([10]))
        for number in range(3):
            yield {"token": [cache.read()[0] + number]}

    caches, stream = [], count()
    first = next(stream)
    elsewhere(lambda: (caches[0].put(0, 99), gpu.synchronize(), gpu.fault()))
    assert [it["token"][0] for it in (first, *stream)] == [10, 11, 12]


def test_a_stream_hides_no_loss_of_its_readers_own_work():
    stream = relight.isolated()(lambda: (yield from range(3)))()
    assert next(stream) == 0
    gpu.fault()
    assert pytest.raises(KernelFault, next, stream).value.earlier


def test_a_stream_that_cannot_be_repeated_says_so():
    numbers = iter(range(100))
    stream = relight.isolated()(lambda: (yield from map(echo, numbers)))()
    assert next(stream) == 0
    elsewhere(gpu.fault)
    pytest.raises(relight.Error, next, stream).match("item 0 .* was different")


def test_a_guilty_stream_fails_after_its_good_items():
    @relight.isolated()
    def count():
        yield from (1, 2)
        yield gpu.fault()

    items = []
    with pytest.raises(KernelFault):
        items.extend(count())
    assert items == [1, 2]
