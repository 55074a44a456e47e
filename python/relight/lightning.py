"""`skip_faults`, for Lightning's `Trainer`.

Lightning has no hook around a whole step, so a callback wraps the private loops that run one. A
skipped batch keeps its index, as one does for which `training_step` returns None. But no optimizer
or scheduler steps for it, and it is no part of an accumulation.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ._dropin import enable
from ._guard import checked_timeout
from .torch._outcome import FAULTS
from .torch._skips import FORMAT, METRIC, Skips, check_format, check_trainer
from .torch._transaction import Transaction

__all__ = ["skip_faults"]

_Trainer = TypeVar("_Trainer")

_PACKAGES = "lightning.pytorch", "pytorch_lightning"


def skip_faults(
    trainer: _Trainer,
    *,
    max_skips: int = 100,
    max_in_a_row: int = 10,
    timeout: float | None = None,
    on_host: bool = False,
) -> _Trainer:
    """Makes each of the trainer's steps a transaction, and skips a batch that faults twice.

    Training then goes on as if the data had not had that batch. Each one is logged, and counted in
    the metric `skipped_batches`. A fault past `max_skips` in the run, or past `max_in_a_row` with
    no good step between, stops it with `relight.Error`. `timeout` and `on_host` are those of
    `relight.torch.transaction`. Returns the same trainer.
    """
    enable()
    modules = [kind.__module__ for kind in type(trainer).__mro__]
    package = next((it for it in _PACKAGES if f"{it}.trainer.trainer" in modules), None)
    if package is None:
        raise TypeError(f"skip_faults needs a Lightning Trainer, not a {type(trainer).__name__}")
    _add_callback(trainer, package, Skips(max_skips, max_in_a_row), timeout, on_host)
    return trainer


def _add_callback(
    trainer: Any, package: str, skips: Skips, timeout: float | None, on_host: bool
) -> None:
    check_trainer(
        has_deepspeed="DeepSpeed" in type(trainer.strategy).__name__,
        is_skipping=any(isinstance(it, _Skipper) for it in trainer.callbacks),
    )
    trainer.callbacks.insert(0, _callback(package, skips, checked_timeout(timeout), on_host))


def _callback(package: str, skips: Skips, timeout: float | None, on_host: bool) -> "_Skipper":
    """Lightning comes as two packages, and each wants callbacks of its own class."""
    kind = type("SkipFaults", (_Skipper, importlib.import_module(package).Callback), {})
    skipper: _Skipper = kind(package, skips, timeout, on_host)
    return skipper


class _Skipper:
    def __init__(self, package: str, skips: Skips, timeout: float | None, on_host: bool) -> None:
        self._settings = package, skips, timeout, on_host
        self._skips = skips
        self._trainer: Any = None
        self._transaction = Transaction((), timeout, on_host)
        self._skipped_in_epoch = 0
        # Whether the batch that Lightning is at was skipped, with no step in its place.
        self._is_void = False
        self._wrapped: list[tuple[object, str]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A strategy that spawns its processes pickles the trainer.
        return _callback, self._settings

    def state_dict(self) -> dict[str, int]:
        return {"format": FORMAT, METRIC: self._skips.count, "in_epoch": self._skipped_in_epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        check_format(state["format"])
        self._skips.count, self._skipped_in_epoch = state[METRIC], state["in_epoch"]

    def on_train_start(self, trainer: Any, _: object) -> None:
        self._unwrap()
        self._trainer, self._skips.in_a_row = trainer, 0
        loop = trainer.fit_loop.epoch_loop
        self._wrap(loop.automatic_optimization, "run", self._run_automatic)
        self._wrap(loop.manual_optimization, "run", self._run_manual)
        self._wrap(loop, "_should_accumulate", lambda own: self._is_void or own())
        self._wrap(loop, "_accumulated_batches_reached", lambda _: self._pending() == 0)
        self._publish()

    def on_train_end(self, *_: object) -> None:
        self._unwrap()

    def on_exception(self, *_: object) -> None:
        self._unwrap()

    def on_train_batch_start(self, _: object, __: object, ___: object, index: int) -> None:
        self._is_void = False
        if index == 0:
            self._skipped_in_epoch = 0

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
        self._wrapped.append((owner, name))

    def _unwrap(self) -> None:
        while self._wrapped:
            delattr(*self._wrapped.pop())
        # This frees the copy of the state.
        self._transaction, self._is_void = Transaction((), *self._settings[2:]), False

    def _pending(self) -> int:
        """How many batches, up to this one, are in an accumulation that is not yet full."""
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        return int((batches - self._skipped_in_epoch) % self._trainer.accumulate_grad_batches)

    def _run_automatic(self, run: Any, optimizer: Any, index: int, keywords: Any) -> Any:
        # By this index Lightning knows when to zero the gradients.
        index -= self._skipped_in_epoch
        output = self._run(lambda keywords: run(optimizer, index, keywords), keywords)
        loop = self._trainer.fit_loop.epoch_loop
        if self._is_void and loop._num_ready_batches_reached() and self._pending():
            self._is_void = False
            self._transaction.run(self._finish_accumulation, index - 1)
        return output

    def _run_manual(self, run: Any, keywords: Any) -> Any:
        return self._run(run, keywords)

    def _run(self, step: Callable[[Any], Any], keywords: Any) -> Any:
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop
        self._transaction.subjects = (
            trainer.strategy.model,
            trainer.optimizers,
            [config.scheduler for config in trainer.lr_scheduler_configs],
            getattr(trainer.precision_plugin, "scaler", None),
            loop.automatic_optimization.optim_progress,
            loop.manual_optimization.optim_step_progress,
            # What `self.log` has gathered.
            loop._results,
        )
        try:
            output = self._transaction.run(step, keywords)
        except FAULTS as fault:
            batch = loop.batch_idx
            self._skips.add(fault, trainer.global_step + 1, range(batch, batch + 1))
            self._skipped_in_epoch += 1
            self._is_void = True
            self._publish()
            for logger in trainer.loggers:
                logger.log_metrics({METRIC: self._skips.count}, step=loop._batches_that_stepped)
            return {}
        self._skips.in_a_row = 0
        return output

    def _finish_accumulation(self, index: int) -> None:
        """Steps on the gradients so far, since the skipped batch was the last of its epoch."""
        model = self._trainer.strategy.model
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            # DDP would have averaged them in that batch's backward pass.
            _average_gradients(model)
        optimization = self._trainer.fit_loop.epoch_loop.automatic_optimization
        # Under mixed precision, Lightning takes no step for a closure that gives no loss.
        optimization._optimizer_step(index, lambda: torch.zeros(()))

    def _publish(self) -> None:
        count = torch.tensor(float(self._skips.count))
        self._trainer.callback_metrics[METRIC] = self._trainer.logged_metrics[METRIC] = count


def _average_gradients(model: Any) -> None:
    parameters = [it for it in model.parameters() if it.requires_grad]
    # With unused parameters, only some ranks may have a gradient.
    users = torch.tensor([int(it.grad is not None) for it in parameters], device=model.device)
    dist.all_reduce(users, group=model.process_group)
    for parameter, is_used in zip(parameters, users.tolist(), strict=True):
        if is_used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad /= model.process_group.size()
            dist.all_reduce(parameter.grad, group=model.process_group)
