"""Faults in the middle of a real model name their kernels and their lines. These need a GPU."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import gpu
import pytest

import relight

# Each fault, and a pattern for the short name of its kernel.
FORWARD = {
    "embedding": "gather|indexSelect",
    "embedding_bag": "EmbeddingBag",
    "gather": "scatter_gather",
    "scatter": "scatter_gather",
    "scatter_add": "scatter_gather",
    "index": "index_elementwise",
    "index_put": "index_elementwise.*index_put",
    "index_select": "gather|indexSelect",
    "index_add": "indexFunc",
    "take": "index_elementwise.*take",
    "one_hot": "scatter_gather",
    "cross_entropy": "nll_loss_forward",
    "binary_cross_entropy": "elementwise_kernel<binary_cross_entropy",
    "multinomial": "assert_async",
    "triton_load": "^load_far$",
    "triton_store": "^store_far$",
    "triton_assert": "^checks$",
    "cupy_misaligned": "^poke$",
    "compiled": "^triton_.*index",
    "graph_replay": "scatter_gather",
    "hang": "spin_kernel",
}


@pytest.fixture
def models():
    if gpu.is_simulated():
        pytest.skip("it needs a GPU")
    for needed in "torch", "transformers", "triton":
        pytest.importorskip(needed)
    import faulty_models

    return faulty_models


def fault_of(models, name, precise=True):
    bug = getattr(models, name)
    with relight.guard(precise=precise):
        models.step(bug, 0)
    limit = 0.6 if name == "hang" else None
    with pytest.raises(relight.Error) as raised, relight.guard(limit, precise):
        models.step(bug, 1)
    print(raised.value)
    return raised.value


def last_line(function):
    return inspect.getsource(function).splitlines()[-1].strip()


@pytest.mark.parametrize("name", FORWARD)
def test_the_kernel_and_its_line_are_named(models, name):
    if name.startswith("cupy"):
        pytest.importorskip("cupy")
    fault, line = fault_of(models, name), last_line(getattr(models, name))
    assert re.search(FORWARD[name], fault.culprit.name)
    # A compiled function has a frame too, but no line of its own.
    frames = [it for it in fault.culprit.stack if it.line != "@torch.compile"]
    assert [it.line for it in frames if it.filename == models.__file__][-1] == line
    assert line in str(fault)
    assert fault.suspects == (fault.culprit.kernel,)
    assert (fault.report.assertion is not None) == (fault.report.code == 710)
    assert fault.culprit.in_graph == (name == "graph_replay")
    assert (".gather(1, rows)" in str(fault)) == (name == "graph_replay")
    assert "looks wild" not in str(fault)
    assert fault._is_own


def test_a_backward_kernel_names_its_node_and_the_call_of_backward(models):
    fault = fault_of(models, "backward_kernel")
    assert "scatter_gather" in fault.culprit.name
    assert fault.culprit.autograd_node == "GatherBackward0"
    assert "loss.backward()" in str(fault)
    assert fault._is_own


def test_a_backward_function_of_ones_own_names_its_line(models):
    fault = fault_of(models, "own_backward")
    lines = [it.line for it in fault.culprit.stack if it.filename == models.__file__]
    assert fault.culprit.kernel == "store_far"
    assert lines[0] == "loss.backward()"
    assert lines[1].startswith("store_far[")


def test_work_that_waits_for_a_side_stream_is_not_blamed(models):
    assert last_line(models.gather) in str(fault_of(models, "on_a_side_stream"))


@pytest.mark.parametrize("name", ["gather", "embedding", "cross_entropy", "triton_store"])
def test_by_default_the_guilty_kernel_is_among_sixteen_and_is_shown(models, name):
    guilty = fault_of(models, name).culprit
    fault = fault_of(models, name, precise=False)
    assert guilty.kernel in fault.suspects
    assert len(fault.suspects) <= 16
    assert guilty.name in str(fault)


def test_a_saved_triton_fault_replays_to_its_source_line(models, python, tmp_path):
    program = """
        import relight; relight.enable()
        import torch, triton, triton.language as tl
        from far_store import store_far
        try:
            with relight.guard():
                store_far[(8,)](torch.zeros(64, device="cuda"), 1 << 36)
        except relight.KernelFault as fault:
            print(fault.report.incident)
    """
    source = tmp_path / "far_store.py"
    source.write_text(f"import triton, triton.language as tl\n@triton.jit\n{models.store_far.src}")
    first = f"import sys; sys.path.append({str(tmp_path)!r})\n"
    bundle = python(first + inspect.cleandoc(program), RELIGHT_INCIDENTS=str(tmp_path / "saved"))
    command = [sys.executable, "-m", "relight", "replay", "--json", bundle]
    found = json.loads(subprocess.check_output(command, timeout=120))
    assert (found["reproduced"], found["kernel"], found["block"]) == (True, "store_far", [5, 0, 0])
    assert (Path(found["file"]), found["line"]) == (source, 5)
    assert found["thread"][0] % 64 == 37
