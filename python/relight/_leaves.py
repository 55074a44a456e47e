"""Finding the GPU arrays within a value, such as a module or a list, and a label for each."""

import dataclasses
import gc
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from types import FrameType, FunctionType, ModuleType
from typing import Any

from . import _arrays

_SCALARS = str, bytes, int, float, complex, type(None)
# These hold code and not data, and the whole program can be reached from them.
_CODE = type, ModuleType, FunctionType, FrameType


def find(label: str, value: object) -> tuple[dict[str, object], dict[str, object]]:
    """Gives the GPU arrays in `value`, and then the objects of unknown kinds, each by its label."""
    arrays: dict[str, object] = {}
    others: dict[str, object] = {}

    def visit(label: str, value: object, within: frozenset[int]) -> None:
        if isinstance(value, (*_SCALARS, type)) or id(value) in within:
            return
        parts = _parts(value)
        if parts is None:
            # Two keys of a mapping can be written alike.
            while label in arrays or label in others:
                label += "'"
            if not _is_array(value):
                others[label] = value
            elif not _arrays.is_elsewhere(value):
                arrays[label] = value
                parts = [(".mask", _arrays.mask_of(value))]
        for suffix, part in parts or ():
            visit(label + suffix, part, within | {id(value)})

    visit(label, value, frozenset())
    return arrays, others


def _is_array(value: object) -> bool:
    # A proxy has the attributes of its array without defining them.
    return (
        _arrays.is_array(value)
        or _arrays.is_tensor(value)
        or hasattr(value, "__cuda_array_interface__")
    )


def _parts(value: Any) -> list[tuple[str, object]] | None:
    """What a container holds, each with the end of its label. None if it is no container."""
    if isinstance(value, Mapping):
        return [(_subscript(at, key), part) for at, (key, part) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque | set | frozenset | MappingView):
        return [(f"[{at}]", part) for at, part in enumerate(value)]  # type: ignore[arg-type]
    if _arrays.has(value, "__tensor_flatten__"):
        # A sharded or quantised PyTorch tensor keeps its bytes in other tensors.
        names = value.__tensor_flatten__()[0]
    elif _arrays.is_array(value):
        return None
    elif hasattr(value, "named_parameters"):
        named = *value.named_parameters(), *value.named_buffers()
        return [(f".{name}", part) for name, part in named]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return None
    return [(f".{name}", getattr(value, name, None)) for name in names]


def _subscript(at: int, key: object) -> str:
    # An optimizer's state has tensors as keys, and the text of a tensor changes with its values.
    return f"[key {at}]" if _arrays.is_array(key) else f"[{key!r}]"


def may_hide_arrays(value: object) -> bool:
    """Whether an object of an unknown kind refers to a GPU array, or might yield one."""
    if isinstance(value, Iterator):
        return True
    waiting, seen = [value], {id(value)}
    while waiting:
        it = waiting.pop()
        if issubclass(type(it), _SCALARS + _CODE):
            continue
        if not _arrays.is_array(it):
            found = {id(part): part for part in gc.get_referents(it) if id(part) not in seen}
            seen.update(found)
            waiting += found.values()
        elif not _arrays.is_elsewhere(it):
            return True
    return False
