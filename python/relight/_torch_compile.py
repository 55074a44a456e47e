"""What `torch.compile` is told about a Triton tuner that has relight's hooks.

PyTorch tunes the kernels in a graph by itself, and refuses a tuner that says it has hooks. If the
graph may be broken, the refusal is useful: the kernel then runs outside the graph, with its hooks.
Anywhere else it is an error, so there the tuner speaks only of the user's own hooks.
"""

import functools
import sys
from types import FrameType
from typing import Any


def admit(tuner: Any, plain: Any) -> None:
    """`plain` is the same tuner without relight's hooks."""
    tuner.user_defined_post_hook = plain.user_defined_post_hook
    tuner._has_users_pre_hook = plain.user_defined_pre_hook
    tuner.__class__ = _subclass(tuner.__class__)


@functools.cache
def _subclass(base: Any) -> type:
    class Autotuner(base):  # type: ignore[misc]
        @property
        def user_defined_pre_hook(self) -> bool:
            return self._has_users_pre_hook or _may_break_graph(sys._getframe(1))

    return Autotuner


def _may_break_graph(reader: FrameType) -> bool:
    """Whether `reader` checks the tuner for Dynamo, in a graph that need not be whole."""
    # The same function checks it for `torch.library.wrap_triton`, which cannot break a graph.
    if not (reader.f_back and reader.f_back.f_globals["__name__"].startswith("torch._dynamo.")):
        return False
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except (KeyError, AttributeError):
        return False
