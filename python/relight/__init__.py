"""A CUDA fault becomes an exception, and the process goes on with its tensors.

    import relight
    relight.enable()  # Before anything loads the CUDA driver.
    import torch

    try:
        with relight.guard(timeout=5):
            out = model(batch)
    except relight.KernelFault as fault:
        print(fault)

Importing this package loads nothing and changes nothing.

PYTEST_DONT_REWRITE: this word stops pytest from warning when the package is imported before it.
"""

import importlib
from types import ModuleType
from typing import Any

from ._culprit import Culprit
from ._dropin import enable
from ._errors import Error, KernelFault, KernelTimeout, RecoveryError
from ._guard import guard, recover
from ._health import Health, Unavailable, health, set_breaker
from ._isolated import batched, isolated
from ._protect import changed, protect, unprotect
from ._report import Report

__all__ = [
    "Culprit",
    "Error",
    "Health",
    "KernelFault",
    "KernelTimeout",
    "RecoveryError",
    "Report",
    "Unavailable",
    "batched",
    "changed",
    "enable",
    "guard",
    "health",
    "isolated",
    "protect",
    "recover",
    "set_breaker",
    "unprotect",
]


def load_ipython_extension(shell: Any) -> None:
    """Runs for `%load_ext relight`."""
    from . import _ipython

    _ipython.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Runs for `%unload_ext relight`."""
    from . import _ipython

    _ipython.unload(shell)


def __getattr__(name: str) -> ModuleType:
    if name in ("continuous_batching", "lightning", "torch", "transformers", "triton"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
