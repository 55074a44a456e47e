"""A plain guard around a training step. On a GPU this causes 8 faults."""

import copy

import gpu
import pytest

import relight

pytest.importorskip("torch")

import torch
import training
from training import IS_REAL, Loop, loader

from relight.torch import _lost_steps


class SimulatedMarker:
    def __init__(self, device):
        self.queued, self.cell = 0, gpu.Array([0])

    def advance(self):
        self.queued += 1
        # After a fault the launch is refused, where a GPU that is behind would lose it.
        if not relight._dropin.library().relight_health():
            self.cell.put(0, self.queued)

    def reached(self):
        return self.cell.read()[0]


@pytest.fixture(autouse=True)
def markers(monkeypatch):
    if not IS_REAL:
        monkeypatch.setattr(_lost_steps, "Marker", SimulatedMarker)
        monkeypatch.setattr(_lost_steps, "_gpu_of", lambda optimizer: "simulated")


def late_fault():
    """The host has queued the rest of the step by the time that this faults."""
    if IS_REAL:
        torch.cuda._sleep(600_000_000)
    training.fault()


def guarded(loop):
    return relight.guard()(loop.step)


@pytest.mark.parametrize(("trained", "fused"), [(0, True), (2, False)], ids=["made", "advanced"])
def test_an_optimizer_that_lost_an_update_refuses_until_it_is_loaded(trained, fused):
    batches = [*loader(4)]
    expected = Loop(fused=fused).train(batches)
    loop = Loop(fused=fused)
    loop.train(batches[:trained], guarded(loop))
    saved = copy.deepcopy([it.state_dict() for it in loop.parts])
    state = training.random_state()
    with loop.optimizer.register_step_pre_hook(lambda *_: late_fault()):
        pytest.raises(relight.KernelFault, guarded(loop), batches[trained])
    for use in loop.optimizer.step, loop.optimizer.state_dict, lambda: loop.transaction()({}):
        with pytest.raises(relight.Error, match="relight.torch.transaction"):
            use()
    for part, part_state in zip(loop.parts, saved, strict=True):
        part.load_state_dict(part_state)
    torch.set_rng_state(state[0])
    if IS_REAL:
        torch.cuda.set_rng_state(state[1])
    assert loop.train(batches[trained:], guarded(loop)) == expected


@pytest.mark.skipif(not IS_REAL, reason="it needs a GPU")
def test_a_fused_optimizer_whose_update_never_began_goes_on():
    weights = torch.nn.Parameter(torch.ones(8, device="cuda"))
    optimizer = torch.optim.AdamW([weights], fused=True)
    weights.grad = torch.ones_like(weights)
    relight.guard()(optimizer.step)()
    before = weights.tolist()
    with pytest.raises(relight.KernelFault), relight.guard():
        late_fault()
        optimizer.step()
    assert weights.tolist() == before
    optimizer.step()
    assert optimizer.state[weights]["step"].item() == 2


def test_an_update_that_finished_before_the_fault_is_trusted():
    loop = Loop()
    loop.once("end", 1)
    loop.train(loader(4), guarded(loop))
    assert len(loop.faults) == 1
    assert {it["step"].item() for it in loop.optimizer.state.values()} == {4}


def test_a_fault_that_a_closure_handles_spoils_nothing():
    def closure():
        with pytest.raises(relight.KernelFault), relight.guard():
            training.fault()

    loop = Loop()
    loop.train(loader(1), guarded(loop))
    loop.optimizer.step(closure)
    loop.optimizer.step(closure=closure)
    assert {it["step"].item() for it in loop.optimizer.state.values()} == {3}


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_scaler_is_right_after_a_first_step_that_was_lost(phase):
    loop = Loop()
    loop.once(phase, 0, late_fault)
    loop.once("unscaled", 0, lambda: loop.faults or training.wait())
    loop.train(loader(3), guarded(loop))
    assert len(loop.faults) == 1 and loop.scaler.get_scale() == 256
    assert {it["step"].item() for it in loop.optimizer.state.values()} == {2}


@pytest.mark.skipif(not IS_REAL, reason="it needs a GPU")
def test_pytorch_may_be_imported_within_the_guard(python):
    program = """
        import contextlib, relight
        with contextlib.suppress(relight.KernelFault), relight.guard():
            import training
            loop = training.Loop(fused=True)
            loop.once("update", 0)
            loop.step(next(iter(training.loader(1))))
        try:
            loop.optimizer.step()
        except relight.Error as error:
            print(error)
    """
    assert "relight.torch.transaction" in python(program)
