"""The drop-in under PyTorch and the runtime API: python3 benches/dropin.py target/release/relight

It needs a GPU, nvcc, PyTorch and Triton, and causes 26 kernel faults. Each figure is a median.
"""

import contextlib
import ctypes
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
ROUNDS = 7
# Two processes differ by more than the drop-in costs, so several of each kind take turns.
PAIRS = 5
TURNS = 60
BATCH = 2000


class Child:
    """A program that prints a number when it is ready, and one for each line of input."""

    def __init__(self, *command: str) -> None:
        self.started = time.perf_counter()
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )

    def await_ready(self) -> float:
        """Returns the milliseconds since the start."""
        self.answer()
        return (time.perf_counter() - self.started) * 1e3

    def answer(self) -> float:
        assert self.process.stdout
        return float(self.process.stdout.readline())

    def ask(self, request: str) -> float:
        print(request, file=self.process.stdin)
        return self.answer()


@contextlib.contextmanager
def running(*command: str) -> Iterator[Child]:
    child = Child(*command)
    with child.process:
        yield child


def serve(subject: str) -> None:
    """The child: "notebook" holds the tests' workload, and "small" only one tensor."""
    import torch

    if subject == "notebook":
        sys.path.append(str(HERE.parent / "tests/gpu_dropin/hosts"))
        steps = list(importlib.import_module("workload").STEPS.values())
    else:
        # cuBLAS has module variables, which each wait must then save.
        steps = [lambda: (torch.eye(64, device="cuda") @ torch.eye(64, device="cuda")).cpu()]
    tensor = torch.zeros(16, device="cuda")

    def add() -> float:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        start = time.perf_counter()
        for _ in range(BATCH):
            tensor.add_(1)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / BATCH

    def recover() -> float:
        with contextlib.suppress(RuntimeError):
            tensor[torch.tensor([5000], device="cuda")].cpu()
        driver = ctypes.CDLL("libcuda.so.1")
        assert driver.relight_health() == 710
        start = time.perf_counter()
        assert driver.relight_recover() == 0
        return (time.perf_counter() - start) * 1e3

    for step in steps:
        step()
    print(0, flush=True)
    for request in sys.stdin:
        print({"add": add, "recover": recover}[request.strip()](), flush=True)
        for step in steps:
            step()


def show(what: str, unit: str, ours: list[float], plain: list[float], baseline: str) -> None:
    spread = f"{min(ours):.2f} to {max(ours):.2f}"
    against = f"{baseline} {median(plain):.2f} {unit}, {median(ours) / median(plain):.3f}x"
    print(f"{what}: {median(ours):.2f} {unit} ({spread}); {against}", flush=True)


def answers(command: list[str], request: str) -> list[float]:
    with running(*command) as child:
        child.await_ready()
        return [child.ask(request) for _ in range(ROUNDS)]


def time_to_start(command: list[str]) -> float:
    with running(*command) as child:
        return child.await_ready()


def reset(run: list[str], program: list[str]) -> None:
    def exit_and_start() -> float:
        with running(*program) as child:
            child.await_ready()
            child.ask("exit")
            reported = time.perf_counter()
        return (time.perf_counter() - reported) * 1e3 + time_to_start(program)

    ours, what = answers([*run, *program], "fault"), "From cudaDeviceReset to the next result"
    show(what, "ms", ours, [exit_and_start() for _ in range(ROUNDS)], "a new process")
    show(what, "ms", ours, answers(program, "healthy"), "with no fault and no drop-in")


def notebook(run: list[str], program: list[str]) -> None:
    # The first start fills the caches.
    plain = [time_to_start(program) for _ in range(3)][1:]
    ours = answers([*run, *program], "recover")
    show("Recovery of the notebook", "ms", ours, plain, "a new process")


def small_operation(run: list[str], program: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(running(*it, *program)) for it in [run, []] * PAIRS]
        for child in children:
            child.await_ready()
        for when in ["before", "after"]:
            turns = [[child.ask("add") for child in children] for _ in range(TURNS)]
            times = [median(of_child) for of_child in zip(*turns, strict=True)]
            what = f"A small PyTorch operation {when} a recovery"
            show(what, "us", times[::2], times[1::2], "no drop-in")
            if when == "before":
                for child in children[::2]:
                    child.ask("recover")


def main(relight: str) -> None:
    run, python = [relight, "run", "--quiet", "--"], [sys.executable, __file__, "--serve"]
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/reset"
        subprocess.run(["nvcc", "-arch=native", "-o", program, HERE / "reset.cu"], check=True)
        reset(run, [program])
    notebook(run, [*python, "notebook"])
    small_operation(run, [*python, "small"])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", subject]:
            serve(subject)
        case [relight]:
            main(relight)
        case _:
            sys.exit(__doc__)
