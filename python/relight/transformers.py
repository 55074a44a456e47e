"""`skip_faults`, for Hugging Face's `Trainer`.

Callbacks begin and end a transaction around each optimizer step. The trainer has no hook that
repeats or drops a step, so a failure leaves its private `_run_epoch`, which is then called again
for the rest of the epoch.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from ._dropin import enable
from ._errors import KernelFault, KernelTimeout
from ._guard import checked_timeout
from .torch._outcome import FAULTS
from .torch._skips import FORMAT, METRIC, Skips, check_format, check_trainer
from .torch._transaction import Transaction, wait_for_gpu

__all__ = ["skip_faults"]

_Trainer = TypeVar("_Trainer")

# The record's key in a checkpoint's trainer_state.json, under "stateful_callbacks".
_RECORD = "relight"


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
    _check_is_supported(trainer)
    _Skipper(trainer, Skips(max_skips, max_in_a_row), checked_timeout(timeout), on_host)
    return trainer


def _check_is_supported(trainer: Any) -> None:
    if not hasattr(trainer, "_run_epoch") or not hasattr(trainer, "_init_training_state"):
        raise TypeError("skip_faults needs a transformers.Trainer, of a version such as 5.17")
    check_trainer(
        has_deepspeed=trainer.is_deepspeed_enabled,
        is_skipping=any(isinstance(it, _Skipper) for it in trainer.callback_handler.callbacks),
    )


@dataclass
class _Position:
    """Where training is in the data. After a skip, the number of steps no longer says that."""

    epoch: int = 0
    # Batches of this epoch.
    trained: int = 0
    skipped: int = 0
    # How many fewer steps the whole run has.
    lost_steps: int = 0


class _Again(Exception):
    """Leaves the trainer's loop, whose step has been undone."""


class _Skipper(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, skips: Skips, timeout: float | None, on_host: bool) -> None:
        self._trainer, self._skips = trainer, skips
        self._timeout, self._on_host = timeout, on_host
        self._position = _Position()
        self._transaction = Transaction((), timeout, on_host)
        # The epoch's length, its remaining batches, and those that were taken for the next step.
        self._length: int | None = None
        self._source: Iterator[Any] | None = None
        self._batches: list[Any] = []
        self._has_step = False
        self._parts = itertools.count()
        self._own = {}
        for name in (
            "_init_training_state",
            "_run_epoch",
            "get_batch_samples",
            "training_step",
            "log",
        ):
            self._own[name] = getattr(trainer, name)
            setattr(trainer, name, getattr(self, name))
        # It comes first, so that no other callback hears of the end of a step that is then undone.
        trainer.callback_handler.callbacks.insert(0, self)

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        epoch, trained = self._own["_init_training_state"](*arguments, **keywords)
        state, options = self._trainer.state, self._trainer.args
        self._position = _Position(epoch, trained)
        self._skips.count = self._skips.in_a_row = 0
        if record := state.stateful_callbacks.get(_RECORD):
            check_format(record["format"])
            self._skips.count, self._position = record[METRIC], _Position(**record["position"])
            state.max_steps -= self._position.lost_steps
            if options.ignore_data_skip:
                self._position.trained = self._position.skipped = 0
        # Skips can add epochs to a run of `max_steps`, beyond those that the trainer will count.
        is_extra = self._position.epoch >= state.num_train_epochs and options.max_steps > 0
        if is_extra and state.global_step < state.max_steps:
            return state.num_train_epochs - 1, self._position.trained
        return self._position.epoch, self._position.trained

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        subjects = trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler
        attributes = [(trainer, name) for name in ("_tr_loss", "current_flos")]
        attributes += [
            (trainer.state, name) for name in ("global_step", "epoch", "num_input_tokens_seen")
        ]
        # The optimizer has the loss scaler.
        self._transaction = Transaction(subjects, self._timeout, self._on_host, False, attributes)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        # This frees the copy of the state.
        self._transaction = Transaction((), self._timeout, self._on_host)

    def _run_epoch(self, **loop: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        if self._position.epoch > loop["epoch"]:
            loop["epoch"] = loop["epochs_trained"] = self._position.epoch
        self._run_whole_epoch(loop)
        while (
            trainer.args.max_steps > state.global_step
            and loop["epoch"] + 1 >= state.num_train_epochs
            and self._skips.count
            and not trainer.control.should_training_stop
        ):
            loop["epoch"] += 1
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_begin(trainer.args, state, trainer.control)
            self._run_whole_epoch(loop)

    def _run_whole_epoch(self, loop: dict[str, Any]) -> None:
        position = self._position
        if position.epoch != loop["epoch"]:
            position.epoch, position.trained, position.skipped = loop["epoch"], 0, 0
        self._length = loop["steps_in_epoch"] if has_length(loop["train_dataloader"]) else None
        rest = loop | self._sizes(loop, 0)
        try:
            while not self._try_to_run(rest):
                rest = loop | self._sizes(loop, position.trained)
                rest |= {"train_dataloader": (), "resume_from_checkpoint": None}
                if not self._take(min(1, rest["steps_in_epoch"])):
                    self._end_epoch(loop)
                    return
        finally:
            # A loader that was left within its epoch keeps its workers until its iterator goes.
            self._source, self._batches, self._has_step = None, [], False

    def _sizes(self, loop: dict[str, Any], done: int) -> dict[str, int]:
        batches = loop["steps_in_epoch"] - done - (self._position.skipped if self._length else 0)
        return {"steps_in_epoch": batches, "num_update_steps_per_epoch": self._steps_for(batches)}

    def _steps_for(self, batches: int) -> int:
        return math.ceil(batches / int(self._trainer.args.gradient_accumulation_steps))

    def _try_to_run(self, loop: dict[str, Any]) -> bool:
        """Runs the trainer's loop, and returns false if a step was undone."""
        try:
            try:
                self._own["_run_epoch"](**loop)
                return True
            except _Again:
                pass
            except BaseException as error:
                if not self._transaction.is_open:
                    raise
                self._transaction.end(error)
        except FAULTS as fault:
            if not self._has_step:
                raise
            self._skip(fault)
        self._has_step = False
        return False

    def _skip(self, fault: KernelFault | KernelTimeout) -> None:
        """Drops the batch that faulted, or all of the step's if the fault was in the update."""
        position, state, part = self._position, self._trainer.state, self._transaction.part
        bad = range(len(self._batches)) if part is None else range(part, part + 1)
        first = position.trained + position.skipped
        self._skips.add(fault, state.global_step + 1, range(first + bad.start, first + bad.stop))
        del self._batches[bad.start : bad.stop]
        if self._length and self._trainer.args.max_steps <= 0:
            left = self._length - position.skipped
            lost = self._steps_for(left) - self._steps_for(left - len(bad))
            position.lost_steps += lost
            state.max_steps -= lost
        position.skipped += len(bad)
        self._record()
        self._trainer.log({})

    def _end_epoch(self, loop: dict[str, Any]) -> None:
        """What the trainer does at the end of an epoch, for one whose last batch was skipped."""
        trainer, state = self._trainer, self._trainer.state
        state.epoch = float(loop["epoch"] + 1)
        trainer.control = trainer.callback_handler.on_epoch_end(
            trainer.args, state, trainer.control
        )
        if state.global_step >= state.max_steps and trainer.args.save_strategy == "steps":
            # The trainer saves after its last step, which it did not know to be the last.
            trainer.control.should_save = True
        names = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"
        trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *(loop[name] for name in names))

    def _take(self, count: int) -> list[Any]:
        missing = max(0, count - len(self._batches))
        self._batches += itertools.islice(self._source or (), missing)
        return self._batches[:count]

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: Any) -> Any:
        self._commit()
        if self._source is None:
            # On resuming, the trainer has passed over only as many batches as it had trained on.
            self._source = itertools.islice(batches, self._position.skipped, None)
        return self._own["get_batch_samples"](iter(self._take(count)), count, device)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._has_step, self._parts = True, itertools.count()
        self._transaction.begin(self._batches[:])

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        self._transaction.part = next(self._parts)
        loss = self._own["training_step"](*arguments, **keywords)
        # The second try waits after each batch, to learn which one to drop.
        if self._transaction.is_retry:
            wait_for_gpu()
        self._transaction.part = None
        return loss

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._commit()
        if self._length:
            done = self._position.trained / (self._length - self._position.skipped)
            self._trainer.state.epoch = self._position.epoch + done

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._commit()

    def _commit(self) -> None:
        if not self._transaction.is_open:
            return
        if not self._transaction.end(None):
            raise _Again
        self._position.trained += len(self._batches)
        self._batches, self._has_step, self._skips.in_a_row = [], False, 0
        self._record()

    def _record(self) -> None:
        """Keeps in the trainer's state what resuming needs. A run with no skips needs nothing."""
        if self._skips.count:
            position = self._position
            if self._length and position.trained + position.skipped >= self._length:
                position = _Position(position.epoch + 1, lost_steps=position.lost_steps)
            record = {"format": FORMAT, METRIC: self._skips.count, "position": asdict(position)}
            self._trainer.state.stateful_callbacks[_RECORD] = record

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        if not logs or "loss" in logs or "train_loss" in logs:
            # The trainer returns the metrics of its last log from `train`.
            logs[METRIC] = self._skips.count
        self._own["log"](logs, *arguments, **keywords)
