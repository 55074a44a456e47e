"""A guard around asyncio tasks is told of a recovery only if it may have lost work of its own."""

import asyncio
import contextlib
import sys
import threading

import gpu
import pytest

import relight
from relight import KernelFault, guard


async def at_once():
    gpu.fault()


async def after_a_sleep():
    await asyncio.sleep(0.01)
    gpu.fault()


async def after_a_thread():
    await asyncio.to_thread(threading.Event().wait, 0.01)
    gpu.fault()


async def in_children():
    await asyncio.gather(asyncio.sleep(0), after_a_sleep())


async def catch(work):
    with pytest.raises(KernelFault), guard():
        await work()


@pytest.mark.parametrize("work", [at_once, after_a_sleep, after_a_thread, in_children])
def test_a_fault_that_a_task_catches_leaves_the_guards_around_it_alone(work):
    out, plain = gpu.Array([0, 0]), asyncio.Handle._run

    @guard()
    async def parent():
        out.put(1, 2)
        await asyncio.create_task(catch(work))

    with guard():
        out.put(0, 1)
        asyncio.run(parent())
    assert (out.read(), asyncio.Handle._run) == ([1, 2], plain)


def test_a_fault_that_a_task_does_not_catch_passes_outwards_unchanged():
    with pytest.raises(KernelFault) as raised, guard():
        asyncio.run(guard()(at_once)())
    assert raised.value.__cause__ is None


def test_a_fault_from_before_the_tasks_guard_reaches_the_guard_whose_work_it_was():
    with pytest.raises(KernelFault, match="lost this block's work"), guard():
        gpu.fault()
        asyncio.run(catch(at_once))


def from_a_task(loop):
    async def sibling():
        await asyncio.sleep(0)
        gpu.fault()

    loop.create_task(sibling())


def from_a_timer(loop):
    loop.call_later(0.05, gpu.fault)


def from_a_thread(loop):
    threading.Timer(0.05, loop.call_soon_threadsafe, [gpu.fault]).start()


@pytest.mark.parametrize("start", [from_a_task, from_a_timer, from_a_thread])
def test_work_that_others_queued_while_the_task_paused_is_not_lost_in_silence(start):
    async def main():
        start(asyncio.get_running_loop())
        await catch(lambda: asyncio.sleep(0.3))

    with pytest.raises(KernelFault, match="lost this block's work"), guard():
        asyncio.run(main())


@pytest.mark.skipif(sys.version_info < (3, 12), reason="older versions have no eager tasks")
def test_nor_is_work_of_the_code_that_started_an_eager_task():
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        child = asyncio.create_task(catch(lambda: asyncio.sleep(0.01)))
        gpu.fault()
        await child

    with pytest.raises(KernelFault, match="lost this block's work"), guard():
        asyncio.run(main())


def test_nor_is_work_from_between_two_runs_of_the_loop():
    with (
        contextlib.closing(asyncio.new_event_loop()) as loop,
        pytest.raises(KernelFault, match="lost this block's work"),
        guard(),
    ):
        task = loop.create_task(catch(lambda: asyncio.sleep(0)))
        loop.stop()
        loop.run_forever()
        gpu.fault()
        loop.run_until_complete(task)


def test_a_timeout_around_the_loop_holds_though_a_task_catches_the_kill():
    async def main():
        with contextlib.suppress(relight.KernelTimeout), guard():
            gpu.hang()

    with pytest.raises(relight.KernelTimeout, match="has run out"), guard(timeout=0.2):
        asyncio.run(main())


def test_a_recovery_by_the_only_task_handles_its_fault():
    async def main():
        gpu.fault()
        return relight.recover().outcome

    async def in_company():
        sibling = asyncio.create_task(asyncio.sleep(0))
        await main()
        await sibling

    with guard():
        assert asyncio.run(main()) == "recovered"
    with pytest.raises(KernelFault, match="lost this block's work"), guard():
        asyncio.run(in_company())
