"""The batches that a trainer has skipped, and the limits on them."""

from dataclasses import dataclass

from .._errors import Error, KernelFault, KernelTimeout
from ._transaction import log

# The name of the count in a trainer's metrics.
METRIC = "skipped_batches"
# The version of what the trainers store in their checkpoints.
FORMAT = 1


@dataclass
class Skips:
    most: int
    most_in_a_row: int
    count: int = 0
    in_a_row: int = 0

    def __post_init__(self) -> None:
        for name, limit in ("max_skips", self.most), ("max_in_a_row", self.most_in_a_row):
            if not isinstance(limit, int) or limit < 0:
                raise ValueError(f"{name} is {limit!r}; give a number of batches, from 0")

    def add(self, fault: KernelFault | KernelTimeout, step: int, batches: range) -> None:
        """Counts and logs batches of an epoch, or raises if the run must stop."""
        if fault.earlier:
            # That work was not the step's, so nothing has undone it.
            raise fault
        count, in_a_row = self.count + len(batches), self.in_a_row + 1
        if count > self.most or in_a_row > self.most_in_a_row:
            limit = f"max_in_a_row={self.most_in_a_row}"
            limit = f"max_skips={self.most}" if count > self.most else limit
            raise Error(
                f"step {step} faulted too, which is more than {limit} allows. The state is that "
                f"of the last good step. Fix the fault, or raise the limit: {fault}"
            ) from fault
        self.count, self.in_a_row = count, in_a_row
        which = ", ".join(map(str, batches))
        culprit = fault.culprit.name if fault.culprit else "not certain"
        log.warning(
            "relight: skipped batch %s at step %d; culprit: %s\n%s", which, step, culprit, fault
        )


def check_trainer(*, has_deepspeed: bool, is_skipping: bool) -> None:
    """Refuses what `skip_faults` can do for no kind of trainer."""
    if has_deepspeed:
        raise Error("skip_faults cannot restore DeepSpeed's state; use DDP or FSDP2")
    if is_skipping:
        raise Error("skip_faults has this trainer already; call it once")


def check_format(stored: object) -> None:
    if stored != FORMAT:
        raise Error(
            f"the checkpoint's record of skipped batches has format {stored}; update relight"
        )
