"""What a recovery found, and how that is put into words."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._arrays import Span
from ._culprit import Culprit, describe_inputs, describe_launch, make_culprit

# A report names this many things of a kind in its text. A stream has this many suspects at most.
_SHOWN = 16

# The faults in CUDA's own words, which are those that people search for.
_FAULTS = {
    700: "made an illegal memory access",
    702: "ran for too long",
    710: "triggered a device-side assert",
    714: "overflowed its stack",
    715: "met an illegal instruction",
    716: "used a misaligned address",
    717: "used an address in the wrong address space",
    718: "jumped to an invalid address",
    719: "trapped, or failed in an unspecified way",
}

# A program can do nothing about the variables of NVIDIA's libraries.
_LIBRARIES = "cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "nccl"


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a recovery found, did and lost. `str` gives it in a few lines."""

    outcome: str
    """`recovered` or `nothing-wrong`; in a `RecoveryError`, `refused`, `failed` or `unavailable`."""
    code: int | None
    """The fault's `CUresult`, which is 702 after a kill."""
    suspects: tuple[str, ...]
    """The kernels that may have been running, the latest last."""
    culprit: Culprit | None = None
    """The launch that faulted or hung, if that is certain."""
    assertion: str | None = None
    """The device-side assertion that failed, with its file, line, block and thread."""
    incident: str | None = None
    """The bundle in which the culprit's launch was saved, for `relight replay`."""
    changed: tuple[str, ...]
    """The protected tensors that have changed, or that could not be read."""
    whole: tuple[str, ...] = ()
    """The names of what is read-only, and so certainly unchanged."""
    seconds: float
    """How long the recovery took."""
    simulated: bool
    """Whether the driver is the simulator."""
    details: dict[str, Any] = field(repr=False)
    """The drop-in driver's whole report, as JSON would give it."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def make_report(
    details: dict[str, Any],
    headline: str,
    changed: list[str] | None,
    tensors: Mapping[str, Span] | None = None,
    whole: tuple[str, ...] = (),
) -> Report:
    """`changed` is None if no tensor was checked. `tensors` are the protected ones."""
    fault, blame = details["fault"] or {}, details["blame"]
    culprit = make_culprit(blame["culprit"], tensors or {}) if blame["culprit"] else None
    assertion = _assertion(blame["assertion"]) if blame["assertion"] else None
    has_recovered = details["outcome"] == "recovered"
    lines = [_headline(details) if has_recovered and fault else headline]
    lines += [assertion] if assertion else []
    if culprit:
        lines += describe_launch(culprit, "Culprit") + describe_inputs(culprit)
    else:
        lines += _suspects(blame)
    if has_recovered:
        lines += _consequences(details, changed)
        lines += [f"Read-only, and so certainly whole: {_list([*whole])}."] if whole else []
    elif details["outcome"] == "refused" and details["not_carried"]:
        lines.append("In Python, relight.recover(accept_loss=True) accepts the loss.")
    if blame["suspects"] and not blame["precise"]:
        lines.append(
            "To see the line that launched it, use relight.guard(precise=True) "
            "or `relight run --precise`."
        )
    if blame["incident"]:
        lines.append(f"To run that launch again: relight replay {shlex.quote(blame['incident'])}")
    return Report(
        outcome=details["outcome"],
        code=fault.get("code"),
        suspects=tuple(suspect["kernel"] for suspect in fault.get("suspects", ())),
        culprit=culprit,
        assertion=assertion,
        incident=blame["incident"],
        changed=tuple(changed or ()),
        whole=whole,
        seconds=_seconds(details),
        simulated=details["simulated"],
        details=details,
        _text="\n".join(lines),
    )


def _seconds(details: dict[str, Any]) -> float:
    return float(details["time"]["secs"] + details["time"]["nanos"] / 1e9)


def _headline(details: dict[str, Any]) -> str:
    fault = details["fault"]
    if fault["cause"] == "killed":
        trouble = f"The GPU's kernels were killed for {fault['call']}"
    elif fault["code"] in _FAULTS:
        trouble = f"A GPU kernel {_FAULTS[fault['code']]} (CUDA error {fault['code']})"
    else:
        trouble = f"The GPU failed with CUDA error {fault['code']}"
    is_simulated = details["simulated"]
    time = "on the simulated driver" if is_simulated else f"in {_seconds(details) * 1000:.0f} ms"
    return f"{trouble}. relight has recovered {time}, and the program can go on."


def _assertion(found: dict[str, Any]) -> str:
    others = f" and {found['threads'] - 1} more" if found["threads"] > 1 else ""
    return (
        f"Assertion `{found['text']}` failed at {found['file']}:{found['line']}, "
        f"in block {found['block']}, thread {found['thread']}{others}."
    )


def _suspects(blame: dict[str, Any]) -> list[str]:
    if running := blame["running"]:
        lines = ["The culprit is not certain. This is what was running:"]
        for launch in running[:_SHOWN]:
            lines += describe_launch(make_culprit(launch, {}), f"On {launch['stream']}", 1)
        return lines + ([f"And {len(running) - _SHOWN} more."] if running[_SHOWN:] else [])
    names, likeliest = blame["suspects"], blame["likeliest"]
    if len(names) < 2:
        return [f"Suspect kernel: {name}." for name in names]
    if likeliest:
        others = _list([name for name in names if name != likeliest])
        return [f"Likeliest kernel: {likeliest}.", f"Other suspects, the latest last: {others}."]
    return [f"Suspect kernels, the latest last: {_list(names)}."]


def _consequences(details: dict[str, Any], changed: list[str] | None) -> list[str]:
    lines = []
    if count := details["blame"]["launches_not_run"]:
        launches = "later launch" if count == 1 else "later launches"
        first = details["blame"]["kernels_not_run"][0]
        lines.append(f"{count} {launches} never ran, beginning with {first}.")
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
    if own := [it for it in details["variables_reset"] if not it.lower().startswith(_LIBRARIES)]:
        names = _list(own)
        lines.append(f"Device variables have their first values again, at new addresses: {names}.")
    if details["captures_ended"]:
        lines.append("The capture of a CUDA graph was ended; capture it again.")
    if details["not_carried"]:
        lines.append(f"Lost: {_list([lost['what'] for lost in details['not_carried']])}.")
    return lines


def _list(items: list[str]) -> str:
    hidden = len(items) - _SHOWN
    return (f"({hidden} more), " if hidden > 0 else "") + ", ".join(items[-_SHOWN:])
