"""Giving the drop-in driver to the programs that this process starts, as `relight run` does."""

import os
import subprocess
import warnings
from pathlib import Path

_VARIABLES = "LD_PRELOAD", "LD_LIBRARY_PATH", "RELIGHT_DRIVER"


def pass_on(program: Path, library: Path) -> None:
    """Takes over the variables that `relight run`, which is `program`, would set for `library`."""
    show = "printf '%s\\0' " + " ".join(f'"${name}"' for name in _VARIABLES)
    try:
        shown = subprocess.run(
            [program, "run", "--", "/bin/sh", "-c", show],
            env={**os.environ, "RELIGHT_DROPIN": str(library)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        problem = f"child processes will not have relight ({error}); call relight.enable() in each"
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
        return
    values = os.fsdecode(shown.stdout).split("\0")
    os.environ.update(it for it in zip(_VARIABLES, values, strict=False) if it[1])
