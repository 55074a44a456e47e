"""Tensors that must not change, and the digests by which a change is noticed."""

import ctypes
from contextlib import suppress

from . import _arrays, _leaves
from ._dropin import library
from ._errors import Error

# For each tensor within a protected value, by its label: the length in bytes, and the digest.
_Digests = dict[str, tuple[int, int]]

_protected: dict[str, tuple[object, _Digests]] = {}


class _Range(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("bytes", ctypes.c_size_t),
        ("digest", ctypes.c_uint64),
    )


def protect(**tensors: object) -> None:
    """Names tensors that must not change. Each later recovery's report says whether they did.

    A value is a PyTorch tensor or module, an array with `__cuda_array_interface__` or DLPack, or a
    list, tuple, set, mapping or dataclass of those. It is kept alive until `unprotect`. This waits
    for the GPU and takes a digest there, so call it again after a change that you meant.

    Raises:
        TypeError: a value holds no GPU tensor, or holds one in an object of another kind.
        ValueError: a tensor is a view with gaps, is not dense, or does not say where it is.
        Error: the GPU could not read it.
    """
    _protected.update({name: (it, _first_digests(name, it)) for name, it in tensors.items()})


def unprotect(*names: str) -> None:
    """Forgets the tensors of these names, or with no name all of them."""
    for name in names or list(_protected):
        _protected.pop(name, None)


def changed() -> list[str]:
    """Names the protected tensors that differ from when they were protected. It waits for the GPU.

    A wild store need not cause a fault, so this is worth asking after any kernel in doubt.

    Raises:
        Error: the GPU could not read them.
    """
    return [label for name, known in list(_protected.items()) for label in _differing(name, *known)]


def changed_after_recovery() -> list[str] | None:
    """None if nothing is protected. What cannot be read counts as changed."""
    labels = []
    for name, known in list(_protected.items()):
        try:
            labels += _differing(name, *known)
        except Exception:  # noqa: BLE001 - a library's error must not hide the recovery's report.
            labels.append(name)
    return labels if _protected else None


def locations() -> dict[str, _arrays.Span]:
    """Where each protected tensor is now, as far as that can be found."""
    spans = {}
    for name, (value, _) in list(_protected.items()):
        # A library's error must not hide the recovery's report.
        with suppress(Exception):
            for label, array in _leaves.find(name, value)[0].items():
                spans[label] = _arrays.locate(label, array)
    return spans


def _first_digests(name: str, value: object) -> _Digests:
    """Covers every GPU array in `value`, or raises."""
    arrays, others = _leaves.find(name, value)
    for label, other in others.items():
        if _leaves.may_hide_arrays(other):
            raise TypeError(
                f"{label}, of type {type(other).__name__}, is no container that protect can look "
                "into; give its tensors in a list or a mapping, such as its state_dict()"
            )
    if not arrays:
        kind = type(value).__name__
        raise TypeError(f"{name}, of type {kind}, holds no GPU tensor; move it to the GPU first")
    return _digests(name, {label: _arrays.locate(label, it) for label, it in arrays.items()})


def _differing(name: str, value: object, before: _Digests) -> list[str]:
    # Addresses are looked up each time, since a tensor can be given other memory.
    arrays, spans = _leaves.find(name, value)[0], {}
    for label in before.keys() & arrays.keys():
        # An array that can no longer be located gets no digest, and so counts as changed.
        with suppress(ValueError):
            spans[label] = _arrays.locate(label, arrays[label])
    now = _digests(name, spans)
    return [label for label, digest in before.items() if now.get(label) != digest]


def _digests(name: str, spans: dict[str, _arrays.Span]) -> _Digests:
    if not spans:
        return {}
    ranges = (_Range * len(spans))(*(_Range(it.address, it.length) for it in spans.values()))
    code = library().relight_guard_wait() or library().relight_guard_digest(ranges, len(ranges))
    if code:
        raise Error(
            f"the GPU could not read {name} (CUDA error {code}); after a fault call "
            "relight.recover() first, and during the capture of a graph wait for its end"
        )
    return {label: (it.bytes, it.digest) for label, it in zip(spans, ranges, strict=True)}
