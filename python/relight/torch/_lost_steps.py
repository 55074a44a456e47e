"""Keeps a plain guard from ruining a training run in silence.

The host runs ahead of the GPU, so an optimizer may have counted a step, or made its state, with
work that a fault then took. Such an optimizer refuses to go on. A loss scaler is put right.
"""

import functools
import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._errors import Error
from . import _pinned
from ._marker import Marker, is_capturing


@dataclass
class _Updates:
    """An optimizer's marker is odd while the GPU is within an update, and even between them."""

    marker: Marker | None = None
    is_in_doubt: bool = False
    # How many values its state had after the latest update, and the marker when that last grew.
    size: int = 0
    grown_at: int = 0


_optimizers: "WeakKeyDictionary[torch.optim.Optimizer, _Updates]" = WeakKeyDictionary()
# For each scaler, whether a recovery came between its `unscale_` and its `update`.
_scalers: "WeakKeyDictionary[torch.amp.GradScaler, bool]" = WeakKeyDictionary()
_is_watching = False


def watch() -> None:
    """Follows all optimizers and scalers from now on. A guard calls it as it begins."""
    global _is_watching
    if not _is_watching:
        _is_watching = True
        # `torch.compiler.disable` would import the compiler, which takes seconds.
        register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))
        register_optimizer_step_post_hook(torch._disable_dynamo(_after_step))
        # A scaler has no hooks.
        torch.amp.GradScaler.scale = _watched(torch.amp.GradScaler.scale)


def note_recovery() -> None:
    """Finds out what a recovery has cost each optimizer and scaler."""
    _pinned.spare_children()
    if not _is_watching:
        _doubt_unwatched()
    for scaler in list(_scalers):
        _scalers[scaler] = bool(scaler._per_optimizer_states)
    for optimizer, updates in list(_optimizers.items()):
        if marker := updates.marker:
            try:
                reached = marker.reached()
            except RuntimeError:
                # Another thread has faulted already. The next recovery reads the marker.
                return
            was_made = reached >= updates.grown_at and updates.size == _size_of(optimizer)
            has_lost_state = reached != marker.queued and not (was_made and _stood_still(optimizer))
            updates.is_in_doubt |= reached % 2 == 1 or has_lost_state
            updates.marker = None


def _size_of(optimizer: torch.optim.Optimizer) -> int:
    return sum(map(len, optimizer.state.values()))


def _stood_still(optimizer: torch.optim.Optimizer) -> bool:
    """Whether an update that the GPU never began has left its state as it was.

    That holds for PyTorch's fused optimizers and for SGD, which count nothing on the host.
    """
    values = [value for state in optimizer.state.values() for value in state.values()]
    is_pytorchs = type(optimizer).__module__.startswith("torch.optim.")
    return not values or (is_pytorchs and all(getattr(it, "is_cuda", False) for it in values))


def check(optimizer: torch.optim.Optimizer) -> None:
    if optimizer in _optimizers and _optimizers[optimizer].is_in_doubt:
        raise Error(
            f"a GPU fault took some of an update by this {type(optimizer).__name__}, so its state "
            "and the weights may be wrong. Load both from a checkpoint, or make a new optimizer. "
            "To have a fault undo its whole step, decorate the step with "
            "@relight.torch.transaction(model, optimizer, ...), and name every optimizer there"
        )


def trust(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Says that their state has been restored."""
    for optimizer in optimizers:
        if updates := _optimizers.get(optimizer):
            updates.marker, updates.is_in_doubt = None, False


def _doubt_unwatched() -> None:
    """PyTorch was imported within the guard, so nothing is known of any update."""
    watch()
    for found in gc.get_objects():
        if issubclass(type(found), torch.optim.Optimizer) and _gpu_of(found):
            _updates_of(found).is_in_doubt = any(found.state.values())
        elif issubclass(type(found), torch.amp.GradScaler) and found.is_enabled():
            _scalers[found] = False
            if found._scale is not None and found._scale.is_cuda:
                _start_again(found)


def _start_again(scaler: torch.amp.GradScaler) -> None:
    """The scaler then makes its tensors again, with their first values."""
    scaler._scale = scaler._growth_tracker = None


def _gpu_of(optimizer: torch.optim.Optimizer) -> torch.device | None:
    groups = getattr(optimizer, "param_groups", ())
    return next((it.device for group in groups for it in group["params"] if it.is_cuda), None)


def _updates_of(optimizer: torch.optim.Optimizer) -> _Updates:
    if optimizer not in _optimizers:
        _optimizers[optimizer] = _Updates()
        # A wrapper around an optimizer may have no hooks of its own.
        if hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
            optimizer.register_state_dict_pre_hook(check)
            optimizer.register_load_state_dict_post_hook(lambda loaded: trust([loaded]))
    return _optimizers[optimizer]


def _begin_update(optimizer: torch.optim.Optimizer) -> None:
    check(optimizer)
    if (gpu := _gpu_of(optimizer)) and not is_capturing():
        updates = _updates_of(optimizer)
        if not updates.marker:
            updates.marker, updates.size, updates.grown_at = Marker(gpu), _size_of(optimizer), 0
        if updates.marker.queued % 2 == 0:
            updates.marker.advance()


def _before_step(
    optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
    if not callable(closure):
        _begin_update(optimizer)
        return None
    check(optimizer)

    # The closure has the forward and the backward pass, and the update begins only after it.
    @functools.wraps(closure, updated=())
    def followed_by_update(*arguments: Any, **keywords: Any) -> Any:
        loss = closure(*arguments, **keywords)
        _begin_update(optimizer)
        return loss

    if "closure" in keywords:
        return arguments, keywords | {"closure": followed_by_update}
    return (arguments[0], followed_by_update, *arguments[2:]), keywords


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    updates = _optimizers.get(optimizer)
    if updates and updates.marker and updates.marker.queued % 2 == 1:
        updates.marker.advance()
        if (size := _size_of(optimizer)) != updates.size:
            updates.size, updates.grown_at = size, updates.marker.queued


def _watched(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def watched(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if torch.compiler.is_compiling() or not scaler.is_enabled():
            return scale(scaler, outputs)
        if _scalers.get(scaler):
            # It would take this batch's gradients for ones that it has unscaled already.
            scaler._per_optimizer_states.clear()
        _scalers[scaler] = False
        if scaler._scale is not None or is_capturing():
            return scale(scaler, outputs)
        try:
            # This first call makes the scaler's tensors. One wait shows that they were filled.
            scaled = scale(scaler, outputs)
            scaler.get_scale()
        except BaseException:
            _start_again(scaler)
            raise
        return scaled

    return watched
