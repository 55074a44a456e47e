import collections
import ctypes
import dataclasses
import logging
from pathlib import Path
from types import SimpleNamespace

import gpu
import pytest

import relight


def view(array, offset, shape, typestr="|u1", strides=None):
    interface = {"data": (array.address + offset, False), "shape": shape, "typestr": typestr}
    return SimpleNamespace(__cuda_array_interface__=interface | {"strides": strides})


def test_a_recovery_says_which_tensors_a_wild_store_changed():
    weights, inputs = [gpu.Array([1, 2]), gpu.Array([3, 4])], gpu.Array([5])
    relight.protect(weights={"layers": weights, "step": 3}, inputs=inputs)
    assert "The protected tensors are unchanged." in str(relight.recover(force=True))
    with pytest.raises(relight.KernelFault, match="load them again") as raised, relight.guard():
        weights[1].put(0, 9)
        gpu.fault()
    assert raised.value.report.changed == ("weights['layers'][1]",)
    relight.protect(weights=weights)
    assert relight.changed() == []


@pytest.mark.parametrize(
    "after", [[2, 1, 0, 0], [0, 3, 0, 0], [1 + 2**63, 2 + 2**63, 0, 0], [1, 2, 0, 1]]
)
def test_changes_that_keep_a_sum_are_noticed_without_a_fault(after):
    relight.protect(it=(array := gpu.Array([1, 2, 0, 0])))
    array.copy_(after)
    assert relight.changed() == ["it"]
    relight.unprotect("it")
    assert relight.changed() == []


@pytest.mark.parametrize(("start", "length"), [(0, 24), (3, 2), (3, 18), (8, 1), (7, 9), (5, 0)])
def test_exactly_the_tensors_bytes_count(start, length):
    array = gpu.Array([0] * 3)
    relight.protect(it=view(array, start, (length,)))
    noticed = []
    for byte in range(24):
        array.copy_([1 << byte % 8 * 8 if word == byte // 8 else 0 for word in range(3)])
        noticed += [byte] * len(relight.changed())
    assert noticed == list(range(start, start + length))


def test_each_part_of_a_large_tensor_counts():
    count = 5_000_000
    relight.protect(it=(array := gpu.Array([0] * count)))
    for at in 0, 4096, count // 2, count - 1:
        array.put(at, 1)
        assert relight.changed() == ["it"]
        array.put(at, 0)
    assert relight.changed() == []


def test_views_without_gaps_are_taken_whole():
    array = gpu.Array([0] * 6)
    relight.protect(
        transposed=view(array, 0, (2, 3), "<u8", (8, 16)),
        reversed=view(array, 40, (6,), "<u8", (-8,)),
        expanded=view(array, 0, (9, 5), "<u8", (0, 8)),
    )
    array.put(5, 1)
    assert relight.changed() == ["transposed", "reversed"]


def test_a_tensor_that_is_gone_counts_as_changed():
    relight.protect(it=(it := view(gpu.Array([0]), 0, (8,))), parts=(parts := [gpu.Array([0])]))
    it.__cuda_array_interface__["data"] = (8, False)
    parts.clear()
    assert relight.recover(force=True).changed == ("it", "parts[0]")
    pytest.raises(relight.Error, relight.changed).match("could not read it")


def test_what_cannot_be_protected_is_refused_and_nothing_is_kept():
    array = gpu.Array([0] * 4)
    pytest.raises(TypeError, relight.protect, good=array, bad=[1]).match("bad, of type list")
    pytest.raises(ValueError, relight.protect, it=view(array, 0, (2,), "<u8", (16,))).match("gaps")
    array.put(0, 1)
    assert relight.changed() == []
    gpu.fault()
    pytest.raises(relight.Error, relight.protect, it=array).match(r"relight.recover\(\) first")
    relight.recover()


class Secretive(gpu.Array):
    """An array whose interface raises, as JAX's does for bfloat16."""

    error = AttributeError("not supported for BF16")

    @property
    def __cuda_array_interface__(self):
        raise self.error


@pytest.mark.parametrize("error", [AttributeError, RuntimeError, TypeError])
def test_an_array_that_hides_its_memory_is_refused_by_name(error):
    (weight := Secretive([1])).error = error("not for BF16")
    raised = pytest.raises(ValueError, relight.protect, it={"a": gpu.Array([1]), "b": weight})
    raised.match(r"it\['b'\] does not say where its memory is \(not for BF16\)")


def test_an_array_that_has_since_hidden_its_memory_counts_as_changed():
    relight.protect(it=(arrays := [gpu.Array([1]), gpu.Array([2])]))
    arrays[1].__class__, arrays[1].error = Secretive, RuntimeError("it has been deleted")
    assert relight.changed() == list(relight.recover(force=True).changed) == ["it[1]"]


def test_dlpack_serves_where_the_interface_does_not():
    torch = pytest.importorskip("torch")

    class Exported(Secretive):
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self):
            # PyTorch writes the capsule, and never reads the memory that it describes.
            memory = (ctypes.c_char * 32).from_address(self.address)
            return torch.frombuffer(memory, dtype=torch.bfloat16)[4:12].view(2, 4).T.__dlpack__()

    relight.protect(it=[array := Exported([0] * 4), torch.ones(1), torch.ones(1).numpy()])
    noticed = []
    for word in range(4):
        array.copy_([at == word for at in range(4)])
        noticed.append(relight.changed())
    assert noticed == [[], ["it[0]"], ["it[0]"], []]


@pytest.mark.parametrize(("typestr", "words"), [("<M8[ns]", 1), ("<m8[25s]", 1), ("<U4", 2)])
def test_dates_and_text_are_covered_exactly(typestr, words):
    array = gpu.Array([0] * 3)
    relight.protect(it=view(array, 0, (1,), typestr))
    array.put(words, 1)
    assert relight.changed() == []
    array.put(words - 1, 1 << 63)
    assert relight.changed() == ["it"]
    pytest.raises(ValueError, relight.protect, it=view(array, 0, (1,), "|O")).match("unknown type")


@dataclasses.dataclass
class Batch:
    tokens: object


class Alike:
    def __repr__(self):
        return "key"


class Sharded:
    """A tensor that wraps others, as PyTorch's DTensor does."""

    is_cuda, data_ptr = True, None

    def __init__(self, local):
        self.local = local

    def __tensor_flatten__(self):
        return ["local"], None


def masked(mask):
    array = view(gpu.Array([0]), 0, (8,))
    array.__cuda_array_interface__["mask"] = mask
    return array


def flagged_module(array):
    return SimpleNamespace(
        is_cuda=False, named_parameters=lambda: [("weight", array)], named_buffers=list
    )


def circular(array):
    (items := [array]).append(items)
    return items


@pytest.mark.parametrize(
    ("hold", "label"),
    [
        (Batch, ".tokens"),
        (lambda it: collections.deque([it]), "[0]"),
        (lambda it: {it}, "[0]"),
        (lambda it: {"a": it}.values(), "[0]"),
        (lambda it: {Alike(): it, Alike(): gpu.Array([0])}, "[key]"),
        (lambda it: {gpu.Array([0]): it}, "[key 0]"),
        (Sharded, ".local"),
        (masked, ".mask"),
        (flagged_module, ".weight"),
        (circular, "[0]"),
    ],
)
def test_no_array_within_a_value_is_passed_over(hold, label):
    relight.protect(it=[gpu.Array([0]), hold(array := gpu.Array([0]))])
    array.put(0, 1)
    assert relight.changed() == [f"it[1]{label}"]


@pytest.mark.parametrize(
    "hide", [lambda it: SimpleNamespace(state={"a": [it]}), lambda it: (it for _ in range(1))]
)
def test_an_object_that_hides_arrays_is_refused_by_name(hide):
    value = [gpu.Array([0]), hide(gpu.Array([0]))]
    pytest.raises(TypeError, relight.protect, it=value).match(r"it\[1\].*in a list or a mapping")


def test_objects_without_gpu_arrays_are_passed_over():
    plain = [Path("a"), SimpleNamespace(rate=0.1), Batch, logging.Formatter(), view, range(9)]
    relight.protect(it=[array := gpu.Array([0]), *plain])
    array.put(0, 1)
    assert relight.changed() == ["it[0]"]
