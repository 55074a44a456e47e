"""Device memory that can be made read-only, through the driver's virtual-memory calls.

The drop-in brings such memory back after a recovery, with its access as it was.
"""

import _thread
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ._dropin import library
from ._errors import Error

# The constants of cuda.h.
_OUT_OF_MEMORY = 2
_PINNED = _ON_DEVICE = 1
_READ, _READ_WRITE = 1, 3


class _Properties(ctypes.Structure):
    """`CUmemAllocationProp`."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """`CUmemAccessDesc`."""

    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


class NoRoom(Error):
    """The GPU has too little free memory for a region."""


# Gives an address within each of a value's arrays.
Locate = Callable[[object], Iterable[int]]

_regions: "weakref.WeakValueDictionary[int, Region]" = weakref.WeakValueDictionary()
_changing = threading.RLock()
# What has been made read-only, by its `id`.
_vouched: dict[int, tuple["weakref.ref[object]", str, Locate]] = {}


class Region:
    """One mapping, which is writable until it is sealed, and lasts as long as this object.

    A context of the device must be current. No change of access waits for queued work.
    """

    def __init__(self, device: int, length: int) -> None:
        properties, granule = _Properties(_PINNED, 0, _ON_DEVICE, device), c_size_t()
        _call("cuMemGetAllocationGranularity", byref(granule), byref(properties), 0)
        size = c_size_t(-(-length // granule.value) * granule.value)
        address, handle, none = c_uint64(), c_uint64(), c_uint64()
        with ExitStack() as undo:
            _call("cuMemAddressReserve", byref(address), size, granule, none, none)
            undo.callback(library().cuMemAddressFree, address, size)
            _call("cuMemCreate", byref(handle), size, byref(properties), none)
            try:
                _call("cuMemMap", address, size, none, handle, none)
            finally:
                # The mapping keeps the memory alive.
                library().cuMemRelease(handle)
            undo.callback(library().cuMemUnmap, address, size)
            self.device, self.address, self.length = device, address.value, size.value
            self._set_access(_READ_WRITE)
            # As the process exits, the driver frees it.
            weakref.finalize(self, _free, undo.pop_all()).atexit = False
        self._writers = 1
        self.is_sealed = False
        _regions[self.address] = self

    def seal(self) -> None:
        """Ends the making of the region, or one `unseal`. The last of those makes it read-only."""
        with _changing:
            if self._writers == 1:
                self._set_access(_READ)
                self.is_sealed = True
            self._writers -= 1

    def unseal(self) -> None:
        with _changing:
            if self._writers == 0:
                self._set_access(_READ_WRITE)
                self.is_sealed = False
            self._writers += 1

    def _set_access(self, flags: int) -> None:
        access = _Access(_ON_DEVICE, self.device, flags)
        span = c_uint64(self.address), c_size_t(self.length)
        _call("cuMemSetAccess", *span, byref(access), c_size_t(1))


def find(address: int) -> Region | None:
    """The region in which an address lies."""
    regions = (reference() for reference in _regions.valuerefs())
    return next((it for it in regions if it and 0 <= address - it.address < it.length), None)


def vouch_for(value: object, name: str, locate: Locate) -> None:
    """Has reports name `value` as whole, for as long as all that `locate` finds of it is sealed."""
    key = id(value)
    _vouched[key] = weakref.ref(value, lambda _: _vouched.pop(key, None)), name, locate


def name_of(value: object) -> str | None:
    return _vouched[id(value)][1] if id(value) in _vouched else None


def whole() -> tuple[str, ...]:
    """The names of the values that no kernel can have written."""
    names = []
    for reference, name, locate in _vouched.copy().values():
        # A library's error must not hide the recovery's report.
        with suppress(Exception):
            regions = [find(address) for address in locate(reference())]
            if regions and all(region and region.is_sealed for region in regions):
                names.append(name)
    return tuple(names)


def _free(undo: ExitStack) -> None:
    """Waits for the kernels that may be reading the region, and unmaps it.

    Any thread may drop the last tensor. If that thread waited, it would use up its one notice of
    lost work, so another thread does.
    """

    def wait_and_unmap() -> None:
        try:
            library().relight_guard_wait()
            undo.close()
        finally:
            done.release()

    done = _thread.allocate_lock()
    done.acquire()
    _thread.start_new_thread(wait_and_unmap, ())
    done.acquire()


def _call(name: str, *arguments: object) -> None:
    code = getattr(library(), name)(*arguments)
    if code == _OUT_OF_MEMORY:
        raise NoRoom("the GPU has no room for the read-only memory; free some, and call again")
    if code:
        raise Error(
            f"read-only memory could not be set up, as {name} gave CUDA error {code}; after a fault "
            "call relight.recover() first, and otherwise see what `relight doctor` says"
        )
