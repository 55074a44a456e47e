"""What a recovery found, and how that is put into words."""

import re
from dataclasses import dataclass, field
from typing import Any

# A report names this many things of a kind in its text.
_SHOWN = 10
_LONGEST_NAME = 80


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a recovery found, did and lost. `str` gives it in a few lines."""

    outcome: str
    """`recovered` or `nothing-wrong`; in a `RecoveryError`, `refused`, `failed` or `unavailable`."""
    code: int | None
    """The fault's `CUresult`, which is 702 after a kill."""
    suspects: tuple[str, ...]
    """The kernels that nobody had seen finish, the latest last."""
    changed: tuple[str, ...]
    """The protected tensors that have changed, or that could not be read."""
    seconds: float
    """How long the recovery took."""
    simulated: bool
    """Whether the driver is the simulator."""
    details: dict[str, Any] = field(repr=False)
    """The drop-in driver's whole report, as JSON would give it."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def make_report(details: dict[str, Any], headline: str, changed: list[str] | None) -> Report:
    """`changed` is None if no tensor was checked."""
    fault = details["fault"] or {}
    suspects = tuple(suspect["kernel"] for suspect in fault.get("suspects", ()))
    lines = [headline]
    if suspects:
        which = "kernel" if len(suspects) == 1 else "kernels, the latest last"
        distinct = dict.fromkeys(map(_shorten, reversed(suspects)))
        lines.append(f"Suspect {which}: {_list([*reversed(distinct)])}.")
    if details["outcome"] == "recovered":
        lines += _consequences(details, changed)
    elif details["outcome"] == "refused" and details["not_carried"]:
        lines.append("In Python, relight.recover(accept_loss=True) accepts the loss.")
    return Report(
        outcome=details["outcome"],
        code=fault.get("code"),
        suspects=suspects,
        changed=tuple(changed or ()),
        seconds=details["time"]["secs"] + details["time"]["nanos"] / 1e9,
        simulated=details["simulated"],
        details=details,
        _text="\n".join(lines),
    )


def _consequences(details: dict[str, Any], changed: list[str] | None) -> list[str]:
    lines = []
    if details["fault"]:
        lines.append("Distrust what the GPU was computing or updating then, and compute it again.")
    if changed:
        lines.append(f"Protected tensors have changed, so load them again: {_list(changed)}.")
    elif changed is not None:
        lines.append("The protected tensors are unchanged.")
    elif details["fault"]:
        lines.append(
            "Other tensors are kept, unless a wild store hit one; relight.protect() checks for that."
        )
    if details["variables_reset"]:
        names = _list(details["variables_reset"])
        lines.append(f"Device variables have their first values again, at new addresses: {names}.")
    if details["captures_ended"]:
        lines.append("The capture of a CUDA graph was ended; capture it again.")
    if details["not_carried"]:
        lines.append(f"Lost: {_list([lost['what'] for lost in details['not_carried']])}.")
    return lines


def _shorten(kernel: str) -> str:
    """A C++ kernel's name without its types, which can fill a screen."""
    name = kernel.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split("[<(]", name, maxsplit=1)[0][:_LONGEST_NAME]


def _list(items: list[str]) -> str:
    hidden = len(items) - _SHOWN
    return (f"({hidden} more), " if hidden > 0 else "") + ", ".join(items[-_SHOWN:])
