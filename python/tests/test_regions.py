"""The memory behind `read_only`, which needs no PyTorch."""

import gc

import gpu
import pytest

import relight
from relight import KernelFault, _regions


@pytest.fixture(autouse=True)
def frees_its_memory():
    yield
    gc.collect()


class Weights(gpu.Array):
    def __init__(self, words):
        self.region = _regions.Region(0, 8 * len(words))
        self.count, self.address = len(words), self.region.address
        self.copy_(words)
        gpu.synchronize()
        self.region.seal()
        _regions.vouch_for(self, "weights", lambda it: [it.address])


def test_a_store_faults_and_leaves_the_memory_whole_through_recoveries():
    weights = Weights([1, 2])
    for _ in range(2):
        with pytest.raises(KernelFault) as caught, relight.guard():
            weights.put(0, 9)
        assert caught.value.report.whole == ("weights",) and "work_put" in caught.value.suspects
        assert "certainly whole: weights" in str(caught.value)
        assert weights.read() == [1, 2]


def test_memory_is_not_called_whole_while_anybody_has_it_unsealed():
    weights = Weights([1, 2])
    weights.region.unseal()
    weights.region.unseal()
    weights.region.seal()
    with pytest.raises(KernelFault) as caught, relight.guard():
        weights.put(0, 9)
        gpu.synchronize()
        gpu.fault()
    assert caught.value.report.whole == () and weights.read() == [9, 2]
    weights.region.seal()
    assert _regions.whole() == ("weights",)


def test_the_memory_is_freed_with_its_last_user_and_that_hides_no_fault():
    def kept():
        return relight.recover(force=True).details["kept"]

    gpu.scratch(), gpu.kernel("fault_illegal_address")
    before, weights = kept(), Weights([1])
    assert kept() != before
    with pytest.raises(KernelFault) as caught, relight.guard():
        gpu.fault()
        del weights
    assert caught.value.report.whole == () and kept() == before


def test_too_much_memory_is_refused():
    pytest.raises(_regions.NoRoom, _regions.Region, 0, 1 << 40)
