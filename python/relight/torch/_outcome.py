"""What each rank made of a failed attempt at a step, and what all of them do next."""

import enum
import pickle
from dataclasses import dataclass, field

from .._errors import Error, KernelFault, KernelTimeout

FAULTS = KernelFault, KernelTimeout


class Next(enum.Enum):
    RETRY = "try again, in precise mode"
    RETRY_ON_HOST = "try again, with the copy out of the GPU's way"
    REPEAT = "try again, since a library may have failed for a fault that is over"
    RAISE = "raise the failure"
    STOP = "refuse to go on"


@dataclass
class Account:
    """One rank's account of the attempt. It is sent to the other ranks."""

    rank: int
    # Whether this rank failed before it heard of another's failure.
    is_first: bool
    wish: Next
    can_repeat: bool
    text: str
    # A fault, pickled without its cause and its traceback.
    fault: bytes | None
    is_timeout_of_own_kernel: bool
    # The part of the step that was running, if its caller keeps track.
    part: int | None
    bucket_layouts: list[bool] = field(default_factory=list)

    def exception(self) -> Exception:
        """The failure, as another rank raises it."""
        if self.fault is None:
            return Error(f"rank {self.rank} failed, so every rank has undone the step: {self.text}")
        fault = pickle.loads(self.fault)
        fault.args = (f"on rank {self.rank}: {fault}", *fault.args[1:])
        return fault  # type: ignore[no-any-return]


@dataclass
class Decision:
    next: Next
    cause: Account
    have_same_buckets: bool


def decide(accounts: list[Account]) -> Decision:
    # Later failures may come of aborting collectives. But the first rank to run out of time may
    # only have been waiting for a hung one.
    cause = next((it for it in accounts if it.is_first), accounts[0])
    if cause.fault and isinstance(pickle.loads(cause.fault), KernelTimeout):
        hung = [it for it in accounts if it.is_timeout_of_own_kernel]
        cause = cause if cause in hung or not hung else hung[0]
    cause = next((it for it in accounts if it.wish is Next.STOP), cause)
    can_repeat = all(it.can_repeat for it in accounts)
    return Decision(
        cause.wish if can_repeat or cause.wish is Next.STOP else Next.RAISE,
        cause,
        all(it.bucket_layouts == cause.bucket_layouts for it in accounts),
    )


def is_timeout_of_own_kernel(error: BaseException | None) -> bool:
    if not isinstance(error, KernelTimeout):
        return False
    return not any(kernel.startswith("nccl") for kernel in error.suspects[:1])
