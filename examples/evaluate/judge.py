"""The verdict on one candidate."""

import contextlib
import hashlib
import importlib.machinery
import os
import random
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import triton.errors
import triton.testing

import relight

Verdict = Literal["right", "wrong", "fault", "hang", "does not compile"]


@dataclass
class Result:
    candidate: str
    verdict: Verdict
    detail: str = ""
    # The median time of one run, for a candidate that gave a result.
    milliseconds: float | None = None

    def __str__(self) -> str:
        time = "" if self.milliseconds is None else f"{self.milliseconds:.4f} ms"
        summary = self.detail.partition("\n")[0][:100]
        return f"{self.candidate:32} {self.verdict:16} {time:>12}  {summary}".rstrip()


class BadReference(Exception):
    """Nothing can be judged, and no candidate is to blame."""


def load(path: Path) -> Any:
    """The module in a Python or CUDA file."""
    name = "judged_" + hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    if path.suffix == ".cu":
        from torch.utils import cpp_extension

        return cpp_extension.load(name, [str(path)])
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    importlib.machinery.SourceFileLoader(name, str(path)).exec_module(module)
    return module


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Judge:
    def __init__(self, reference: Path, timeout: float, tolerance: float | None) -> None:
        self.path, self.timeout, self.tolerance = reference, timeout, tolerance
        # The reference's own tensors and modules, which no candidate can write.
        self.weights: list[Any] = []
        self.load_reference()
        self.with_reference(0, lambda arguments: self.reference.reference(*arguments))

    def load_reference(self) -> None:
        try:
            with relight.guard():
                torch.manual_seed(0)
                self.reference = load(self.path)
        except Exception as error:
            raise BadReference(f"{self.path} did not load: {describe(error)}") from error
        for name, value in vars(self.reference).items():
            if isinstance(value, torch.Tensor | torch.nn.Module):
                try:
                    self.weights.append(relight.torch.read_only(value, name))
                except TypeError:
                    pass  # It is on the CPU.
                except ValueError as error:
                    raise BadReference(f"{self.path} cannot be kept whole: {error}") from error

    def with_reference(self, seed: int, work: Callable[[Any], Any]) -> Any:
        """Gives `work` the inputs for this seed."""
        try:
            with contextlib.ExitStack() as lifted, relight.guard(), torch.no_grad():
                # The reference may update its own buffers, as a batch norm does.
                for weights in self.weights:
                    lifted.enter_context(relight.torch.writable(weights))
                torch.manual_seed(seed)
                return work(self.reference.inputs())
        except Exception as error:
            raise BadReference(f"{self.path} does not work: {describe(error)}") from error

    def judge(self, path: Path) -> Result:
        try:
            return self.try_out(path)
        except relight.KernelTimeout as timeout:
            return Result(path.name, "hang", str(timeout))
        except relight.KernelFault as fault:
            return Result(path.name, "fault", str(fault))

    def try_out(self, path: Path) -> Result:
        # New inputs each time, so that no right answer is lying in memory that is used again.
        seed = random.SystemRandom().getrandbits(32)
        arguments, run = self.with_reference(seed, lambda arguments: arguments), None
        try:
            with relight.guard(self.timeout), torch.no_grad():
                run = load(path).run
                returned = run(*arguments)
            difference = self.compare(seed, returned, arguments)
            with relight.guard(10 * self.timeout + 10), torch.no_grad():
                time = time_of(lambda: run(*arguments))
        except (relight.KernelFault, relight.KernelTimeout, relight.RecoveryError, BadReference):
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a candidate may raise anything.
            # Triton compiles a kernel at its first launch.
            is_unbuilt = run is None or isinstance(error, triton.errors.TritonError)
            return Result(path.name, "does not compile" if is_unbuilt else "wrong", describe(error))
        return Result(path.name, "wrong" if difference else "right", difference, time)

    def compare(self, seed: int, returned: Any, arguments: Any) -> str:
        """How the candidate differs from the reference, if it does."""
        expected, left = self.with_reference(seed, lambda it: (self.reference.reference(*it), it))
        limits = {"rtol": self.tolerance, "atol": self.tolerance, "equal_nan": True}
        for what, ours, theirs in ("result", returned, expected), ("arguments", arguments, left):
            try:
                with relight.guard(self.timeout):
                    torch.testing.assert_close(ours, theirs, **limits)
            except (AssertionError, TypeError) as error:
                return f"{what}: {' '.join(str(error).split())}"
        return ""


def time_of(run: Callable[[], object]) -> float:
    return float(triton.testing.do_bench(run, warmup=10, rep=50, return_mode="median"))
