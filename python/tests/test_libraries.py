"""Libraries that a fault has interrupted. On a GPU this causes about 20 faults."""

import contextlib
import ctypes
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_uint64, c_void_p

import gpu
import pytest

import relight

LEFT_OVER = "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED_CUDART"


def fault_and_notice():
    gpu.fault()
    with contextlib.suppress(gpu.CudaError):
        gpu.synchronize()


def build(source, path):
    options = "-std=c99", "-shared", "-fPIC", f"-Wl,-soname,{path.name}"
    subprocess.run(["cc", *options, "-o", path, "-xc", "-"], input=source, text=True, check=True)
    return path


@pytest.fixture(params=["cuLaunchKernel", "cuLaunchKernelEx", "cuMemsetD8Async"])
def put_from(request, tmp_path):
    """Gives a function that queues a store of one byte from within a library of some name."""

    def make(name):
        words = ", ".join(f"w[{at}]" for at in range(11))
        source = f"int relay(int f(), long *w) {{ return f({words}); }}"
        relay = ctypes.CDLL(build(source, tmp_path / name)).relay
        kernel = gpu.kernel("work_put").value
        config = ctypes.create_string_buffer(struct.pack("7I3Q", 1, 1, 1, 1, 1, 1, 0, 0, 0, 0))

        def put(array, value):
            gpu.bind()
            values = c_uint64(array.address), c_uint64(value)
            pointers = (c_void_p * 2)(*map(addressof, values))
            arguments = {
                "cuLaunchKernel": [kernel, *[1] * 6, 0, 0, addressof(pointers)],
                "cuLaunchKernelEx": [addressof(config), kernel, addressof(pointers)],
                "cuMemsetD8Async": [array.address, value, 1],
            }[request.param]
            return relay(getattr(gpu.driver(), request.param), (c_uint64 * 11)(*arguments))

        return put

    return make


def test_only_cudnn_can_queue_after_a_fault_and_its_work_is_lost(put_from):
    array, cudnn, other = gpu.Array([0]), put_from("libcudnn_mock.so"), put_from("other.so")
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


def test_a_recovery_empties_the_cache_of_cublas_and_keeps_its_capacity(python, tmp_path):
    source = r"""
        #include <stdio.h>
        int cublasLtHeuristicsCacheGetCapacity(size_t *it) { *it = 77; return 0; }
        int cublasLtHeuristicsCacheSetCapacity(size_t it) { printf("%zu ", it); return 0; }
    """
    program = """
        import ctypes, os, gpu, relight
        ctypes.CDLL(os.environ["MOCK"])
        gpu.fault()
        relight.recover()
    """
    assert python(program, MOCK=str(build(source, tmp_path / "libcublasLt.so.13"))) == "0 77"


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


def test_cublas_chooses_the_same_kernels_after_its_first_choice_has_met_a_fault(python):
    if gpu.is_simulated():
        pytest.skip("it needs a GPU")
    pytest.importorskip("torch")
    program = """
        import contextlib, os, gpu, relight
        relight.enable()
        import torch
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("high")
        rows, weights = torch.randn(16, 64).cuda(), torch.randn(256, 64).cuda()
        rows.half() @ weights.half().T
        with contextlib.suppress(relight.KernelFault), relight.guard():
            if os.environ["FAULT"]:
                gpu.fault()
                with contextlib.suppress(gpu.CudaError):
                    gpu.synchronize()
            rows @ weights.T
        print((rows @ weights.T).double().sum().item())
    """
    assert python(program, FAULT="yes") == python(program, FAULT="")
