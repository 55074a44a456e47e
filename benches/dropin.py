"""The drop-in under PyTorch and the runtime API: python3 benches/dropin.py target/release/relight

It needs a GPU with 60 GiB free, nvcc, PyTorch, Triton and expecttest, and with all rows causes 58
kernel faults. Each figure is a median.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
SUBJECT = [sys.executable, str(HERE / "dropin_subjects.py")]
RESETS, RECOVERIES, COLD_RECOVERIES = 7, 5, 3
# Two processes differ by more than the drop-in costs, so several of each kind take turns.
PAIRS = 5
TURNS = 60


class Child:
    """A program that prints a line of JSON when it is ready, and one for each line of input."""

    def __init__(self, *command: str) -> None:
        self.command, self.started = command, time.perf_counter()
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )

    def await_ready(self) -> float:
        """Returns the milliseconds since the start."""
        self.answer()
        return (time.perf_counter() - self.started) * 1e3

    def answer(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise subprocess.CalledProcessError(self.process.wait(), " ".join(self.command))
        return json.loads(line)

    def ask(self, request: str) -> Any:
        print(request, file=self.process.stdin)
        return self.answer()


@contextlib.contextmanager
def running(*command: str) -> Iterator[Child]:
    child = Child(*command)
    with child.process:
        yield child


def show(
    what: str, unit: str, ours: list[float], plain: list[float], baseline: str, most: float = 0
) -> None:
    """`most` is the target for the ratio, if there is one."""
    spread, ratio = f"{min(ours):.2f} to {max(ours):.2f}", median(ours) / median(plain)
    against = f"{baseline} {median(plain):.2f} {unit}, {ratio:.3f}x"
    verdict = f"; at most {most}x: {'met' if ratio <= most else 'MISSED'}" if most else ""
    print(f"{what}: {median(ours):.2f} {unit} ({spread}); {against}{verdict}", flush=True)


def answers(command: list[str], request: str, count: int) -> list[Any]:
    with running(*command) as child:
        child.await_ready()
        return [child.ask(request) for _ in range(count)]


def time_to_start(command: list[str]) -> float:
    with running(*command) as child:
        return child.await_ready()


def under(relight: str, program: list[str]) -> list[str]:
    return [relight, "run", "--quiet", "--", *program]


def reset(relight: str) -> None:
    def exit_and_start() -> float:
        with running(*program) as child:
            child.await_ready()
            child.ask("exit")
            reported = time.perf_counter()
        return (time.perf_counter() - reported) * 1e3 + time_to_start(program)

    with tempfile.TemporaryDirectory() as folder:
        program = [f"{folder}/reset"]
        subprocess.run(["nvcc", "-arch=native", "-o", *program, HERE / "reset.cu"], check=True)
        what = "From cudaDeviceReset to the next result"
        ours = answers(under(relight, program), "fault", RESETS)
        show(
            what,
            "ms",
            ours,
            [exit_and_start() for _ in range(RESETS)],
            "restarting a runtime-API program",
            0.6,
        )
        show(what, "ms", ours, answers(program, "healthy", RESETS), "with no fault and no drop-in")


@functools.cache
def cold_recovery(relight: str) -> float:
    """The crate's recovery with no standby, which is about the cost of one new context."""
    options = "--only", "recovery", "--rounds", str(COLD_RECOVERIES), "--json"
    found = json.loads(subprocess.check_output([relight, "bench", *options]))
    if found["simulated"]:
        sys.exit("the driver is simulated, so its times mean nothing; run this on a GPU")
    return float(next(row["ours"] for row in found["rows"] if row["name"] == "recovery-cold"))


def steps(report: Any) -> dict[str, float]:
    """The milliseconds of a recovery's steps. A step can be taken more than once."""
    times: dict[str, float] = defaultdict(float)
    for step in report["steps"]:
        times[step["name"]] += step["time"]["secs"] * 1e3 + step["time"]["nanos"] / 1e6
    return times


def recovery(relight: str, subject: str, most: float) -> list[float]:
    """Shows the time to the next verified result, and returns those of the recoveries alone."""
    cold = cold_recovery(relight)
    rounds = answers(under(relight, [*SUBJECT, subject]), "recover", RECOVERIES)
    ours = [it["recovery"] + it["result"] for it in rounds]
    what = f"Recovery of the {subject}, to the next result"
    show(what, "ms", ours, [cold], "the crate's cold recovery", most)
    after, before = ([it[when] for it in rounds] for when in ("after", "before"))
    show("  The first whole pass after it", "ms", after, before, "a pass before it")
    kept = rounds[-1]["report"]["kept"]
    objects = "".join(f"{count} {kind}, " for kind, count in kept["objects"].items())
    print(f"  It keeps {objects}{kept['device_bytes'] >> 20} MiB. Each recovery, in ms:")
    times = [
        steps(it["report"]) | {"next result": it["result"], "in all": total, "pass": it["after"]}
        for it, total in zip(rounds, ours, strict=True)
    ]
    for name in dict.fromkeys(name for it in times for name in it):
        print(f"    {name:<16}", *(f"{it.get(name, 0):8.1f}" for it in times), flush=True)
    return [it["recovery"] for it in rounds]


def notebook(relight: str) -> None:
    ours = recovery(relight, "notebook", 1.5)
    # That process has filled the caches.
    plain = [time_to_start([*SUBJECT, "notebook"]) for _ in range(2)]
    show("Recovery of the notebook", "ms", ours, plain, "restarting the notebook")


def small_operation(relight: str) -> None:
    program = [*SUBJECT, "small"]
    with contextlib.ExitStack() as stack:
        commands = [under(relight, program), program] * PAIRS
        children = [stack.enter_context(running(*it)) for it in commands]
        for child in children:
            child.await_ready()
        for when in ["before", "after"]:
            turns = [[child.ask("add") for child in children] for _ in range(TURNS)]
            times = [median(of_child) for of_child in zip(*turns, strict=True)]
            what = f"A small PyTorch operation {when} a recovery"
            show(what, "us", times[::2], times[1::2], "no drop-in", 1.02)
            if when == "before":
                for child in children[::2]:
                    child.ask("recover")


ROWS: dict[str, Callable[[str], object]] = {
    "notebook": notebook,
    "catalogue": lambda relight: recovery(relight, "catalogue", 2.5),
    "allocations": lambda relight: recovery(relight, "allocations", 2.5),
    "small-operation": small_operation,
    "reset": reset,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("relight", help="the relight program")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, help="run only these rows")
    options, status = parser.parse_args(), 0
    for name in options.only:
        try:
            ROWS[name](options.relight)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{name}: FAILED: {error}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
