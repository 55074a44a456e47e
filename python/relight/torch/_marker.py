"""A number in device memory that shows, after a recovery, how far a stream had come."""

import torch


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


def is_capturing() -> bool:
    """Whether work is being recorded into a graph, and not run."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
