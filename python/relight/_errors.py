"""The package's exceptions."""

from ._culprit import Culprit
from ._report import Report


class Error(RuntimeError):
    """The base of relight's exceptions. Its message names the cause and the next step."""

    __module__ = "relight"


class _Reported(Error):
    """An exception that follows an attempt to recover."""

    def __init__(self, message: str, report: Report, earlier: bool = False) -> None:
        # All are passed on, so that the exception can be pickled.
        super().__init__(message, report, earlier)
        self.report = report
        self.earlier = earlier
        # Whether the block that raises this launched the culprit, or None if that is not known.
        self._is_own: bool | None = None

    @property
    def suspects(self) -> tuple[str, ...]:
        """The kernels that may have been running, the latest last."""
        return self.report.suspects

    @property
    def culprit(self) -> Culprit | None:
        """The launch that faulted or hung, if that is certain."""
        return self.report.culprit

    def __str__(self) -> str:
        return str(self.args[0])


class KernelFault(_Reported):
    """GPU work was lost to a fault. The process has recovered, and can go on.

    `report` is the recovery's. `earlier` is true if the fault came from work that was queued before
    the guard, whose block has then not run.
    """

    __module__ = "relight"


class KernelTimeout(_Reported):
    """GPU work was killed at a time limit. The process has recovered, and can go on.

    It has the attributes of `KernelFault`.
    """

    __module__ = "relight"


class RecoveryError(_Reported):
    """The GPU needs a recovery that did not work. `report` says why, and the memory is held."""

    __module__ = "relight"
