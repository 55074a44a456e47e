"""A number in device memory that shows, after a recovery, how far a stream had come."""

import torch

from . import _pinned


class Marker:
    def __init__(self, device: torch.device) -> None:
        # This copy is waited for, so the first value cannot be lost.
        self._cell = torch.tensor(0, device=device)
        self.queued = 0

    def advance(self) -> int:
        """Queues the next number on the current stream, and returns it."""
        self.queued += 1
        self._cell.fill_(self.queued)
        return self.queued

    def reached(self) -> int:
        return int(self._cell.item())


class HostMarker(Marker):
    """The GPU copies each number to the host, where it can be read before the recovery."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._on_host = _pinned.empty((), self._cell.dtype, device).zero_()

    def advance(self) -> int:
        number = super().advance()
        self._on_host.copy_(self._cell, non_blocking=True)
        return number

    def reached(self) -> int:
        return int(self._on_host.item())


def is_capturing() -> bool:
    """Whether work is being recorded into a graph, and not run."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
