"""A copy of some tensors' values, with checksums that show whether a stray store has hit it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _regions
from . import _pinned
from ._gather import Gather, can_gather

# Each chunk costs the host several calls in every step, during which the GPU is idle.
_CHUNK_BYTES = 1 << 30
# A copy on the host needs a buffer of this size on the GPU. It is a power of two, since PyTorch
# rounds each pinned allocation up to one.
_HOST_CHUNK_BYTES = 256 << 20
# PyTorch's kernels are fastest on tensors that are aligned like this.
_ALIGNMENT = 128
# A copy leaves this part of a GPU to libraries, whose failed allocations cannot be tried again.
_HEADROOM = 0.1
# Stands in a checksum's place until the GPU has taken it.
_NOT_TAKEN = 0x5D1C_93A7_64E0_2FB8


@dataclass
class _Chunk:
    """Tensors of one device and type, or some rows of them, packed into one buffer."""

    device: torch.device
    size: int = 0
    # For each piece: its tensor's index, its rows unless it is the whole, and its offset in bytes.
    places: list[tuple[int, slice | None, int]] = field(default_factory=list)
    # The pieces are packed on their own device. Chunks that are kept on the host share a buffer.
    buffer: Any = None
    views: list[torch.Tensor] = field(default_factory=list)
    on_host: Any = None
    # It is on the host, where a stray store into the buffer cannot change it too.
    checksum: Any = None
    # The quick way to copy the same pieces again. If it is there, it made the latest copy.
    gather: Gather | None = None

    def pieces(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensors[at] if rows is None else tensors[at][rows] for at, rows, _ in self.places]

    def attach(self, buffer: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        self.buffer = buffer[: self.size]
        self.checksum = _pinned.empty((), torch.int64, self.device)
        for piece, (_, _, offset) in zip(self.pieces(tensors), self.places, strict=True):
            # With equal strides, one kernel copies many tensors.
            like = piece if piece.is_contiguous() else torch.empty_like(piece, device="meta")
            words = self.buffer[offset : offset + piece.nbytes].view(piece.dtype)
            self.views.append(words.as_strided(piece.shape, like.stride()))

    def plan(self, pieces: list[torch.Tensor]) -> None:
        if self.on_host is None and all(map(can_gather, pieces, self.views)):
            self.gather = Gather(pieces, [offset for _, _, offset in self.places], self.buffer)

    def take(self, pieces: list[torch.Tensor]) -> None:
        self.gather = None
        if self.on_host is not None:
            self.buffer.zero_()
        torch._foreach_copy_(self.views, pieces)
        if self.on_host is not None:
            self.on_host.copy_(self.buffer, non_blocking=True)
            self.queue_checksum()

    def queue_checksum(self) -> None:
        self.checksum.fill_(_NOT_TAKEN)
        self.checksum.copy_(self.gather.total if self.gather else self._sum(), non_blocking=True)

    def give_back(self, pieces: list[torch.Tensor]) -> bool:
        if self.on_host is not None:
            self.buffer.copy_(self.on_host)
        # If the GPU did not come as far as the checksum, it did not begin the step either.
        if self.checksum.item() not in (self._sum().item(), _NOT_TAKEN):
            # A store hit the copy, so the tensors themselves may still be as they were.
            self.buffer.zero_()
            torch._foreach_copy_(self.views, pieces)
            return bool(self._sum().item() == self.checksum.item())
        for piece, view in zip(pieces, self.views, strict=True):
            if _is_surely_writable(piece):
                piece.copy_(view)
            elif not _has_same_bits(piece, view):
                # PyTorch refuses to write to an expanded tensor, whose elements share memory.
                once = tuple(slice(None if stride else 1) for stride in piece.stride())
                piece[once].copy_(view[once])
        return True

    def _sum(self) -> torch.Tensor:
        return self.buffer.view(torch.int64).sum()


class Copy:
    """Its memory is used again for as long as the tensors have the same shapes."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._shapes: list[object] = []
        self._chunks: list[_Chunk] = []
        self._is_planned = False

    def take(self, tensors: Sequence[torch.Tensor]) -> None:
        """Queues the copying of dense tensors. The copy is good after `seal`."""
        shapes: list[object] = [(it.shape, it.dtype, it.device) for it in tensors]
        if shapes != self._shapes:
            self._shapes, self._chunks = [], []
            self._chunks = self._allocate(tensors)
            self._shapes = shapes
        self._is_planned = False
        for chunk in self._chunks:
            chunk.take(chunk.pieces(tensors))

    def take_same(self, tensors: Sequence[torch.Tensor]) -> None:
        """`take`, for the very tensors that it had last, at the same addresses."""
        for chunk in self._chunks:
            if not self._is_planned:
                chunk.plan(chunk.pieces(tensors))
            if chunk.gather:
                chunk.gather.run()
            else:
                chunk.take(chunk.pieces(tensors))
        self._is_planned = True

    def give_back(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Writes the values into `tensors`. Returns false if some are lost."""
        return all(chunk.give_back(chunk.pieces(tensors)) for chunk in self._chunks)

    def is_on_gpu(self) -> bool:
        return any(it.device.type == "cuda" and it.on_host is None for it in self._chunks)

    def _allocate(self, tensors: Sequence[torch.Tensor]) -> list[_Chunk]:
        if not self._on_host:
            with suppress(torch.OutOfMemoryError):
                if _fits(_pack(tensors, _CHUNK_BYTES)):
                    return _with_buffers(tensors, on_host=False)
            self._on_host = True
            # The chunks that did fit must not stay reserved for the sake of one small buffer.
            torch.cuda.empty_cache()
        return _with_buffers(tensors, on_host=True)


def seal(copies: Sequence[Copy]) -> None:
    """Waits for the copies. The GPU takes their checksums while the host begins the step."""
    chunks = [chunk for copy in copies for chunk in copy._chunks]
    gpus = {chunk.device for chunk in chunks if chunk.device.type == "cuda"}
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
    for chunk in chunks:
        if chunk.on_host is None:
            chunk.queue_checksum()
    for event in events:
        event.synchronize()


def _with_buffers(tensors: Sequence[torch.Tensor], on_host: bool) -> list[_Chunk]:
    chunks = _pack(tensors, _HOST_CHUNK_BYTES if on_host else _CHUNK_BYTES)
    shared: dict[torch.device, torch.Tensor] = {}
    for chunk in sorted(chunks, key=lambda it: -it.size):
        if on_host and chunk.device.type == "cuda":
            if chunk.device not in shared:
                shared[chunk.device] = _zeros(chunk.size, chunk.device)
            chunk.attach(shared[chunk.device], tensors)
            chunk.on_host = _pinned.empty((chunk.size,), torch.uint8, chunk.device)
        else:
            chunk.attach(_zeros(chunk.size, chunk.device), tensors)
    return chunks


def _is_surely_writable(piece: torch.Tensor) -> bool:
    """Such a tensor is restored without a look at it, since each look waits for the GPU."""
    # Frozen weights may be in read-only memory, and a host tensor may be a mapped file.
    is_ordinary = piece.is_cuda and piece.is_contiguous() and not piece.is_inference()
    return is_ordinary and not _regions.find(piece.data_ptr())


def _has_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """As numbers, the two zeros are equal and a NaN is equal to nothing."""
    if one.is_complex():
        return _has_same_bits(one.real, other.real) and _has_same_bits(one.imag, other.imag)
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[one.element_size()]
    return bool(torch.equal(one.resolve_neg().view(words), other.view(words)))


def _zeros(size: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.uint8, device=device)


def _pack(tensors: Sequence[torch.Tensor], most_bytes: int) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    latest: dict[object, _Chunk] = {}
    for at, tensor in enumerate(tensors):
        kind = tensor.device, tensor.dtype
        for rows, size in _split(tensor, most_bytes):
            if kind not in latest or latest[kind].size + size > most_bytes:
                latest[kind] = _Chunk(tensor.device)
                chunks.append(latest[kind])
            latest[kind].places.append((at, rows, latest[kind].size))
            latest[kind].size += -(-size // _ALIGNMENT) * _ALIGNMENT
    return chunks


def _split(tensor: torch.Tensor, most_bytes: int) -> Iterator[tuple[slice | None, int]]:
    """The rows of each piece, and its size in bytes."""
    if tensor.nbytes > most_bytes:
        count = max(1, most_bytes // tensor[0].nbytes)
        for start in range(0, len(tensor), count):
            rows = slice(start, start + count)
            yield rows, tensor[rows].nbytes
    elif tensor.nbytes:
        yield None, tensor.nbytes


def _fits(chunks: list[_Chunk]) -> bool:
    for device in {chunk.device for chunk in chunks if chunk.device.type == "cuda"}:
        size = sum(chunk.size for chunk in chunks if chunk.device == device)
        if size > _HOST_CHUNK_BYTES:
            free, total = torch.cuda.mem_get_info(device)
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            if size > free + cached - _HEADROOM * total:
                return False
    return True
