"""Copies many tensors into one buffer, and sums it, with a single launch.

PyTorch would take a millisecond to look at some hundreds of tensors, in which the GPU is idle, and
would then have to read the buffer again for its sum.
"""

import functools
from collections.abc import Iterator, Sequence
from ctypes import addressof, byref, c_uint64, c_void_p
from importlib import resources

import torch

from .. import _block
from .._dropin import library
from .._errors import Error

# The kernel moves this many bytes at a time, and each of its blocks copies one tile.
_ALIGNMENT = 16
_TILE_BYTES = 128 << 10
_THREADS = 256

_NEVER = object()


def can_gather(piece: torch.Tensor, view: torch.Tensor) -> bool:
    """Whether copying the bytes at `piece`'s address to the dense `view` gives that its values."""
    is_plain = type(piece) is torch.Tensor and not (piece.is_conj() or piece.is_neg())
    is_alike = piece.is_contiguous() or piece.stride() == view.stride()
    return bool(piece.is_cuda and is_plain and is_alike and piece.data_ptr() % _ALIGNMENT == 0)


class Gather:
    """It keeps the pieces' addresses, so it is good only for as long as they keep their memory."""

    def __init__(
        self, pieces: Sequence[torch.Tensor], offsets: Sequence[int], buffer: torch.Tensor
    ) -> None:
        self._buffer = buffer
        self._tiles = torch.tensor([*_tiles(pieces, offsets)], device="cpu")
        self._tiles_on_gpu = torch.empty_like(self._tiles, device=buffer.device)
        self.total = torch.zeros((), dtype=torch.int64, device=buffer.device)
        self._prepared_after: object = _NEVER

    def run(self) -> None:
        """Queues the copy on the current stream. `total` gets the sum of the buffer's words."""
        if self._prepared_after is not (recovery := _block.latest_recovery):
            # A fault's stray stores may have hit the tiles, or the zeros between the pieces.
            self._tiles_on_gpu.copy_(self._tiles)
            self._buffer.zero_()
            self._prepared_after = recovery
        gpu = self._buffer.device.index
        words = [c_uint64(it.data_ptr()) for it in (self.total, self._buffer, self._tiles_on_gpu)]
        arguments = (c_void_p * len(words))(*map(addressof, words))
        with torch.cuda.device(gpu):
            # This also makes the GPU's context current, if the thread has yet to use it.
            self.total.zero_()
            stream = c_void_p(torch.cuda.current_stream(gpu).cuda_stream)
            shape = len(self._tiles), 1, 1, _THREADS, 1, 1
            _call("cuLaunchKernel", _kernel(gpu), *shape, 0, stream, arguments, None)


def _tiles(pieces: Sequence[torch.Tensor], offsets: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for piece, offset in zip(pieces, offsets, strict=True):
        address, size = piece.data_ptr(), piece.nbytes
        for start in range(0, size, _TILE_BYTES):
            yield address + start, offset + start, min(_TILE_BYTES, size - start)


@functools.cache
def _kernel(gpu: int) -> c_void_p:
    """The context of `gpu` must be current. A recovery keeps the handle."""
    module, kernel = c_void_p(), c_void_p()
    text = resources.files(__package__).joinpath("gather.ptx").read_bytes()
    _call("cuModuleLoadData", byref(module), text)
    _call("cuModuleGetFunction", byref(kernel), module, b"relight_gather")
    return kernel


def _call(name: str, *arguments: object) -> None:
    if code := getattr(library(), name)(*arguments):
        raise Error(
            f"the state of training could not be copied, as {name} gave CUDA error {code}; "
            "see what `relight doctor` says"
        )
