"""What naming the culprit costs a training step: python3 benches/precise.py target/release/relight

It needs a GPU, PyTorch and Transformers, and causes no fault. With --sanitizer it also times one
step under compute-sanitizer. Each way of running has its own process, and they take turns.
"""

import contextlib
import importlib
import subprocess
import sys
import time
from statistics import median

# The batch's rows and tokens. The first keeps the GPU busy, and the second waits for the CPU.
SIZES = (8, 1024), (1, 128)
TURNS, STEPS = 7, 3


def serve() -> None:
    """The child. For each line of input it times some steps of GPT-2 small, in milliseconds."""
    import torch

    transformers = importlib.import_module("transformers")
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    for request in sys.stdin:
        rows, length, steps = map(int, request.split())
        tokens = torch.randint(50257, (rows, length), device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        print((time.perf_counter() - start) * 1e3 / steps, flush=True)


def ask(child: subprocess.Popen[str], size: tuple[int, int], steps: int) -> float:
    assert child.stdout
    print(*size, steps, file=child.stdin, flush=True)
    return float(child.stdout.readline())


def show(size: tuple[int, int], way: str, taken: float, plain: float) -> None:
    print(f"{size[0]} x {size[1]} tokens, {way}: {taken:.2f} ms, {taken / plain:.3f}x", flush=True)


def main(relight: str, with_sanitizer: bool) -> None:
    ways = {
        "no drop-in": [],
        "relight run": [relight, "run", "--"],
        "relight run --precise": [relight, "run", "--precise", "--"],
        "CUDA_LAUNCH_BLOCKING=1": ["env", "CUDA_LAUNCH_BLOCKING=1"],
    }
    with contextlib.ExitStack() as stack:

        def start(before: list[str]) -> subprocess.Popen[str]:
            command, pipe = [*before, sys.executable, __file__, "--serve"], subprocess.PIPE
            return stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            )

        children = [start(before) for before in ways.values()]
        watched = (
            start(["compute-sanitizer", "--log-file", "/dev/null"]) if with_sanitizer else None
        )
        plain = {}
        for size in SIZES:
            # The first turn warms up.
            turns = [[ask(child, size, STEPS) for child in children] for _ in range(1 + TURNS)][1:]
            times = [median(of_child) for of_child in zip(*turns, strict=True)]
            plain[size] = times[0]
            for way, taken in zip(ways, times, strict=True):
                show(size, way, taken, plain[size])
        if watched:
            # An 80 GB GPU has no room for all five at the larger size.
            for child in children:
                child.communicate()
            for size in reversed(SIZES):
                ask(watched, size, 1)
                show(size, "compute-sanitizer", ask(watched, size, 1), plain[size])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve"]:
            serve()
        case [relight] | [relight, "--sanitizer"]:
            main(relight, "--sanitizer" in sys.argv)
        case _:
            sys.exit(__doc__)
