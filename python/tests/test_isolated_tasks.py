"""`relight.isolated` on coroutines."""

import asyncio
import time

import gpu
import pytest
from test_isolated import closed_breaker, echo, elsewhere, kinds  # noqa: F401 - one is a fixture.

import relight
from relight import KernelFault, KernelTimeout


async def gathered(*calls):
    return kinds(await asyncio.gather(*calls, return_exceptions=True))


@pytest.mark.parametrize(("bad", "error"), [(gpu.fault, KernelFault), (gpu.hang, KernelTimeout)])
def test_only_the_guilty_coroutine_fails(bad, error):
    running = set()

    @relight.isolated(timeout=0.3)
    async def serve(number):
        running.add(number)
        while len(running) < 4:
            await asyncio.sleep(0.001)
        if number == 2:
            return bad()
        await asyncio.sleep(0.01)
        return echo(number)

    assert asyncio.run(gathered(*map(serve, range(4)))) == [0, 1, error, 3]


@pytest.mark.parametrize("precise", [False, True])
def test_a_busy_loop_fails_exactly_its_bad_calls(precise):
    @relight.isolated(precise=precise)
    async def serve(number):
        out = gpu.Array([0])
        gpu.fault() if number % 8 == 5 else out.put(0, number)
        await asyncio.sleep(0.001 * (number % 3))
        return out.read()[0]

    async def client(first):
        return [(await gathered(serve(number)))[0] for number in range(first, first + 9)]

    clients = asyncio.run(gathered(*map(client, range(0, 36, 9))))
    results = [result for results in clients for result in results]
    assert results == [KernelFault if it % 8 == 5 else it for it in range(36)]


def test_the_loop_runs_while_a_call_waits_for_the_gpu():
    @relight.isolated()
    async def serve():
        gpu.hang(0.5)
        launched.set()

    async def main():
        task = asyncio.create_task(serve())
        await launched.wait()
        assert not task.done()
        await task

    launched = asyncio.Event()
    asyncio.run(main())


def test_a_cancelled_call_ends_at_once_and_its_kernel_is_still_killed():
    runs = []

    @relight.isolated(timeout=0.3)
    async def hang():
        runs.append(gpu.hang())
        launched.set()
        await asyncio.sleep(60)

    @relight.isolated()
    async def serve():
        return echo(7)

    async def main():
        task = asyncio.create_task(hang())
        await launched.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        return await serve()

    launched = asyncio.Event()
    assert asyncio.run(main()) == 7
    assert len(runs) == 1 and gpu.hung_for() < 3.9


def test_calls_that_are_cancelled_anywhere_leave_nothing_behind():
    @relight.isolated()
    async def serve(number):
        await asyncio.sleep(0)
        return gpu.fault() if number % 10 == 0 else echo(number)

    async def main():
        calls = [asyncio.wait_for(serve(it), 0.0002 * it**1.5) for it in range(1, 30)]
        for number, result in enumerate(await gathered(*calls), 1):
            assert result in (asyncio.TimeoutError, KernelFault if number % 10 == 0 else number)

    asyncio.run(main())
    deadline = time.monotonic() + 60
    while relight._turns._running or relight._turns._waiting or relight._block._open:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_task_whose_argument_was_lost_raises():
    @relight.isolated()
    async def serve(argument):
        return argument.read()

    async def main():
        argument = gpu.Array([0])
        assert await serve(argument) == [0]
        gpu.fault()
        argument.put(0, 5)
        return await gathered(serve(argument)), await serve(argument)

    assert asyncio.run(main()) == ([KernelFault], [0])


def test_a_task_that_uses_what_another_thread_lost_raises():
    @relight.isolated()
    async def serve(argument=None):
        await asyncio.sleep(0)
        return (argument or shared).read()

    def lose_work():
        gpu.fault()
        passed.put(0, 5)
        shared.put(0, 5)

    async def main():
        await asyncio.to_thread(lose_work)
        return await gathered(serve(passed), serve())

    passed, shared = gpu.Array([0]), gpu.Array([0])
    gpu.synchronize()
    assert asyncio.run(main()) == [KernelFault, KernelFault]


def test_a_coroutine_can_catch_its_own_fault_and_use_threads():
    inner = relight.isolated()(echo)

    @relight.isolated()
    async def serve():
        with pytest.raises(KernelFault), relight.guard():
            gpu.fault()
        return await asyncio.to_thread(inner, 7)

    assert asyncio.run(serve()) == 7


def test_a_coroutine_behind_a_plain_function_is_refused():
    pytest.raises(TypeError, relight.isolated()(lambda: asyncio.sleep(0))).match("async def")


def test_a_batched_coroutine_finds_its_bad_member():
    @relight.batched()
    async def serve(batch):
        await asyncio.sleep(0)
        return [gpu.fault() if it is None else echo(it) for it in batch]

    results = asyncio.run(gathered(serve([1, None, 3]), serve([4, 5])))
    assert [kinds(it) for it in results] == [[1, KernelFault, 3], [4, 5]]


def test_a_stream_of_a_task_sends_nothing_twice_and_is_closed():
    faults, closed = {2}, []

    @relight.isolated()
    async def count(*, sent=()):
        try:
            for number in range(len(sent), 9):
                if number in faults:
                    faults.clear()
                    elsewhere(gpu.fault)
                await asyncio.sleep(0)
                yield echo(number)
        finally:
            closed.append(len(sent))

    async def main():
        stream = count()
        items = [await anext(stream) for _ in range(4)]
        await stream.aclose()
        return items

    assert asyncio.run(main()) == [0, 1, 2, 3] and closed == [0, 2]
