"""The launch that caused a fault, and how that is put into words."""

import linecache
import os
import sysconfig
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._arrays import Span

# A message shows this many frames of a stack, and this many arguments.
_FRAMES, _ARGUMENTS = 5, 12
_POINTERS_OF_STRUCTURE = 4

# Parts of the paths of code that the user did not write.
_NOT_THE_USERS = (
    f"{os.sep}site-packages{os.sep}",
    f"{os.sep}dist-packages{os.sep}",
    f"{os.sep}torchinductor_",
    os.path.dirname(__file__) + os.sep,
    "<frozen ",
    "<eval_with_key>",
)


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The one launch that faulted or hung. Only precise mode knows more of it than its name."""

    __module__ = "relight"

    kernel: str
    """The kernel's whole name, as in `suspects`."""
    name: str
    """Its short name."""
    stack: traceback.StackSummary = field(repr=False, compare=False)
    """Python's stack at the launch, or at the launch of its graph, the innermost frame last."""
    capture_stack: traceback.StackSummary = field(repr=False, compare=False)
    """For a kernel of a graph that was captured in precise mode, the stack of that capture."""
    autograd_node: str | None
    """For a kernel of PyTorch's backward pass, its node, such as `EmbeddingBackward0`."""
    in_graph: bool
    """Whether it was part of a CUDA graph."""
    grid: tuple[int, ...] | None
    """How many blocks it has in each dimension."""
    block: tuple[int, ...] | None
    """How many threads each of those has."""
    arguments: tuple[str, ...] = field(repr=False)
    """Each argument in words, with what its pointers point into."""


def make_culprit(launch: dict[str, Any], tensors: Mapping[str, Span]) -> Culprit:
    """`tensors` are the protected ones."""
    launcher, shape = launch["launcher"] or {}, launch["shape"]
    capturer = launch["captured_by"] or {}
    return Culprit(
        kernel=launch["kernel"],
        name=launch["name"],
        stack=_stack(launcher),
        capture_stack=_stack(capturer),
        autograd_node=(capturer or launcher).get("autograd_node"),
        in_graph=launch["in_graph"],
        grid=tuple(shape["grid"]) if shape else None,
        block=tuple(shape["block"]) if shape else None,
        arguments=tuple(_argument(it, tensors) for it in launch["arguments"]),
    )


def _stack(launcher: dict[str, Any]) -> traceback.StackSummary:
    frames = launcher.get("python", ())
    return traceback.StackSummary.from_list(
        [traceback.FrameSummary(it["file"], it["line"], it["function"]) for it in frames]
    )


def _argument(argument: dict[str, Any], tensors: Mapping[str, Span]) -> str:
    pointers = [_pointer(it, tensors) for it in argument["pointers"][:_POINTERS_OF_STRUCTURE]]
    if argument["value"] and pointers:
        return f"{argument['value']}, among them {'; '.join(pointers)}"
    return str(argument["value"] or pointers[0])


def _pointer(pointer: dict[str, Any], tensors: Mapping[str, Span]) -> str:
    address, pointee = pointer["address"], pointer["pointee"]
    for name, tensor in tensors.items():
        if 0 <= address - tensor.address < tensor.length:
            return f"{address:#x}, at byte {address - tensor.address} of the tensor {name}"
    if pointee["kind"] == "allocation":
        kind = "a pinned" if pointee["pinned"] else "an"
        place = f"at byte {address - pointee['start']} of {kind} allocation of {pointee['bytes']}"
    else:
        place = {
            "mapping": "in memory that the program has mapped",
            "wild": "which looks wild: it is in no allocation",
        }.get(pointee["kind"], "in the host's memory or the driver's")
    return f"{address:#x}, {place}"


def _is_users(frame: traceback.FrameSummary) -> bool:
    is_standard = frame.filename.startswith(sysconfig.get_path("stdlib") + os.sep)
    return not (is_standard or any(part in frame.filename for part in _NOT_THE_USERS))


def describe_launch(culprit: Culprit, label: str, most_frames: int = _FRAMES) -> list[str]:
    """Names the kernel, and shows where it was launched."""
    heading = f"{label}: {culprit.name}"
    if culprit.in_graph:
        heading += ", in a CUDA graph"
    if culprit.autograd_node:
        heading += f", in the backward pass, for {culprit.autograd_node}"
    lines = [heading + (", launched from:" if culprit.stack else ".")]
    lines += _describe_stack(culprit.stack, most_frames)
    if culprit.capture_stack:
        lines += ["It was captured from:", *_describe_stack(culprit.capture_stack, most_frames)]
    return lines


def _describe_stack(stack: traceback.StackSummary, most_frames: int) -> list[str]:
    """The user's innermost lines. A library's are shown only if there are none of those."""
    lines = []
    for frame in ([it for it in stack if _is_users(it)] or stack)[-most_frames:]:
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        if source := linecache.getline(frame.filename, frame.lineno or 0).strip():
            lines.append(f"    {source}")
    return lines


def describe_inputs(culprit: Culprit) -> list[str]:
    """A wild pointer is shown however many arguments come before it."""
    lines = []
    if culprit.grid:
        lines.append(f"Its grid: {culprit.grid} blocks of {culprit.block} threads.")
    numbered = enumerate(culprit.arguments)
    shown = [f"  {at}: {it}" for at, it in numbered if at < _ARGUMENTS or "looks wild" in it]
    if hidden := len(culprit.arguments) - len(shown):
        shown.append(f"  and {hidden} more, in culprit.arguments")
    return lines + (["Its arguments:", *shown] if shown else [])
