"""Where on the GPU an array's bytes are, whichever library made it."""

import ctypes
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# DLPack's numbers for a CUDA device and for managed memory.
_DLPACK_GPUS = 2, 13

_INTERFACE = "__cuda_array_interface__"
_UNREADABLE = "protect the plain arrays that it is made of, or leave it out"


@dataclass(frozen=True)
class Span:
    """The bytes of one array."""

    address: int
    length: int
    # What keeps the bytes alive, if the array itself does not.
    owner: object = None


class _DLTensor(ctypes.Structure):
    """The structure of this name in dlpack.h, with which a `dltensor` capsule begins."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def has(value: object, *names: str) -> bool:
    """Whether `value` defines these. Unlike `hasattr`, it counts a property that raises."""
    return all(inspect.getattr_static(value, name, has) is not has for name in names)


def is_array(value: object) -> bool:
    """Whether `value` says that it is an array, on any device."""
    return (
        has(value, _INTERFACE)
        or has(value, "__dlpack_device__")
        or has(value, "is_cuda", "data_ptr")
    )


def is_tensor(value: object) -> bool:
    """Whether `value` can be read as a PyTorch tensor."""
    return all(hasattr(value, name) for name in ("is_cuda", "data_ptr", "element_size", "stride"))


def is_elsewhere(array: Any) -> bool:
    """Whether the array is known not to be on a GPU."""
    if hasattr(array, "is_cuda"):
        return not array.is_cuda
    try:
        return array.__dlpack_device__()[0] not in _DLPACK_GPUS
    except Exception:  # noqa: BLE001 - an array that cannot say may be on a GPU.
        return False


def locate(label: str, array: Any) -> Span:
    """Raises `ValueError` if the array is not one run of bytes, or does not say where they are."""
    if is_tensor(array):
        return _of_tensor(label, array)
    try:
        interface = array.__cuda_array_interface__
    except Exception as refusal:  # noqa: BLE001 - libraries refuse with exceptions of all kinds.
        # The interface has no names for types such as bfloat16, and DLPack has.
        try:
            capsule = array.__dlpack__()
        except Exception as error:
            cause = error if has(array, "__dlpack__") else refusal
            message = f"{label} does not say where its memory is ({cause}); {_UNREADABLE}"
            raise ValueError(message) from error
        return _of_capsule(label, capsule)
    return _of_interface(label, interface)


def _of_tensor(label: str, tensor: Any) -> Span:
    """PyTorch's array interface refuses parameters and some types, so it is not used."""
    try:
        address, width, strides = tensor.data_ptr(), tensor.element_size(), tensor.stride()
    except RuntimeError as error:
        raise ValueError(f"{label} is not dense; protect the tensors that it is made of") from error
    return _span(label, address, width, tensor.shape, [stride * width for stride in strides])


def _of_interface(label: str, interface: dict[str, Any]) -> Span:
    # The type is written as in NumPy, such as `<f4`, or `<M8[ns]` for dates.
    typestr = interface["typestr"]
    match = re.fullmatch(r"[<>|=]([biufcmMSUV])(\d+)(\[\w+\])?", typestr)
    if not match:
        raise ValueError(f"{label} has elements of the unknown type {typestr!r}; {_UNREADABLE}")
    # The number counts bytes, except in Unicode text, where it counts characters of four bytes.
    width = int(match[2]) * (4 if match[1] == "U" else 1)
    return _span(label, interface["data"][0], width, interface["shape"], interface.get("strides"))


def mask_of(array: Any) -> object:
    """The second array that says which elements of `array` are valid, or None."""
    try:
        return None if is_tensor(array) else array.__cuda_array_interface__.get("mask")
    except Exception:  # noqa: BLE001 - `locate` deals with an interface that raises.
        return None


def _of_capsule(label: str, capsule: object) -> Span:
    # The capsule is only read, so it still releases the array when it is itself released.
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)
    tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
    width, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits:
        raise ValueError(f"{label} has elements that are not whole bytes; protect a view as bytes")
    strides = [it * width for it in tensor.strides[: tensor.ndim]] if tensor.strides else None
    shape = tensor.shape[: tensor.ndim]
    span = _span(label, tensor.data + tensor.byte_offset, width, shape, strides)
    return Span(span.address, span.length, owner=capsule)


def _span(
    label: str, address: int, width: int, shape: Sequence[int], strides: Sequence[int] | None
) -> Span:
    if 0 in shape:
        return Span(0, 0)
    if strides is None:
        return Span(address, width * math.prod(shape))
    length = width
    for stride, size in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        # What lies in a gap may change rightly, and would be blamed on this tensor.
        if size > 1 and abs(stride) > length:
            raise ValueError(
                f"{label} is a view with gaps; protect the tensor that it is a view of"
            )
        length += abs(stride) * (size - 1)
        address += min(stride, 0) * (size - 1)
    return Span(address, length)
