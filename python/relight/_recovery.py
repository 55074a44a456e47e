"""One recovery by the drop-in driver, and its report."""

import ctypes
import json

from . import _jax, _protect, _regions
from ._dropin import if_loaded, library
from ._errors import RecoveryError
from ._report import Report, make_report

# The constants of relight_dropin.h.
ACCEPT_LOSS, FORCE = 1, 2
_TEXT, _JSON = 0, 1

_RUNTIMES = "libcudart.so.11.0", "libcudart.so.12", "libcudart.so.13"


def run(flags: int) -> Report:
    """Recovers if there is a fault, and raises `RecoveryError` if that does not work."""
    has_failed = library().relight_guard_recover(flags) != 0
    details, headline = json.loads(_report(_JSON)), _report(_TEXT).partition("\n")[0]
    changed = tensors = None
    if details["outcome"] == "recovered":
        clear_last_error()
        changed = _protect.changed_after_recovery()
        tensors = _protect.locations() if details["blame"]["culprit"] else None
    report = make_report(details, headline, changed, tensors, _regions.whole())
    if has_failed:
        raise RecoveryError(str(report), report)
    if report.outcome == "recovered" and _jax.is_dead():
        raise RecoveryError(f"{_jax.DEAD}\n{report}", report)
    return report


def clear_last_error() -> None:
    """The runtime keeps this thread's last error, and would blame the next launch for it."""
    for runtime in filter(None, map(if_loaded, _RUNTIMES)):
        runtime.cudaGetLastError()


def _report(form: int) -> str:
    text = ctypes.create_string_buffer(library().relight_report(form, None, 0) + 1)
    library().relight_report(form, text, len(text))
    return text.value.decode()
