"""Transactions in one process. On a GPU this causes about 60 faults and 2 kills."""

import collections
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import relight

pytest.importorskip("torch")

import numpy
import torch
import training
from training import DEVICE, IS_REAL, Loop, digest, fault, loader

from relight.torch import _copy, _gather, transaction

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/training/train.py"
needs_gpu = pytest.mark.skipif(not IS_REAL, reason="it needs a GPU")


def small():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def fail_after(change, *subjects, **options):
    """Runs `change` in a transaction that then fails, with no need of a fault."""

    @transaction(*subjects, **options)
    def step():
        change()
        raise KeyError("the step's own")

    with pytest.raises(KeyError, match="the step's own"):
        step()


@pytest.mark.parametrize(
    "options",
    [{"foreach": True}, {"fused": True}, {"accumulate": 3}],
    ids=lambda options: next(iter(options)),
)
def test_bad_batches_leave_no_trace(options):
    expected = Loop(**options).train(loader(7))
    loop = Loop(**options)
    assert loop.train(loader(7, bad=[0, 5]), loop.transaction()) == expected
    assert len(loop.faults) == 2 and all(it.culprit for it in loop.faults)


@needs_gpu
def test_a_bad_batch_that_meets_the_libraries_first_calls_leaves_no_trace(python):
    """Each run has a process of its own, since libraries keep what they choose at a first call."""
    program = """
        from training import WORDS, Loop, loader
        loop, batches = Loop(), [*loader(3)]
        bad = [batches[0] | {{name: batches[0][name] + WORDS}} for name in {}]
        print(loop.train(bad + batches, loop.transaction()), len(loop.faults) == len(bad))
    """
    runs = [program.format(bad) for bad in ([], ["labels"], ["input_ids"])]
    with ThreadPoolExecutor() as threads:
        expected, *others = threads.map(python, runs)
    assert others == [expected] * 2 and expected.endswith("True")


def test_a_passing_fault_costs_nothing_in_any_phase(caplog):
    expected = Loop().train(loader(6))
    loop = Loop()
    phases = "update", "start", "forward", "backward", "unscaled", "end"
    waiting = [loop.once(phase, at) for at, phase in enumerate(phases)]
    assert loop.train(loader(6), loop.transaction()) == expected
    assert not loop.faults and not any(waiting)
    assert caplog.text.count("was undone, and runs again") == len(phases)


def test_a_hang_is_undone_too():
    batches = [*loader(2)]
    expected = Loop().train(batches[:1])
    loop = Loop()
    loop.at = lambda phase: (phase, loop.trained) == ("update", 1) and training.hang()
    assert loop.train(batches, loop.transaction(timeout=0.5)) == expected
    assert [type(it) for it in loop.faults] == [relight.KernelTimeout]


@pytest.mark.parametrize("on_host", [False, True], ids=["device", "host"])
def test_a_stray_store_into_the_state_is_undone(on_host, monkeypatch):
    def scribble():
        for weight, state in loop.optimizer.state.items():
            for tensor in weight.data, weight.grad, state["exp_avg"]:
                tensor.fill_(7)
        training.wait()
        fault()

    # Tensors are then spread over several chunks.
    monkeypatch.setattr(_copy, "_CHUNK_BYTES", 2048)
    monkeypatch.setattr(_copy, "_HOST_CHUNK_BYTES", 2048)
    expected = Loop(accumulate=2).train(loader(4))
    loop = Loop(accumulate=2)
    loop.once("forward", 3, scribble)
    assert loop.train(loader(4), loop.transaction(on_host=on_host)) == expected


@pytest.mark.parametrize("hits_weights", [False, True], ids=["copy", "both"])
def test_a_stray_store_into_the_copy_is_never_trained_on(hits_weights, monkeypatch):
    def scribble():
        for buffer in buffers:
            buffer.zero_()
        if hits_weights:
            loop.model.head.bias.data.zero_()
        training.wait()
        fault()

    def zeros(*arguments, make=_copy._zeros):
        buffers.append(make(*arguments))
        return buffers[-1]

    expected, buffers = Loop().train(loader(1)), []
    monkeypatch.setattr(_copy, "_zeros", zeros)
    loop = Loop()
    loop.once("start", 0, scribble)
    if not hits_weights:
        loop.once("start", 0, training.wait)
        assert loop.train(loader(1), loop.transaction()) == expected
        return
    step = loop.transaction()
    for _ in range(2):
        with pytest.raises(relight.Error, match="cannot be restored.*stray store"):
            loop.train(loader(1), step)
    assert not loop.faults


@pytest.mark.parametrize("odd_one", [None, "unaligned", "spaced", "conjugate"])
def test_later_steps_restore_tensors_of_any_size_and_layout(odd_one):
    @transaction(*small(), state := [])
    def step(fails):
        for tensor in state:
            tensor.add_(1)
        if fails:
            raise KeyError("the step's own")

    tile = _gather._TILE_BYTES
    sizes = 1, 7, 15, 16, 17, 4099, tile - 1, tile, tile + 9, 3 * tile + 16
    state += [torch.randint(200, (size,), dtype=torch.uint8, device=DEVICE) for size in sizes]
    state += [torch.rand((), device=DEVICE), torch.rand(5, 7, device=DEVICE).T]
    if odd_one == "conjugate":
        state.append(torch.rand(3, dtype=torch.complex64, device=DEVICE).conj())
    elif odd_one:
        state.append(torch.rand(99, device=DEVICE)[1:] if odd_one == "unaligned" else state[5][::2])
    for _ in range(3):
        step(fails=False)
        before = [it.clone() for it in state]
        pytest.raises(KeyError, step, fails=True)
        assert all(map(torch.equal, state, before))


def test_state_that_is_offloaded_between_steps_is_copied_from_its_new_memory():
    @transaction(*small(), state := torch.zeros(1 << 20, device=DEVICE))
    def step(fails):
        state.add_(1)
        if fails:
            raise KeyError("the step's own")

    step(fails=False), step(fails=False)
    state.untyped_storage().resize_(0)
    in_its_place = torch.full_like(state, 7)
    state.untyped_storage().resize_(state.nbytes)
    state.fill_(3)
    pytest.raises(KeyError, step, fails=True)
    assert state.eq(3).all() and in_its_place.eq(7).all()


@needs_gpu
def test_a_stray_store_between_steps_does_not_spoil_the_next_copy(monkeypatch):
    def run(gather, own=_gather.Gather.run):
        gathers.add(gather)
        return own(gather)

    batches, gathers = [*loader(5)], set()
    expected = Loop().train(batches)
    monkeypatch.setattr(_gather.Gather, "run", run)
    loop = Loop()
    step = loop.transaction()
    loop.train(batches[:4], step)
    with pytest.raises(relight.KernelFault), relight.guard():
        for gather in gathers:
            gather._tiles_on_gpu.zero_(), gather._buffer.fill_(7)
        fault()
    loop.once("update", 4)
    assert gathers and loop.train(batches[4:], step) == expected


def test_a_compiled_step_is_undone():
    def run(bad):
        backend = "inductor" if IS_REAL else "aot_eager"
        loop = Loop(lambda model: torch.compile(model, backend=backend))
        return loop.train(loader(3, bad), torch.compile(loop.transaction(), backend="eager"))

    torch.use_deterministic_algorithms(True)
    try:
        assert run([0, 2]) == run([])
    finally:
        torch.use_deterministic_algorithms(False)


def test_several_optimizers_and_other_objects_are_restored():
    class Average:
        def __init__(self):
            self.count, self.sum = 0, torch.zeros(8, device=DEVICE)

        def state_dict(self):
            return {"count": self.count, "sum": self.sum}

        def load_state_dict(self, state):
            self.count, self.sum = state["count"], state["sum"]

    def change():
        (model(torch.ones(8, device=DEVICE)).sum() + table(index).sum()).backward()
        optimizer.step(), sparse.step(), schedule.step()
        average.count += 1
        average.sum += 1
        return random.random(), numpy.random.rand(), torch.rand(1, generator=generator).item()

    (model, optimizer), average, generator = small(), Average(), torch.Generator()
    table, index = torch.nn.Embedding(4, 2, sparse=True).to(DEVICE), torch.tensor(1, device=DEVICE)
    sparse, schedulers = torch.optim.SparseAdam(table.parameters()), torch.optim.lr_scheduler
    inner = [schedulers.LinearLR(optimizer), schedulers.StepLR(optimizer, 1)]
    schedule = schedulers.SequentialLR(optimizer, inner, [2])
    subjects = [model, table], [optimizer, sparse], schedule, average
    for _ in range(3):
        before, drawn = digest(subjects, table.weight.grad), []
        fail_after(lambda drawn=drawn: drawn.append(change()), *subjects, generator)
        assert digest(subjects, table.weight.grad) == before
        assert change() == drawn[0]


def test_a_module_is_restored_however_a_step_changes_it():
    def change():
        model.weight.data = model.weight.data + 1
        model.bias.requires_grad_(False)
        model.rotary = torch.empty(4, device=DEVICE)
        model.caches[8] = torch.empty(4, device=DEVICE)
        model.total += 1
        model.grown = torch.ones(9, device=DEVICE)
        model.eval()

    model, optimizer = small()
    model.caches, model.total = {}, torch.zeros((), device=DEVICE)
    model.register_buffer("grown", torch.arange(3, device=DEVICE).expand(2, 3))
    model.register_buffer("turned", torch.rand(2, 3, 4, 5, device=DEVICE).permute(2, 0, 3, 1))
    before = digest(model)
    fail_after(change, model, optimizer)
    assert digest(model) == before and model.bias.requires_grad and model.training
    assert not hasattr(model, "rotary") and not model.caches and model.total == 0


def test_a_tensor_on_the_host_is_written_only_if_its_bits_changed(monkeypatch):
    def copy(tensor, *arguments, own=torch.Tensor.copy_, **keywords):
        written.add(tensor.data_ptr())
        return own(tensor, *arguments, **keywords)

    kinds = torch.bfloat16, torch.float64, torch.complex128
    frozen = [torch.full((3,), torch.nan, dtype=kind) for kind in kinds]
    zero, written = torch.zeros(()), set()
    monkeypatch.setattr(torch.Tensor, "copy_", copy)
    fail_after(zero.neg_, *small(), frozen, zero)
    assert not zero.signbit() and zero.data_ptr() in written
    assert not written & {it.data_ptr() for it in frozen}


def test_tensors_that_a_step_swaps_get_their_own_memory_back():
    def swap():
        model.bias.data, average.data = average.data, model.bias.data

    (model, optimizer), average = small(), torch.ones(8, device=DEVICE)
    before = digest(model, average)
    fail_after(swap, model, optimizer, average)
    assert digest(model, average) == before


def test_changes_between_steps_are_kept():
    loop = Loop()
    step = loop.transaction()
    loop.train(loader(2), step)
    loop.model.head.bias.data.add_(1)
    loop.model.embed.weight.data = loop.model.embed.weight.data * 2
    loop.model.head.register_buffer("added", torch.ones(2, device=DEVICE))
    loop.at = lambda phase: loop.model.head.added.add_(1)
    loop.optimizer.load_state_dict(Loop().optimizer.state_dict())
    batches = [*loader(0, bad=[0])]
    assert loop.digest() == loop.train(batches, step) and loop.faults


def test_a_second_try_gets_the_batch_as_it_was():
    @transaction(*small())
    def step(batch):
        seen.append(batch.pop("pixels").mul_(2).sum().item())
        if len(seen) == 1:
            fault()

    seen = []
    step(collections.UserDict(pixels=torch.ones(3, device=DEVICE)))
    assert seen == [6, 6]


@pytest.mark.parametrize("kind", ["iterator", "large"])
def test_there_is_no_second_try_on_another_batch(kind):
    @transaction(*small())
    def step(batch):
        tries.append(next(batch) if kind == "iterator" else batch.add_(1))
        fault()

    tries = []
    with pytest.raises(relight.KernelFault):
        step(iter(range(9)) if kind == "iterator" else torch.zeros(1 << 20))
    assert len(tries) == 1


def test_a_fault_from_before_the_step_is_not_hidden():
    step = transaction(*small())(pytest.fail)
    fault()
    with pytest.raises(relight.KernelFault) as caught:
        step("the step ran")
    assert caught.value.earlier


def test_a_fault_during_the_snapshot_costs_nothing():
    class Faulty:
        when = 2

        def state_dict(self):
            if loop.trained == self.when:
                self.when = None
                fault()
            return {}

        def load_state_dict(self, state):
            pass

    expected = Loop().train(loader(3))
    loop, faulty = Loop(), Faulty()
    assert loop.train(loader(3), transaction(*loop.parts, faulty)(loop.step)) == expected
    assert faulty.when is None and not loop.faults


def test_a_fault_that_a_guard_within_the_step_finds_costs_nothing():
    expected = Loop().train(loader(2))
    loop = Loop()
    loop.once("backward", 1, lambda: (fault(), relight.guard()(print)()))
    assert loop.train(loader(2), loop.transaction()) == expected


def test_ctrl_c_leaves_the_state_of_a_whole_step():
    def interrupt():
        raise KeyboardInterrupt

    loop, batches = Loop(), [*loader(1)]
    before = loop.digest()
    loop.once("update", 0, interrupt)
    pytest.raises(KeyboardInterrupt, loop.train, batches, loop.transaction())
    assert loop.digest() == before


@needs_gpu
def test_the_copy_moves_to_the_host_when_the_step_needs_its_memory(caplog):
    model, optimizer = small()
    model.register_buffer("large", torch.ones(1 << 28, device=DEVICE))

    @transaction(model, optimizer)
    def step(size):
        model.large += 1
        return torch.ones(size, dtype=torch.uint8, device=DEVICE)[-1].item()

    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (7 << 28)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert step(1) == step(1 << 30) == 1 and "moves to the host" in caplog.text
        pytest.raises(torch.OutOfMemoryError, step, 1 << 32)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert model.large.min() == model.large.max() == 3


def test_what_cannot_be_undone_is_refused():
    async def coroutine():
        pass

    model, optimizer = small()
    with pytest.raises(TypeError, match="cannot restore a dict"):
        transaction(model, optimizer, {"steps": 0})
    with pytest.raises(TypeError, match="plain function"):
        transaction(model, optimizer)(coroutine)
    with pytest.raises(relight.Error, match="running already"):
        transaction(model, optimizer)(transaction(*small())(print))()
    with pytest.raises(relight.Error, match="lazy module"):
        transaction(torch.nn.LazyLinear(3), optimizer)(print)()


@needs_gpu
def test_the_example_skips_its_bad_batch():
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    print(printed)
    assert "skipped" in printed and "the same weights" in printed
