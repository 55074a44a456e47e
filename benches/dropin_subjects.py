"""The programs that dropin.py measures. Each answers a line of input with a line of JSON."""

import contextlib
import ctypes
import importlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BATCH = 2000
ALLOCATIONS, BYTES_EACH = 15_000, 4 << 20
REPORT_JSON = 1

driver = ctypes.CDLL("libcuda.so.1")


@dataclass
class Subject:
    fault: Callable[[], object]
    """Returns once the driver has reported a fault."""
    next_result: Callable[[], bool]
    """Runs one kernel that has run before, on memory from before, and says whether it was right."""
    whole_pass: Callable[[], object]
    """Does all of the subject's work once."""
    is_same: Callable[[Any, Any], bool] = lambda ours, first: bool(ours == first)
    """Compares the results of two passes."""


def imported(folder: str, module: str) -> Any:
    sys.path.append(str(ROOT / folder))
    return importlib.import_module(module)


def with_pytorch(whole_pass: Callable[[], object]) -> Subject:
    import torch

    tensor, bad_index = torch.arange(16, device="cuda"), torch.tensor([5000], device="cuda")

    def fault() -> None:
        with contextlib.suppress(RuntimeError):
            tensor[bad_index].cpu()

    return Subject(fault, lambda: (tensor + 1).tolist() == list(range(1, 17)), whole_pass)


def notebook() -> Subject:
    """The workload of the GPU tests. A pass must give the same bits."""
    steps = imported("tests/gpu_dropin/hosts", "workload").STEPS.values()
    subject = with_pytorch(lambda: [step() for step in steps])
    subject.is_same = lambda ours, first: all(
        (a == b).all() for a, b in zip(ours, first, strict=True)
    )
    return subject


def catalogue() -> Subject:
    """Each of PyTorch's operators. The same samples must work; the GPU tests compare the values."""
    import torch

    warnings.simplefilter("ignore")
    cases = list(imported("python/tests", "outside_suites.catalogue").cases("cuda"))
    for case in cases:
        # Some samples cannot be made on some GPUs. Their case then runs nothing.
        with contextlib.suppress(Exception):
            case.make_samples()

    def whole_pass() -> list[list[bool]]:
        failures = [[isinstance(it, Exception) for it in case.run()] for case in cases]
        torch.cuda.synchronize()
        return failures

    working = sum(not all(failures) for failures in whole_pass())
    print(f"{working} of the catalogue's {len(cases)} operators run here", flush=True)
    return with_pytorch(whole_pass)


def small() -> Subject:
    """One product. cuBLAS has module variables, which each wait must then save."""
    import torch

    square = torch.eye(64, device="cuda")
    return with_pytorch(lambda: (square @ square).sum().item())


def call(name: str, *arguments: object) -> None:
    if code := getattr(driver, name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA error {code}")


def make(name: str, *arguments: object) -> c_void_p:
    call(name, byref(made := c_void_p()), *arguments)
    return made


def allocations() -> Subject:
    """Allocations that each hold their own number. A pass reads them all."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))

    def kernel(file: str, name: bytes) -> Callable[[int, int], None]:
        module = make("cuModuleLoadData", (ROOT / "ptx" / file).read_bytes())
        function = make("cuModuleGetFunction", module, name)

        def launch(address: int, value: int) -> None:
            words = c_uint64(address), c_uint64(value)
            arguments = (c_void_p * 2)(*map(ctypes.addressof, words))
            call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)

        return launch

    def read(address: int) -> int:
        call("cuMemcpyDtoH_v2", byref(word := c_uint64()), c_uint64(address), c_size_t(8))
        return word.value

    put, wild = kernel("work.ptx", b"work_put"), kernel("faults.ptx", b"fault_illegal_address")
    addresses = [make("cuMemAlloc_v2", c_size_t(BYTES_EACH)).value or 0 for _ in range(ALLOCATIONS)]
    for number, address in enumerate(addresses):
        put(address, number)

    def fault() -> None:
        wild(addresses[0], 0)
        driver.cuCtxSynchronize()

    def next_result() -> bool:
        put(addresses[-1] + 8, fresh := time.time_ns())
        return read(addresses[-1] + 8) == fresh

    return Subject(fault, next_result, lambda: [read(address) for address in addresses])


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Returns the milliseconds and the result."""
    start = time.perf_counter()
    result = work()
    return (time.perf_counter() - start) * 1e3, result


def report() -> Any:
    text = ctypes.create_string_buffer(driver.relight_report(REPORT_JSON, None, c_size_t(0)) + 1)
    driver.relight_report(REPORT_JSON, text, c_size_t(len(text)))
    return json.loads(text.value)


def recover(subject: Subject, first: object) -> dict[str, Any]:
    """Times a pass, a recovery from a fault, and the pass after it."""
    before, _ = timed(subject.whole_pass)
    subject.fault()
    recovery, code = timed(driver.relight_recover)
    if code:
        raise RuntimeError(f"the recovery failed: {report()}")
    result, is_right = timed(subject.next_result)
    after, again = timed(subject.whole_pass)
    if not (is_right and subject.is_same(again, first) and report()["outcome"] == "recovered"):
        raise RuntimeError(f"a result is wrong after this recovery: {report()}")
    times = {"before": before, "recovery": recovery, "result": result, "after": after}
    return times | {"report": report()}


def small_operation() -> float:
    """Returns the microseconds of one operation."""
    import torch

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    tensor = torch.zeros(16, device="cuda")
    start = time.perf_counter()
    for _ in range(BATCH):
        tensor.add_(1)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / BATCH


def serve(name: str) -> None:
    # Libraries print too, so the answers get the pipe to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    subject = {it.__name__: it for it in (notebook, catalogue, allocations, small)}[name]()
    first = subject.whole_pass()
    if not subject.next_result():
        raise RuntimeError("a result is wrong before any fault")
    print(0, file=answers)
    for request in sys.stdin:
        if request == "recover\n":
            print(json.dumps(recover(subject, first)), file=answers)
        else:
            print(small_operation(), file=answers)
            subject.whole_pass()


if __name__ == "__main__":
    serve(sys.argv[1])
