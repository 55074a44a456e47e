"""Libraries that a fault has interrupted. On a GPU this causes about 15 faults."""

import contextlib
import ctypes
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint64, c_void_p

import gpu
import pytest

import relight

LEFT_OVER = "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED_CUDART"


def fault_and_notice():
    gpu.fault()
    with contextlib.suppress(gpu.CudaError):
        gpu.synchronize()


@pytest.fixture
def launch_from(tmp_path):
    """Gives a function that calls cuLaunchKernelEx from within a library of some name."""

    def make(name):
        source = "int relay(int f(), void *a, void *b, void *c) { return f(a, b, c, 0L); }"
        command = ["cc", "-std=c99", "-shared", "-fPIC", "-o", tmp_path / name, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        relay, kernel = ctypes.CDLL(tmp_path / name).relay, gpu.kernel("work_put")
        config = struct.pack("7I3Q", 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)

        def launch(array, value):
            gpu.bind()
            words = c_uint64(array.address), c_uint64(value)
            arguments = (c_void_p * 2)(*map(ctypes.addressof, words))
            return relay(gpu.driver().cuLaunchKernelEx, config, kernel, arguments)

        return launch

    return make


def test_only_cudnn_can_launch_after_a_fault_and_its_work_is_lost(launch_from):
    array, cudnn, other = gpu.Array([0]), launch_from("libcudnn_mock.so"), launch_from("other.so")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(cudnn, array, 1).result() == 0
        gpu.synchronize()
        fault_and_notice()
        assert other(array, 2) == 700
        assert thread.submit(cudnn, array, 3).result() == 0
        assert [name for name in relight.recover().suspects if "work_put" in name] == []
        with pytest.raises(gpu.CudaError, match="700"):
            thread.submit(array.read).result()
    assert array.read() == [1]


def transaction(function):
    torch = pytest.importorskip("torch")
    return relight.torch.transaction(torch.nn.Linear(1, 1), None)(function)


@pytest.mark.parametrize("repeatable", [relight.isolated(), transaction])
def test_an_error_from_before_the_recovery_costs_nothing(repeatable):
    @repeatable
    def call(errors):
        if text := next(errors(), None):
            raise RuntimeError(text)
        return "done"

    def giving(*texts):
        left = iter(texts)
        return lambda: left

    fault_and_notice()
    relight.recover()
    assert call(giving(LEFT_OVER, "Expected mha_graph.execute(...) to be true")) == "done"
    with pytest.raises(RuntimeError, match="the program's own"):
        call(giving("the program's own"))
    with pytest.raises(RuntimeError, match="cuDNN"):
        call(giving(*[LEFT_OVER] * 20))


@pytest.mark.parametrize("repeatable", [relight.isolated(), transaction])
def test_a_notice_of_lost_work_is_not_taken_for_an_old_error(repeatable):
    @repeatable
    def call():
        try:
            return helper.submit(array.read).result()
        except gpu.CudaError as error:
            raise RuntimeError(f"CUDA error: {error}") from None

    array = gpu.Array([0])
    with ThreadPoolExecutor(1) as helper:
        helper.submit(array.put, 0, 7).result()
        fault_and_notice()
        relight.recover()
        with pytest.raises(RuntimeError, match="700|lost"):
            call()


@pytest.mark.parametrize("kind", ["convolution", "attention", "product", "fft"])
def test_a_library_works_at_once_after_meeting_a_fault(kind):
    if gpu.is_simulated():
        pytest.skip("it needs a GPU")
    torch = pytest.importorskip("torch")
    functional, attention = torch.nn.functional, torch.nn.attention
    images = torch.rand(16, 16, 64, 64, device="cuda", dtype=torch.bfloat16)
    images = images.to(memory_format=torch.channels_last)
    rows, waves = images.contiguous(), images.to(torch.complex64).flatten()
    weights = images[:, :, :3, :3].clone()
    operation = {
        "convolution": lambda: functional.conv2d(images, weights),
        "attention": lambda: functional.scaled_dot_product_attention(rows, rows, rows),
        "product": lambda: rows[0, 0] @ rows[0, 0],
        "fft": lambda: torch.fft.fft(waves),
    }[kind]
    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
        expected = operation()
        with pytest.raises(relight.KernelFault), relight.guard():
            fault_and_notice()
            operation()
        assert torch.equal(operation(), expected)
    # With this layout, cuDNN reads the last error.
    assert functional.conv2d(rows, weights.contiguous()).isfinite().all()


@pytest.mark.parametrize("stop", ["gpu.fault()", "gpu.call('relight_kill')"])
def test_an_operation_whose_first_use_meets_a_fault_works_after_the_recovery(python, stop):
    if gpu.is_simulated():
        pytest.skip("it needs a GPU")
    pytest.importorskip("torch")
    program = f"""
        import contextlib, gpu, relight
        relight.enable()
        import torch
        ones = torch.ones(64, 64, device="cuda")
        first_uses = (
            # The runtime has loaded the code of the first, but has not looked up its kernel.
            lambda: torch.ones(64, 64, device="cuda", dtype=torch.int8),
            ones.cos,
            # CUB asks once for its version of PTX.
            lambda: ones.view(-1).cumsum(0),
            lambda: ones @ ones,
            lambda: torch.conv2d(ones[None, None], ones[None, None, :1, :1]),
        )
        for first_use in first_uses:
            with contextlib.suppress(relight.KernelFault, relight.KernelTimeout), relight.guard():
                {stop}
                with contextlib.suppress(gpu.CudaError):
                    gpu.synchronize()
                first_use()
            print(round(first_use().max().item(), 2))
    """
    assert python(program).split() == ["1", "0.54", "4096.0", "64.0", "1.0"]
