"""Loading the drop-in driver, and the functions of it that this package calls."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from . import _children
from ._errors import Error

NATIVE = Path(__file__).parent / "_native"

_VERSION = 1
_RUN_IT = "start the program with `python -m relight run -- python ...`"

# Each function's result, and then its arguments. dropin/src/exports/ describes them.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "relight_guard_open": (c_bool, c_uint64, c_uint64),
    "relight_guard_make_precise": (None, c_uint64),
    "relight_guard_task": (c_uint64,),
    "relight_guard_has_killed": (c_bool, c_uint64),
    "relight_guard_close": (c_bool, c_uint64),
    "relight_guard_wait": (c_uint,),
    "relight_guard_notices": (c_uint64,),
    "relight_guard_recover": (c_uint, c_uint),
    "relight_guard_digest": (c_uint, c_void_p, c_size_t),
    "relight_guard_listen": (None,),
    "relight_guard_acknowledge": (None,),
    "relight_guard_own_work": (c_uint64,),
    "relight_guard_forget_losses": (None,),
    "relight_guard_expect_isolated": (None,),
    "relight_guard_isolate": (c_bool, c_bool),
    "relight_guard_has_used_spoilt": (c_bool,),
    "relight_guard_has_spoilt": (c_bool,),
    "relight_guard_is_spoilt": (c_bool, c_size_t, c_size_t),
    "relight_health": (c_uint,),
    "relight_report": (c_size_t, c_int, c_char_p, c_size_t),
}

# These keep the GIL, since they never wait for the GPU, or for a thread that could need Python. A
# caller that gave it up would wait for a busy thread to give it back, in every step of a server.
_BRIEF = (
    "relight_guard_open",
    "relight_guard_has_killed",
    "relight_guard_close",
    "relight_guard_notices",
    "relight_guard_isolate",
    "relight_guard_has_used_spoilt",
)

_library: ctypes.CDLL | None = None
_expects_isolated = False


def enable() -> None:
    """Puts the drop-in driver in the place of CUDA's, for this process and those that it starts.

    Call it before anything loads the driver, which `import torch` may do. Calling it again, or
    under `relight run`, does nothing.

    Raises:
        Error: the driver is loaded already.
    """
    library()


def library() -> ctypes.CDLL:
    """The drop-in, which is enabled first if need be. No wait in it holds the GIL."""
    global _library
    if _library is None:
        # The drop-in has the driver's soname, so whoever asks for that later gets the drop-in.
        _library = _declare(if_loaded("libcuda.so.1") or _load())
        if _expects_isolated:
            _library.relight_guard_expect_isolated()
    return _library


def expect_isolated() -> None:
    """Tells the drop-in that the program has an isolated function, once the drop-in is loaded."""
    global _expects_isolated
    _expects_isolated = True
    # Under `relight run` it is at work before this package has called it.
    found = if_loaded("libcuda.so.1")
    if found and hasattr(found, "relight_guard_expect_isolated"):
        found.relight_guard_expect_isolated()


def if_loaded(soname: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    except OSError:
        return None


def _load() -> ctypes.CDLL:
    path = NATIVE / "librelight_dropin.so"
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"the drop-in driver did not load ({error}); install relight again") from None
    _children.pass_on(NATIVE / "relight", path)
    return loaded


def _declare(found: ctypes.CDLL) -> ctypes.CDLL:
    if not hasattr(found, "relight_recover"):
        raise Error(
            "the CUDA driver is loaded already, so relight cannot take its place; start again, with "
            "relight.enable() or `%load_ext relight` before `import torch` and other GPU "
            f"libraries, or {_RUN_IT}"
        )
    has_all = all(hasattr(found, name) for name in (*_FUNCTIONS, "relight_guard_version"))
    if not has_all or found.relight_guard_version() != _VERSION:
        raise Error(f"the drop-in driver of another version of relight is loaded; {_RUN_IT}")
    for name, (result, *arguments) in _FUNCTIONS.items():
        prototype = ctypes.PYFUNCTYPE if name in _BRIEF else ctypes.CFUNCTYPE
        setattr(found, name, prototype(result, *arguments)((name, found)))
    return found
